//! Divides projections of the same rows among threads, in one fork and join.
//!
//! Small weights stay in every core's cache, so each thread takes some of the rows. Large ones come from memory, so
//! each thread takes some of the columns, and every weight is fetched once for all the rows.

use std::{array, iter, ops::Range};

use linattn_kernels::{Activation, Epilogue, MatMut, MatRef, PANEL};

use super::{Input, Linear};
use crate::exec::{Exec, Scratch};

/// A product with few rows takes about as long as one with this many: it waits for the weights.
const WEIGHT_TRAFFIC_IN_ROWS: usize = 12;

/// The most weights, in number, that count as small.
const SMALL_WEIGHTS: usize = 1 << 20;

/// Rows that share one pass over large weights. More would push each other out of the last cache.
const ROWS_PER_PASS: usize = 1024;

/// A whole number of register tiles on every back end.
const TILE_ROWS: usize = 12;

/// The widest register tile.
const STRIP: usize = 4 * PANEL;

/// Weights in a slab of columns that several blocks of rows read in turn, while it is in cache.
const SLAB_WEIGHTS: usize = 1 << 18;

/// The FLOPs that would take as long as projecting `rows` rows.
pub(crate) fn work(rows: usize, flops_per_row: usize) -> usize {
    rows.max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(flops_per_row)
}

/// How one output `y` comes from the rows `x`.
#[derive(Clone, Copy)]
pub(super) enum Job<'a> {
    /// `y = activation(linear(x))`.
    Write(&'a Linear, Activation),
    /// `y += linear(x)`.
    Add(&'a Linear),
    /// `y = silu(gate(x)) · up(x)`.
    SwiGlu { gate: &'a Linear, up: &'a Linear },
}

impl<'a> Job<'a> {
    fn first(self) -> &'a Linear {
        let (Self::Write(linear, _) | Self::Add(linear) | Self::SwiGlu { gate: linear, .. }) = self;
        linear
    }

    fn linears(self) -> impl Iterator<Item = &'a Linear> {
        iter::once(self.first()).chain(if let Self::SwiGlu { up, .. } = self { Some(up) } else { None })
    }

    fn weights_per_column(self) -> usize {
        self.linears().map(Linear::inputs).sum()
    }

    fn run(self, exec: Exec, x: (&Input<'_>, Range<usize>), column: usize, mut y: MatMut<'_>) {
        let plain = Epilogue::default();
        match self {
            Self::Write(linear, activation) => linear.write_tile(exec, x, column, Epilogue { activation, ..plain }, y),
            Self::Add(linear) => linear.write_tile(exec, x, column, Epilogue { accumulate: true, ..plain }, y),
            Self::SwiGlu { gate, up } => {
                let mut factors = Scratch::new(y.rows() * y.cols());
                gate.write_tile(exec, x.clone(), column, plain, y.reborrow());
                up.write_tile(exec, x, column, plain, MatMut::new(&mut factors, y.cols()));
                let factors = MatRef::new(&factors, y.cols());
                exec.kernels.swiglu(y, factors);
            }
        }
    }
}

type Jobs<'a, const N: usize> = [Option<(Job<'a>, MatMut<'a>)>; N];

/// `linear(x)` for each of `linears`. One that is absent gives an empty result.
pub(super) fn project_each<const N: usize>(exec: Exec, x: &[f32], linears: [Option<&Linear>; N]) -> [Scratch; N] {
    let len = |linear: &Linear| x.len() / linear.inputs() * linear.outputs();
    let mut results = linears.map(|linear| Scratch::new(linear.map_or(0, len)));
    let mut outputs = results.iter_mut();
    let jobs = linears.map(|linear| {
        let (linear, y) = linear.zip(outputs.next())?;
        Some((Job::Write(linear, Activation::Identity), &mut y[..]))
    });
    project(exec, x, jobs);
    results
}

/// Runs each job on the rows `x`.
pub(super) fn project<const N: usize>(exec: Exec, x: &[f32], jobs: [Option<(Job<'_>, &mut [f32])>; N]) {
    let Some(width) = jobs.iter().flatten().map(|(job, _)| job.first().inputs()).next() else { return };
    let x = MatRef::new(x, width);
    let mut jobs: Jobs<'_, N> = jobs.map(|job| job.map(|(job, y)| (job, MatMut::new(y, job.first().outputs()))));
    let weights = jobs.iter().flatten().map(|(job, y)| job.weights_per_column() * y.cols()).sum::<usize>();
    if weights <= SMALL_WEIGHTS {
        let run = |exec, rows, jobs| by_columns(exec, x.slice_rows(rows), jobs, weights);
        return exec.row_blocks(x.rows(), 2 * weights, jobs, split_rows, run);
    }
    for rows in even_runs(x.rows(), ROWS_PER_PASS) {
        let own;
        (own, jobs) = split_rows(jobs, rows.len());
        by_columns(exec, x.slice_rows(rows), own, weights);
    }
}

fn split_rows<const N: usize>(mut jobs: Jobs<'_, N>, rows: usize) -> (Jobs<'_, N>, Jobs<'_, N>) {
    let back = array::from_fn(|index| {
        let (job, y) = jobs[index].take()?;
        let (front, back) = y.split_rows(rows);
        jobs[index] = Some((job, front));
        Some((job, back))
    });
    (jobs, back)
}

/// Covers `0..len` with near-equal runs of about `most` or fewer, which are whole register tiles.
fn even_runs(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let step = len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(TILE_ROWS).max(1);
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

fn by_columns<const N: usize>(exec: Exec, x: MatRef<'_>, jobs: Jobs<'_, N>, weights: usize) {
    let (rows, threads) = (x.rows(), exec.threads_for(work(x.rows(), 2 * weights)));
    // With more threads than strips, the strips narrow for a lone row, and otherwise the rows are divided too.
    let columns = jobs.iter().flatten().map(|(_, y)| y.cols()).sum::<usize>();
    let strip = if rows == 1 && columns < 2 * threads * STRIP { 2 * PANEL } else { STRIP };
    let workers = threads.div_ceil(threads.div_ceil(columns.div_ceil(strip)));
    let x = Input::new(exec, x, jobs.iter().flatten().flat_map(|(job, _)| job.linears()));
    let block = if weights <= SMALL_WEIGHTS { rows } else { x.block_rows(exec) };
    let largest_slab = if rows > WEIGHT_TRAFFIC_IN_ROWS && weights > SMALL_WEIGHTS { SLAB_WEIGHTS } else { weights };

    // Slabs shrink as the work runs out, so that the threads finish together.
    let (mut jobs, mut left) = (jobs.into_iter().flatten().map(|(job, y)| (job, 0, y)), weights);
    let mut current = None;
    let slabs = iter::from_fn(|| {
        let (job, column, y) = current.take().or_else(|| jobs.next())?;
        let share = if workers > 1 { left / (2 * workers) } else { left };
        let columns = (share.min(largest_slab) / job.weights_per_column()).max(1).next_multiple_of(strip).min(y.cols());
        let (slab, rest) = y.split_cols(columns);
        current = (rest.cols() > 0).then_some((job, column + columns, rest));
        left -= columns * job.weights_per_column();
        Some((job, column, slab))
    });
    Exec { threads, ..exec }.share(workers, slabs, |exec, (job, column, y)| {
        exec.split((0..rows, TILE_ROWS), exec.threads, y, &MatMut::split_rows, &|exec, part, mut y| {
            for run in even_runs(part.len(), block.max(1)) {
                let own;
                (own, y) = y.split_rows(run.len());
                job.run(exec, (&x, part.start + run.start..part.start + run.end), column, own);
            }
        });
    });
}
