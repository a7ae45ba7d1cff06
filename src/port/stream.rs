//! A connection's entry in the table, and the stream that keeps it up to date.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
    time::Instant,
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connections::{Connections, Stage};

#[derive(Clone, Default)]
pub struct Table(Arc<Mutex<Connections>>);

impl Table {
    pub fn lock(&self) -> MutexGuard<'_, Connections> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Entry {
    pub table: Table,
    pub id: u64,
}

impl Entry {
    pub fn advance(&self, from: &[Stage], to: Stage) {
        self.table.lock().advance(self.id, from, to, Instant::now());
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.table.lock().remove(self.id);
    }
}

/// Notes when a request's first byte arrives and when an answer's last has left, neither of which hyper reports.
pub struct Watched<'a, S>(pub S, pub &'a Entry);

impl<S: AsyncRead + Unpin> AsyncRead for Watched<'_, S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_read(cx, buffer))?;
        self.1.advance(&[Stage::Opening, Stage::Idle], Stage::Receiving);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<'_, S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_flush(cx))?;
        self.1.advance(&[Stage::Sending], Stage::Idle);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
