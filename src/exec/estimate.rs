//! Estimates how long work would take on more cores than there are.
//!
//! The work is divided as it would be, and each loop's tasks are run and timed one after another. The estimate leaves
//! out that real cores share their memory and their last cache.

use std::{cell::Cell, time::Instant};

thread_local! {
    /// Of the loops that have ended inside the current [`estimate`], with the time that simulating them took.
    static LOOPS: Cell<(Estimate, f64)> = Cell::default();
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Estimate {
    /// The seconds of all tasks together.
    pub work: f64,
    /// The seconds that they would take at once.
    pub span: f64,
    /// The seconds outside any parallel loop.
    pub serial: f64,
    pub tasks: usize,
    /// How often the threads wait for each other, along the chain of loops with the most such points.
    pub barriers: usize,
}

/// A machine that is imagined.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub threads: usize,
    pub meeting: Meeting,
}

/// What it costs two threads to share a loop.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Meeting {
    /// From offering the loop until both have left it.
    pub barrier_seconds: f64,
    /// For one to change a counter that the other has changed.
    pub handover_seconds: f64,
}

/// Times `run`, whose engine is simulating a [`Machine`].
pub(crate) fn estimate(run: impl FnOnce()) -> Estimate {
    let (outer, started) = (LOOPS.take(), Instant::now());
    run();
    let (seconds, (loops, simulating)) = (started.elapsed().as_secs_f64(), LOOPS.replace(outer));
    let serial = seconds - simulating;
    Estimate { work: serial + loops.work, span: serial + loops.span, serial, ..loops }
}

impl Machine {
    /// Gives each task to the thread that is free first, of `threads`.
    pub(super) fn for_each<T>(self, threads: usize, tasks: &mut [T], run: &dyn Fn(&mut T)) {
        let (started, (mut all, simulating)) = (Instant::now(), LOOPS.get());
        let (mut ends, mut work, mut barriers) = (vec![0.0f64; threads.min(tasks.len())], 0.0, 0);
        let claims = tasks.len() as f64;
        for task in tasks {
            let own = estimate(|| run(task));
            ends.iter_mut().min_by(|a, b| a.total_cmp(b)).into_iter().for_each(|end| *end += own.span);
            (work, barriers, all.tasks) = (work + own.work, barriers.max(own.barriers), all.tasks + own.tasks.max(1));
        }
        // Each further thread queues at one counter to come in and to leave, and each task at another to be claimed.
        let Meeting { barrier_seconds, handover_seconds } = self.meeting;
        let barrier = barrier_seconds + 2.0 * handover_seconds * ends.len().saturating_sub(2) as f64;
        all.span += ends.into_iter().fold((work / threads as f64).max(claims * handover_seconds), f64::max) + barrier;
        // A loop ends where the last loop inside it does.
        (all.work, all.barriers) = (all.work + work, all.barriers + barriers.max(1));
        LOOPS.set((all, simulating + started.elapsed().as_secs_f64()));
    }
}
