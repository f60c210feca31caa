//! Stops a long call when its caller asks for that.
//!
//! A thread that meets a checkpoint after the request unwinds, as from a panic but in silence, up to the engine.

use std::{
    any::Any,
    fmt, panic,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
    time::Instant,
};

/// Milliseconds between two questions. Python's must take the GIL.
const INTERVAL: u64 = 50;

/// Says whether to stop.
#[derive(Clone)]
pub(super) struct Question(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl fmt::Debug for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Question")
    }
}

/// What a call unwinds with.
struct Stopped;

/// The state of the question during one call.
#[derive(Debug)]
pub(super) struct Interrupt<'a> {
    question: &'a Question,
    caller: ThreadId,
    started: Instant,
    /// In milliseconds from the start.
    last_asked: AtomicU64,
    is_stopped: AtomicBool,
}

impl<'a> Interrupt<'a> {
    pub fn new(question: &'a Question) -> Self {
        let (caller, started) = (thread::current().id(), Instant::now());
        Self { question, caller, started, last_asked: 0.into(), is_stopped: false.into() }
    }

    /// Asks the question if it is due, and this is the caller's thread.
    pub fn ask(&self) {
        let now = self.started.elapsed().as_millis() as u64;
        let is_due = now >= self.last_asked.load(Relaxed) + INTERVAL && !self.is_stopped.load(Relaxed);
        if is_due && thread::current().id() == self.caller {
            self.last_asked.store(now, Relaxed);
            self.is_stopped.store(self.question.0(), Relaxed);
        }
    }

    pub fn checkpoint(&self) {
        self.ask();
        if self.is_stopped.load(Relaxed) {
            panic::resume_unwind(Box::new(Stopped));
        }
    }

    /// The result of `work`, unless the answer was to stop. Real panics go on.
    pub fn catch<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let is_ours = |payload: &(dyn Any + Send)| payload.is::<Stopped>();
        match panic::catch_unwind(panic::AssertUnwindSafe(work)) {
            Err(payload) if !is_ours(&*payload) => panic::resume_unwind(payload),
            outcome => outcome.ok().filter(|_| !self.is_stopped.load(Relaxed)),
        }
    }
}
