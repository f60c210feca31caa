//! Threads that wait a moment before they sleep.
//!
//! A decoding step is a hundred small products. Rayon puts an idle thread to sleep within microseconds, and
//! waking it takes 30 to 50 µs, which is as long as one of those products.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use rayon::Yield;

/// How long a thread looks for work before it is left to rayon. The limit also means that no wait can deadlock.
pub(super) const PATIENCE: Duration = Duration::from_micros(300);

/// Takes the pool's work while `waiting` holds.
fn help_while(waiting: &AtomicBool) {
    let mut idle_since = None;
    while waiting.load(Relaxed) {
        if rayon::yield_now() == Some(Yield::Executed) {
            idle_since = None;
        } else if idle_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return;
        } else {
            // With more threads than cores, the one that is awaited may need this core.
            thread::yield_now();
        }
    }
}

/// [`rayon::join`], where the thread that finishes first stays awake for the other.
pub(super) fn join(a: impl FnOnce() + Send, b: impl FnOnce() + Send) {
    let b_is_running = AtomicBool::new(false);
    rayon::join(
        || {
            a();
            help_while(&b_is_running);
        },
        || {
            b_is_running.store(true, Relaxed);
            b();
            b_is_running.store(false, Relaxed);
        },
    );
}

/// While it lives, the other threads of the current pool look for work.
pub(super) struct Awake(Arc<AtomicBool>);

impl Awake {
    pub fn new() -> Self {
        let (wanted, owner) = (Arc::new(AtomicBool::new(true)), rayon::current_thread_index());
        let awake = Self(wanted.clone());
        rayon::spawn_broadcast(move |context| {
            if Some(context.index()) != owner {
                help_while(&wanted);
            }
        });
        awake
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}
