//! Streamed replies, which hand over one undecoded object at a time so that memory does not grow with the cluster.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use prost::Message;
use tokio::time::{Instant, timeout};
use tokio_util::{
    codec::{Decoder, FramedRead},
    io::StreamReader,
};

use super::{
    api::{Api, Call},
    error::ApiError,
    protobuf::{ListDecoder, ListPart},
};

/// The parts of a streamed reply.
pub(super) struct Frames<T> {
    api: Api,
    began: Instant,
    longest_silence: Duration,
    stream: BoxStream<'static, Result<T, ApiError>>,
}

impl<T> Frames<T> {
    pub async fn open<D>(api: &Api, call: Call, codec: D, longest_silence: Duration) -> Result<Self, ApiError>
    where
        D: Decoder<Item = T, Error: std::error::Error + 'static> + Send + 'static,
    {
        let began = Instant::now();
        let body = StreamReader::new(api.open(call).await?.into_data_stream().map_err(io::Error::other));
        let stream = FramedRead::new(body, codec).map_err(|error| ApiError::unreachable(&error)).boxed();
        Ok(Self { api: api.clone(), began, longest_silence, stream })
    }

    pub async fn next(&mut self) -> Result<Option<T>, ApiError> {
        if let Ok(frame) = timeout(self.longest_silence, self.stream.next()).await {
            return frame.transpose();
        }
        self.api.reconnect(self.began).await;
        Err(ApiError::Timeout)
    }
}

pub(super) struct List {
    parts: Frames<ListPart>,
    /// Known once the first item has been asked for.
    pub version: String,
}

impl List {
    pub async fn open(api: &Api, call: Call) -> Result<Self, ApiError> {
        let longest_silence = api.deadline(&call);
        Ok(Self {
            parts: Frames::open(api, call, ListDecoder::default(), longest_silence).await?,
            version: String::new(),
        })
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            match self.parts.next().await? {
                Some(ListPart::Version(version)) => self.version = version,
                Some(ListPart::Item(item)) => return Ok(Some(item)),
                None => return Ok(None),
            }
        }
    }
}

/// Decodes the items of a protobuf list as they arrive.
pub async fn for_each<T: Message + Default>(api: &Api, list: Call, mut visit: impl FnMut(T)) -> Result<(), ApiError> {
    let mut list = List::open(api, list).await?;
    while let Some(item) = list.next().await? {
        api.count_received(&item);
        visit(T::decode(item).map_err(ApiError::unreadable)?);
    }
    Ok(())
}
