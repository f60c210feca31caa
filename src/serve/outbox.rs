//! Hands an answer to its connection a piece at a time, and hangs up on a client that does not read.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use hyper::body::{Bytes, Frame, SizeHint};
use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};

/// A client must take a piece of this size in this time.
const PIECE_BYTES: usize = 64 << 10;
const WRITE_TIME: Duration = Duration::from_secs(30);

/// What a connection and its requests know of each other.
#[derive(Default)]
pub(super) struct Line {
    /// The requests that have arrived whole, and are being answered.
    requests: AtomicUsize,
    pub hang_up: Notify,
}

/// While it lives, its line is not idle.
pub(super) struct Busy(Arc<Line>);

impl Line {
    pub fn occupy(self: &Arc<Self>) -> Busy {
        self.requests.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    pub fn is_idle(&self) -> bool {
        self.requests.load(Relaxed) == 0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
    }
}

/// Of a response.
pub(super) enum Body {
    Short(Option<Bytes>),
    Piped { pieces: mpsc::Receiver<Bytes>, len: Option<usize> },
}

pub(super) struct Outbox {
    pieces: mpsc::Sender<Bytes>,
    busy: Busy,
}

impl Outbox {
    /// With the body that it fills, whose length may be known.
    pub fn new(busy: Busy, len: Option<usize>) -> (Self, Body) {
        let (sender, pieces) = mpsc::channel(1);
        (Self { pieces: sender, busy }, Body::Piped { pieces, len })
    }

    /// Returns whether the client is still there.
    pub async fn send(&self, text: &str) -> bool {
        for piece in text.as_bytes().chunks(PIECE_BYTES) {
            match timeout(WRITE_TIME, self.pieces.send(Bytes::copy_from_slice(piece))).await {
                Ok(Ok(())) => continue,
                Ok(Err(_)) => {}
                Err(_) => self.hang_up(),
            }
            return false;
        }
        true
    }

    /// Unlike the end of the body, this tells the client that the answer is not whole.
    pub fn hang_up(&self) {
        self.busy.0.hang_up.notify_one();
    }

    /// Waits until the client has left.
    pub async fn closed(&self) {
        self.pieces.closed().await;
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let piece = match self.get_mut() {
            Self::Short(bytes) => Poll::Ready(bytes.take()),
            Self::Piped { pieces, .. } => pieces.poll_recv(context),
        };
        piece.map(|piece| piece.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn size_hint(&self) -> SizeHint {
        let len = match self {
            Self::Short(bytes) => Some(bytes.as_ref().map_or(0, Bytes::len)),
            Self::Piped { len, .. } => *len,
        };
        len.map_or_else(SizeHint::new, |len| SizeHint::with_exact(len as u64))
    }
}
