//! Where the arithmetic runs: the back end, the threads, the tuning values and scratch memory.

mod cpu;
mod engine;
pub(crate) mod memory;
mod precision;
mod scratch;
#[cfg(feature = "cli")]
pub(crate) mod simulation;
mod spin;
mod team;
mod tuning;

use std::{ops::Range, sync::Mutex};

#[cfg(feature = "cli")]
pub(crate) use cpu::{DATA_CACHES, cpu_name};
pub use engine::{Engine, EngineBuilder};
use linattn_kernels::Kernels;
pub use precision::Precision;
pub(crate) use scratch::Scratch;
pub use tuning::Tuning;
pub(crate) use tuning::{Sizes, TuningKey};

/// The least work that is worth offering to a thread that may be asleep: about 20 µs.
const MIN_TASK_FLOPS: usize = 2_000_000;

/// The same for a thread that is looking for work.
const MIN_AWAKE_TASK_FLOPS: usize = 500_000;

/// With fewer rows than this, a projection waits for its weights more than it computes.
const MIN_TASK_ROWS: usize = 48;

/// Work that waits for memory, such as a norm, takes as long for each value as this many FLOPs of a projection.
pub(crate) const FLOPS_PER_VALUE: usize = 64;

/// How work reaches other threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Forks {
    Rayon,
    Team,
    #[cfg(feature = "cli")]
    Simulated,
}

/// An engine's settings inside one call, with the threads that this part of the call may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exec {
    pub kernels: Kernels,
    pub chunk_size: usize,
    pub block_size: usize,
    /// The fewest tokens for which gated attention takes the chunked form.
    pub crossover: usize,
    /// With 1, rayon is never called.
    pub threads: usize,
    /// That of the model which is running.
    pub precision: Precision,
    pub forks: Forks,
    /// The least work that is worth offering to another thread.
    pub min_task_flops: usize,
}

impl Exec {
    fn serial(kernels: Kernels, Sizes { chunk_size, block_size, crossover }: Sizes) -> Self {
        Self {
            kernels,
            chunk_size,
            block_size,
            crossover,
            threads: 1,
            precision: Precision::Exact,
            forks: Forks::Rayon,
            min_task_flops: MIN_TASK_FLOPS,
        }
    }

    /// For threads that are looking for work.
    pub fn awake(self) -> Self {
        Self { min_task_flops: MIN_AWAKE_TASK_FLOPS, ..self }
    }

    /// Whether tasks that are offered together really run at the same time.
    pub fn is_concurrent(self) -> bool {
        matches!(self.forks, Forks::Rayon | Forks::Team)
    }

    /// How many threads `flops` of work can keep busy.
    pub fn threads_for(self, flops: usize) -> usize {
        (flops / self.min_task_flops).clamp(1, self.threads)
    }

    /// Divides `range` into up to `parts` near-equal runs of whole `granule`s, and runs each with
    /// its share of `data` and of the threads. `cut(data, n)` splits after `n` items.
    pub fn split<T: Send>(
        self,
        (range, granule): (Range<usize>, usize),
        parts: usize,
        data: T,
        cut: &(dyn Fn(T, usize) -> (T, T) + Sync),
        run: &(dyn Fn(Self, Range<usize>, T) + Sync),
    ) {
        let parts = parts.min(range.len().div_ceil(granule)).max(1);
        let inner = Self { threads: (self.threads / parts).max(1), ..self };
        self.halve((range, granule), parts, data, cut, &|range, data| run(inner, range, data));
    }

    fn halve<T: Send>(
        self,
        (range, granule): (Range<usize>, usize),
        parts: usize,
        data: T,
        cut: &(dyn Fn(T, usize) -> (T, T) + Sync),
        run: &(dyn Fn(Range<usize>, T) + Sync),
    ) {
        if parts == 1 {
            return run(range, data);
        }
        let front_parts = parts / 2;
        let front_len = range.len().div_ceil(granule) * front_parts / parts * granule;
        let (middle, (front, back)) = (range.start + front_len, cut(data, front_len));
        self.join(
            || self.halve((range.start..middle, granule), front_parts, front, cut, run),
            || self.halve((middle..range.end, granule), parts - front_parts, back, cut, run),
        );
    }

