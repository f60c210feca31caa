//! The threads of loading, which has no engine.
//!
//! It must not start rayon's global pool, which the program may yet set up, and which a forked process has lost. So
//! it runs in its caller's pool, or else in one that ends with it.

use std::{num::NonZero, thread};

use rayon::{ThreadBuilder, ThreadPoolBuilder};

use super::room;

/// More would only wait for the disk or for page faults.
const MAX_THREADS: usize = 8;

/// Fewer bytes of weights are read before threads have started.
const MIN_BYTES: u64 = 4 << 20;

/// The address space of a thread's stack and of its arena in glibc.
const THREAD_BYTES: u64 = 66 << 20;

/// Threads make sure of their memory each for itself, so they are used only where there is this much to spare.
const SPARE_BYTES: u64 = 512 << 20;

pub(super) fn is_in_pool() -> bool {
    rayon::current_thread_index().is_some()
}

/// Runs `load`, which reads about `bytes` of weights, in a pool if that pays and the system allows one.
pub(crate) fn with_threads<T: Send>(bytes: u64, load: impl FnOnce() -> T + Send) -> T {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let has_room = || room::check("threads", bytes.saturating_add(SPARE_BYTES + threads as u64 * THREAD_BYTES)).is_ok();
    let (mut load, mut loaded) = (Some(load), None);
    let mut run = || loaded = load.take().map(|load| load());
    let run: &mut (dyn FnMut() + Send) = &mut run;
    let pool = ThreadPoolBuilder::new().num_threads(threads);
    if is_in_pool()
        || threads == 1
        || bytes < MIN_BYTES
        || !has_room()
        || pool.build_scoped(ThreadBuilder::run, |pool| pool.install(&mut *run)).is_err()
    {
        run();
    }
    loaded.expect("it has run")
}

/// Side by side in a pool, and otherwise one after the other.
pub(crate) fn join<A: Send, B: Send>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B + Send) -> (A, B) {
    if is_in_pool() { rayon::join(first, second) } else { (first(), second()) }
}
