//! Estimates how long work would take on more cores than there are.
//!
//! The work is divided as it would be, and its tasks are run and timed one after another. The estimate leaves out
//! that real cores share their memory and their last cache.

use std::{cell::Cell, time::Instant};

/// What it costs to hand a task to a thread that is awake, and to hear back.
const FORK_SECONDS: f64 = 1e-6;

thread_local! {
    static TOTALS: Cell<Totals> = const { Cell::new(Totals { saved: 0.0, divided: 0.0, forks: 0 }) };
}

#[derive(Clone, Copy)]
struct Totals {
    /// The seconds that running tasks at once would have saved.
    saved: f64,
    /// The seconds spent inside any fork.
    divided: f64,
    forks: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Estimate {
    /// The seconds of all tasks together.
    pub work: f64,
    /// The seconds that they would take at once.
    pub span: f64,
    /// The seconds in which only one thread had work.
    pub serial: f64,
    pub tasks: usize,
}

pub(crate) fn estimate(run: impl FnOnce()) -> Estimate {
    let (before, started) = (TOTALS.get(), Instant::now());
    run();
    let (work, after) = (started.elapsed().as_secs_f64(), TOTALS.get());
    let (span, serial) = (work - (after.saved - before.saved), work - (after.divided - before.divided));
    Estimate { work, span, serial, tasks: 1 + after.forks - before.forks }
}

/// Gives each task to the worker that is free first. Together they have `threads` threads.
pub(super) fn share<T>(workers: usize, threads: usize, tasks: impl Iterator<Item = T>, mut run: impl FnMut(T)) {
    let (before, mut ends, mut work, mut count) = (TOTALS.get(), vec![0.0f64; workers], 0.0, 0usize);
    for task in tasks {
        let own = estimate(|| run(task));
        ends.iter_mut().min_by(|a, b| a.total_cmp(b)).into_iter().for_each(|end| *end += own.span);
        (work, count) = (work + own.work, count + 1);
    }
    let span = ends.into_iter().fold(work / threads as f64, f64::max) + FORK_SECONDS * f64::from(workers.ilog2());
    let forks = TOTALS.get().forks + count.saturating_sub(1);
    TOTALS.set(Totals { saved: before.saved + work - span, divided: before.divided + work, forks });
}

pub(super) fn join(threads: usize, a: impl FnOnce(), b: impl FnOnce()) {
    let (mut a, mut b) = (Some(a), Some(b));
    share(2, threads, 0..2, |_| match a.take() {
        Some(a) => a(),
        None => b.take().into_iter().for_each(|b| b()),
    });
}