    /// Runs both, at once if there are threads.
    pub fn join(self, a: impl FnOnce() + Send, b: impl FnOnce() + Send) {
        let (mut a, mut b) = (Some(a), Some(b));
        self.join_dyn(&mut || call_once(&mut a), &mut || call_once(&mut b));
    }

    /// Not generic, so that the code of forking is compiled once and not for every caller.
    #[inline(never)]
    fn join_dyn(self, a: &mut (dyn FnMut() + Send), b: &mut (dyn FnMut() + Send)) {
        match self.forks {
            _ if self.threads == 1 => {
                a();
                b();
            }
            Forks::Rayon => spin::join(a, b),
            Forks::Team => team::join(a, b),
            #[cfg(feature = "cli")]
            Forks::Simulated => simulation::join(self.threads, a, b),
        }
    }

    /// Lets `workers` threads draw `tasks` until none is left, so that a slow core holds up nobody.
    pub fn share<T>(self, workers: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(Self, T) + Sync) {
        if workers <= 1 {
            return tasks.for_each(|task| run(self, task));
        }
        #[cfg(feature = "cli")]
        if self.forks == Forks::Simulated {
            let inner = Self { threads: (self.threads / workers).max(1), ..self };
            return simulation::share(workers, self.threads, tasks, |task| run(inner, task));
        }
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().expect("drawing a task never panics").next();
        self.split((0..workers, 1), workers, (), &|(), _| ((), ()), &|exec, _, ()| {
            while let Some(task) = next() {
                run(exec, task);
            }
        });
    }

    /// For work that forks and joins many times: while the result lives, the other threads do not fall asleep.
    pub fn keep_awake(self) -> Option<impl Drop> {
        (self.threads > 1 && self.forks == Forks::Rayon).then(spin::Awake::new)
    }

    /// Runs work on independent rows in blocks that fit in cache. With too few rows to go round,
    /// a block is handed several threads.
    pub fn row_blocks<T: Send>(
        self,
        rows: usize,
        flops_per_row: usize,
        data: T,
        cut: impl Fn(T, usize) -> (T, T) + Sync,
        run: impl Fn(Self, Range<usize>, T) + Sync,
    ) {
        // A whole number of register tiles on every back end.
        const GRANULE: usize = 12;
        let threads = self.threads_for(rows.saturating_mul(flops_per_row)).min(rows / MIN_TASK_ROWS).max(1);
        let parts = rows.div_ceil(self.block_size).next_multiple_of(threads);
        self.split((0..rows, GRANULE), parts, data, &cut, &run);
    }

    /// [`row_blocks`](Self::row_blocks) over a slice with rows of `width`.
    pub fn slice_blocks(
        self,
        data: &mut [f32],
        width: usize,
        flops_per_row: usize,
        run: impl Fn(Self, Range<usize>, &mut [f32]) + Sync,
    ) {
        self.row_blocks(data.len() / width, flops_per_row, data, |data, rows| data.split_at_mut(rows * width), run);
    }

    /// Runs light work on each row of `data`, in runs so short that a second pass finds them in cache.
    pub fn map_rows(self, data: &mut [f32], width: usize, run: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        const RUN_VALUES: usize = 8192;
        let (step, parts) = (RUN_VALUES.div_ceil(width), self.threads_for(data.len().saturating_mul(FLOPS_PER_VALUE)));
        let rows = 0..data.len() / width;
        self.split((rows, 1), parts, data, &|data, rows| data.split_at_mut(rows * width), &|_, rows, data| {
            for (start, data) in rows.step_by(step).zip(data.chunks_mut(step * width)) {
                run(start..start + data.len() / width, data);
            }
        });
    }
}

/// Lets `work` stand behind a `dyn FnMut`, which needs no allocation.
fn call_once<T>(work: &mut Option<impl FnOnce() -> T>) -> T {
    work.take().expect("work is run once")()
}
