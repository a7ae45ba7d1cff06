//! Kubernetes' envelopes around protobuf objects, and a list decoder that holds one item at a time.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use kube::core::response::{self, StatusCause, StatusDetails};
use prost::Message;
use tokio_util::codec::Decoder;

const MAGIC: &[u8] = b"k8s\0";
/// Several times what etcd stores for one object.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = "2")]
    object: Bytes,
}

#[derive(Message)]
struct Status {
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(message, required, tag = "5")]
    details: Details,
}

#[derive(Message)]
struct Details {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    kind: String,
    #[prost(message, repeated, tag = "4")]
    causes: Vec<Cause>,
}

#[derive(Message)]
struct Cause {
    #[prost(string, tag = "1")]
    reason: String,
    #[prost(string, tag = "3")]
    field: String,
}

#[derive(Message)]
pub(super) struct WatchEvent {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(message, required, tag = "2")]
    pub object: RawExtension,
}

#[derive(Message)]
pub(super) struct RawExtension {
    #[prost(bytes = "bytes", tag = "1")]
    pub raw: Bytes,
}

#[derive(Message)]
struct ListMeta {
    #[prost(string, tag = "2")]
    resource_version: String,
}

pub(super) fn unwrap(mut body: Bytes) -> io::Result<Bytes> {
    if !body.starts_with(MAGIC) {
        return Err(invalid("it is not Kubernetes' protobuf"));
    }
    body.advance(MAGIC.len());
    Ok(Envelope::decode(body)?.object)
}

pub(super) fn status(body: Bytes) -> Option<response::Status> {
    let Status { message, reason, details: Details { name, kind, causes } } =
        Status::decode(unwrap(body).ok()?).ok()?;
    let causes =
        causes.into_iter().map(|Cause { reason, field }| StatusCause { reason, field, message: String::new() });
    let (group, uid) = <_>::default();
    let details = StatusDetails { name, kind, causes: causes.collect(), group, uid, retry_after_seconds: 0 };
    Some(response::Status::failure(&message, &reason).with_details(details))
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum ListPart {
    Version(String),
    Item(Bytes),
}

/// Every field of the envelope and of the list inside it is a tag, a length and that many bytes.
#[derive(Default)]
pub(super) enum ListDecoder {
    #[default]
    BeforeMagic,
    InEnvelope,
    InList {
        bytes_left: usize,
    },
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Decoder for ListDecoder {
    type Item = ListPart;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<ListPart>> {
        const FIRST_FIELD: u8 = 0x0a;
        const SECOND_FIELD: u8 = 0x12;
        loop {
            match self {
                Self::BeforeMagic if input.len() < MAGIC.len() => return Ok(None),
                Self::BeforeMagic if input.split_to(MAGIC.len()) == MAGIC => *self = Self::InEnvelope,
                Self::BeforeMagic => return Err(invalid("the list is not Kubernetes' protobuf")),
                Self::InList { bytes_left: 0 } => {
                    input.clear();
                    return Ok(None);
                }
                _ => {}
            }
            let Some((&tag, mut rest)) = input.split_first() else { return Ok(None) };
            let length = match prost::decode_length_delimiter(&mut rest) {
                Ok(length) => length,
                Err(_) if input.len() <= 10 => return Ok(None),
                Err(_) => return Err(invalid("the list has a malformed length")),
            };
            let head = input.len() - rest.len();
            if matches!(self, Self::InEnvelope) && tag == SECOND_FIELD {
                input.advance(head);
                *self = Self::InList { bytes_left: length };
                continue;
            }
            if length > MAX_OBJECT_BYTES {
                return Err(invalid("the list has an oversized item"));
            }
            if rest.len() < length {
                return Ok(None);
            }
            input.advance(head);
            let field = input.split_to(length).freeze();
            if let Self::InList { bytes_left } = self {
                *bytes_left =
                    bytes_left.checked_sub(head + length).ok_or_else(|| invalid("an item overruns the list"))?;
                match tag {
                    FIRST_FIELD => return Ok(Some(ListPart::Version(ListMeta::decode(field)?.resource_version))),
                    SECOND_FIELD => return Ok(Some(ListPart::Item(field))),
                    _ => {}
                }
            }
        }
    }

    /// A list that is cut short must not pass for a short list: its missing pods would count as gone.
    fn decode_eof(&mut self, input: &mut BytesMut) -> io::Result<Option<ListPart>> {
        match self.decode(input)? {
            None if !matches!(self, Self::InList { bytes_left: 0 }) => Err(invalid("the list is cut short")),
            part => Ok(part),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn field(tag: u8, content: &[u8]) -> Vec<u8> {
        let mut bytes = vec![tag << 3 | 2];
        prost::encode_length_delimiter(content.len(), &mut bytes).unwrap();
        [&bytes, content].concat()
    }

    fn list(items: &[Vec<u8>]) -> Vec<u8> {
        let parts: Vec<_> =
            [field(1, &field(2, b"7"))].into_iter().chain(items.iter().map(|item| field(2, item))).collect();
        [MAGIC, &field(1, b"type"), &field(2, &parts.concat())].concat()
    }

    fn decode(stream: &[u8], chunk_bytes: usize) -> io::Result<Vec<ListPart>> {
        let (mut decoder, mut input, mut parts) = (ListDecoder::default(), BytesMut::new(), Vec::new());
        for chunk in stream.chunks(chunk_bytes) {
            input.extend_from_slice(chunk);
            while let Some(part) = decoder.decode(&mut input)? {
                parts.push(part);
            }
        }
        decoder.decode_eof(&mut input).map(|_| parts)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_list_decodes_the_same_in_any_chunks_and_never_when_cut(
            items in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 0..5),
            chunk_bytes in 1..40_usize,
            cut: prop::sample::Index,
        ) {
            let stream = list(&items);
            let items = items.into_iter().map(|item| ListPart::Item(item.into()));
            let expected: Vec<_> = [ListPart::Version("7".into())].into_iter().chain(items).collect();
            prop_assert_eq!(decode(&stream, chunk_bytes).unwrap(), expected);
            prop_assert!(decode(&stream[..cut.index(stream.len())], chunk_bytes).is_err());
        }

        #[test]
        fn a_damaged_list_never_yields_more_than_it_holds(at: prop::sample::Index, byte: u8, chunk_bytes in 1..40_usize) {
            let mut stream = list(&[vec![1; 200], vec![2; 20]]);
            *at.get_mut(&mut stream) = byte;
            let sizes = decode(&stream, chunk_bytes).into_iter().flatten().map(|part| match part {
                ListPart::Version(version) => version.len(),
                ListPart::Item(item) => item.len(),
            });
            prop_assert!(sizes.sum::<usize>() < stream.len());
        }
    }
}
