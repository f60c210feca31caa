//! Estimates how a workload would scale to more cores than this machine has.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use serde::Serialize;

use super::workload::Workload;
use crate::{
    Engine, Result,
    exec::estimate::{Estimate, Machine, estimate},
};

/// The estimate for one number of threads.
#[derive(Serialize)]
pub(crate) struct Scaling {
    pub threads: usize,
    pub tasks: usize,
    /// How often the threads wait for each other.
    pub barriers: usize,
    pub serial_share: f64,
    /// What dividing the work adds to it, as a share.
    pub extra_work: f64,
    /// Over one thread.
    pub speed_up: f64,
}

/// `barrier_seconds` is what a loop costs when two threads share it.
pub(crate) fn scaling(
    engine: &Engine,
    workload: &mut Workload<'_>,
    threads: &[usize],
    barrier_seconds: f64,
    rounds: u16,
) -> Result<Vec<Scaling>> {
    let counts = [&[1], threads].concat();
    let mut best: Vec<Option<Estimate>> = vec![None; counts.len()];
    for _ in 0..=rounds {
        for (&threads, best) in counts.iter().zip(&mut best) {
            let (engine, mut outcome) = (engine.simulating(Machine { threads, barrier_seconds }), Ok(()));
            let new = estimate(|| outcome = (workload.run)(&engine));
            outcome?;
            *best = best.filter(|best| best.span < new.span).or(Some(new));
        }
    }
    let best: Vec<_> = best.into_iter().flatten().collect();
    let row = |(&threads, &Estimate { work, span, serial, tasks, barriers })| {
        let (extra_work, speed_up) = (work / best[0].work - 1.0, best[0].span / span);
        Scaling { threads, tasks, barriers, serial_share: serial / work, extra_work, speed_up }
    };
    Ok(counts.iter().zip(&best).skip(1).map(row).collect())
}

/// The median seconds of a loop of two empty tasks that run on two threads, unless the engine has no second thread.
pub(crate) fn barrier_seconds(engine: &Engine) -> Option<f64> {
    const ROUNDS: usize = 2000;
    const GIVE_UP: Duration = Duration::from_millis(500);
    let (begun, mut seconds) = (Instant::now(), Vec::new());
    engine.run(usize::MAX, |exec| {
        while exec.threads > 1 && seconds.len() < ROUNDS && begun.elapsed() < GIVE_UP {
            let (arrived, started) = (AtomicUsize::new(0), Instant::now());
            // Each task waits for the other, so that one thread cannot take both.
            exec.for_each(0..2, |_, _| {
                arrived.fetch_add(1, Relaxed);
                while arrived.load(Relaxed) < 2 && begun.elapsed() < GIVE_UP {}
            });
            seconds.push(started.elapsed().as_secs_f64());
        }
    });
    seconds.sort_by(f64::total_cmp);
    seconds.get(ROUNDS / 2).copied()
}
