//! Where the arithmetic runs: the back end, the threads, the tuning values and scratch memory.

mod cpu;
mod engine;
mod scratch;
mod tuning;

use std::ops::Range;

#[cfg(feature = "cli")]
pub(crate) use cpu::{DATA_CACHES, cpu_name};
pub use engine::{Engine, EngineBuilder};
use linattn_kernels::Kernels;
pub(crate) use scratch::Scratch;
pub(crate) use tuning::Sizes;
pub use tuning::Tuning;

/// The least work that is worth offering to another thread of the pool: about 20 µs.
pub(crate) const MIN_TASK_FLOPS: usize = 2_000_000;

/// With fewer rows than this, a projection waits for its weights more than it computes.
const MIN_TASK_ROWS: usize = 48;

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
}

impl Exec {
    fn serial(kernels: Kernels, Sizes { chunk_size, block_size, crossover }: Sizes) -> Self {
        Self { kernels, chunk_size, block_size, crossover, threads: 1 }
    }

    /// How many threads `flops` of work can keep busy.
    pub fn threads_for(self, flops: usize) -> usize {
        (flops / MIN_TASK_FLOPS).clamp(1, self.threads)
    }

    /// Divides `range` into up to `parts` near-equal runs of whole `granule`s, and runs each with
    /// its share of `data` and of the threads. `cut(data, n)` splits after `n` items.
    pub fn split<T: Send>(
        self,
        (range, granule): (Range<usize>, usize),
        parts: usize,
        data: T,
        cut: &(impl Fn(T, usize) -> (T, T) + Sync),
        run: &(impl Fn(Self, Range<usize>, T) + Sync),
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
        cut: &(impl Fn(T, usize) -> (T, T) + Sync),
        run: &(impl Fn(Range<usize>, T) + Sync),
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
        if self.threads > 1 {
            rayon::join(a, b);
        } else {
            a();
            b();
        }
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
}
