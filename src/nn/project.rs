//! Divides projections of the same rows among threads.
//!
//! The rows are divided into blocks, and each block's columns into slabs. Small weights stay in every core's cache, so
//! their blocks are short and as a rule have one thread each. Large ones come from memory, so their blocks are tall,
//! and each weight is fetched once for a block.

use std::{array, iter};

use linattn_kernels::{Curve, Epilogue, MatMut, MatRef, STRIP, row_runs};

use super::{Input, Linear, Pointwise, SwiGluLimits, input::Roundings};
use crate::{
    exec::{Exec, Scratch, cut_into},
    ops::Patch,
};

/// A product with few rows takes about as long as one with this many: it waits for the weights.
const WEIGHT_TRAFFIC_IN_ROWS: usize = 12;

/// The most weights, in number, that count as small.
const SMALL_WEIGHTS: usize = 1 << 20;

/// Rows that share one pass over large weights. More would push each other out of the last cache.
const ROWS_PER_PASS: usize = 1024;

/// Weights in a slab of columns that several runs of rows read in turn, while it is in cache.
const SLAB_WEIGHTS: usize = 1 << 18;

/// About the most slabs for a few rows. Each takes so little time that listing more would hold up the threads.
const MOST_QUICK_SLABS: usize = 32;

/// As a rule one thread normalises and rounds a block's rows before it offers the slabs, which takes no loop. More
/// threads than this would lose more by waiting for that than one more loop costs.
const MOST_THREADS_TO_HOLD_UP: usize = 16;

/// The FLOPs that would take as long as projecting `rows` rows.
pub(crate) fn work(rows: usize, flops_per_row: usize) -> usize {
    rows.max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(flops_per_row)
}

/// How an output `y` comes from the rows `x`. All of it is done slab by slab, while that is in cache.
#[derive(Clone, Copy)]
pub(super) enum Projection<'a> {
    /// `y = f(linear(x))`.
    Through(&'a Linear, Pointwise),
    /// `y = max(curve(linear(x)) · factors, floor)`, with a factor for each column: the form of every learned decay.
    LogDecay { linear: &'a Linear, curve: Curve, factors: &'a [f32], floor: f32 },
    /// `y += linear(x)`.
    Add(&'a Linear),
    /// `y = silu(gate(x)) · up(x)`.
    SwiGlu { gate: &'a Linear, up: &'a Linear, limits: Option<SwiGluLimits> },
}

/// `linear(x)`, if there is such a layer.
pub(super) fn plain<'a>(linear: impl Into<Option<&'a Linear>>) -> Option<Projection<'a>> {
    linear.into().map(|linear| Projection::Through(linear, Pointwise::IDENTITY))
}

impl<'a> Projection<'a> {
    fn first(self) -> &'a Linear {
        let (Self::Through(linear, _)
        | Self::LogDecay { linear, .. }
        | Self::Add(linear)
        | Self::SwiGlu { gate: linear, .. }) = self;
        linear
    }

    pub fn linears(self) -> impl Iterator<Item = &'a Linear> {
        iter::once(self.first()).chain(if let Self::SwiGlu { up, .. } = self { Some(up) } else { None })
    }

    pub fn flops_per_row(self) -> usize {
        self.linears().map(Linear::flops_per_row).sum()
    }

    fn run(self, exec: Exec, x: Input<'_>, mut y: Patch<'_>) {
        let (columns, epilogue) =
            (y.cols(), Epilogue { accumulate: matches!(self, Self::Add(_)), ..Epilogue::default() });
        self.first().write_tile(exec, x, columns.start, epilogue, y.values.reborrow());
        match self {
            Self::Through(_, f) => f.apply_to(exec, y.values.reborrow()),
            Self::LogDecay { curve, factors, floor, .. } => {
                exec.kernels.gate(curve, &factors[columns], floor, y.values.reborrow());
            }
            Self::SwiGlu { up, limits, .. } => {
                let mut factors = Scratch::new(y.values.rows() * columns.len());
                up.write_tile(exec, x, columns.start, epilogue, MatMut::new(&mut factors, columns.len()));
                limits.inspect(|limits| limits.apply(y.values.reborrow(), &mut factors));
                exec.kernels.swiglu(y.values.reborrow(), MatRef::new(&factors, columns.len()));
            }
            Self::Add(_) => {}
        }
        y.round(exec);
    }
}

/// Projections of the same rows, each with the place for its result.
type Outputs<'p, 'y, const N: usize> = [Option<(Projection<'p>, Patch<'y>)>; N];

/// The result of each of `projections`. One that is absent gives an empty result.
pub(super) fn project_each<const N: usize>(
    exec: Exec,
    x: Input<'_>,
    projections: [Option<Projection<'_>>; N],
) -> [Scratch; N] {
    let len = |linear: &Linear| x.values.len() / linear.inputs() * linear.outputs();
    let mut results = projections.map(|projection| Scratch::new(projection.map_or(0, |own| len(own.first()))));
    let mut places = results.iter_mut();
    let outputs = projections.map(|projection| {
        let (projection, y) = projection.zip(places.next())?;
        Some((projection, Patch::new(y, projection.first().outputs())))
    });
    project(exec, x, outputs);
    results
}

pub(super) fn project<const N: usize>(exec: Exec, x: Input<'_>, outputs: Outputs<'_, '_, N>) {
    let linears = || outputs.iter().flatten().flat_map(|(projection, _)| projection.linears());
    let Some(width) = linears().map(Linear::inputs).next() else { return };
    let roundings = linears().filter_map(|linear| linear.rounding(exec)).collect();
    let (rows, weights) = (x.values.len() / width, linears().map(Linear::outputs).sum::<usize>() * width);
    let exec = exec.for_work(work(rows, 2 * weights));
    let blocks = row_runs(rows, row_blocks(exec, rows, weights, weights / width));
    let threads = match weights {
        ..=SMALL_WEIGHTS => (exec.threads / blocks.len().max(1)).max(1),
        // A thread that has ended its own block helps with the others.
        _ => exec.threads.div_ceil(blocks.len().max(1)).max(exec.threads.min(2)),
    };
    exec.for_each_run(blocks, outputs, split_rows, |exec, rows, outputs| {
        let (x, exec) = (x.rows(rows.clone(), width), exec.with_threads(threads));
        let prepared = match rows.len() {
            _ if threads <= MOST_THREADS_TO_HOLD_UP => x.prepare_if_needed(exec.with_threads(1), width, roundings),
            // Each of them has about one slab, and prepares the row for itself.
            1 => None,
            _ => x.prepare_if_needed(exec, width, roundings),
        };
        by_columns(exec, prepared.as_ref().map_or(x, Input::from), roundings, outputs, weights);
    });
}

/// How many blocks the rows should become.
fn row_blocks(exec: Exec, rows: usize, weights: usize, columns: usize) -> usize {
    // With fewer rows than these, a product would spend much of its time on getting and decoding its weights.
    let (fewest_rows, most_rows) = if weights <= SMALL_WEIGHTS { (48, exec.block_size) } else { (128, ROWS_PER_PASS) };
    let for_lack_of_columns = exec.threads / columns.div_ceil(exec.kernels.narrowest_strip(rows));
    rows.div_ceil(most_rows).next_multiple_of((rows / fewest_rows).max(for_lack_of_columns).clamp(1, exec.threads))
}

fn split_rows<'p, 'y, const N: usize>(
    mut outputs: Outputs<'p, 'y, N>,
    rows: usize,
) -> (Outputs<'p, 'y, N>, Outputs<'p, 'y, N>) {
    let back = array::from_fn(|index| {
        let (projection, y) = outputs[index].take()?;
        let (front, back) = y.split_rows(rows);
        outputs[index] = Some((projection, front));
        Some((projection, back))
    });
    (outputs, back)
}

fn by_columns<const N: usize>(
    exec: Exec,
    x: Input<'_>,
    roundings: Roundings,
    outputs: Outputs<'_, '_, N>,
    weights: usize,
) {
    let Some((first, y)) = outputs.iter().flatten().next() else { return };
    let (width, rows) = (first.first().inputs(), y.values.rows());
    let columns = outputs.iter().flatten().map(|(_, y)| y.values.cols()).sum::<usize>();
    let (is_tall, is_large) = (rows > WEIGHT_TRAFFIC_IN_ROWS, weights > SMALL_WEIGHTS);
    let fewest = if is_tall { 1 } else { columns.div_ceil(MOST_QUICK_SLABS.max(exec.threads)) };
    let most = if is_tall && is_large { (SLAB_WEIGHTS / (weights / columns)).max(1) } else { columns };
    let (narrowest, runs) =
        (exec.kernels.narrowest_strip(rows), if is_large { rows.div_ceil(x.block_rows(exec)) } else { 1 });

    let projections = outputs.each_ref().map(|output| output.as_ref().map(|&(projection, _)| projection));
    let mut outputs = projections.iter().flatten().zip(outputs.into_iter().flatten().map(|(_, y)| y));
    // Slabs shrink as the work runs out, so that the threads finish together.
    let (mut current, mut left) = (None, columns);
    let slabs = iter::from_fn(|| {
        let (projection, y) = current.take().or_else(|| outputs.next())?;
        let share = if exec.threads > 1 { (left / (2 * exec.threads)).max(fewest) } else { left };
        let columns = match share.min(most) {
            columns @ STRIP.. if is_tall && columns < left => columns - columns % STRIP,
            columns @ STRIP.. => columns.next_multiple_of(STRIP),
            columns => columns.next_multiple_of(narrowest),
        };
        let columns = columns.next_multiple_of(y.granule()).min(y.values.cols());
        let (slab, rest) = y.split_cols(columns);
        current = (rest.values.cols() > 0).then_some((projection, rest));
        left -= columns;
        Some((projection, slab))
    });
    exec.for_each(slabs, |exec, (projection, y)| {
        let prepared = x.prepare_if_needed(exec.with_threads(1), width, roundings);
        let x = prepared.as_ref().map_or(x, Input::from);
        for (rows, y) in cut_into(row_runs(rows, runs), y, Patch::split_rows) {
            projection.run(exec, x.rows(rows, width), y);
        }
    });
}

#[cfg(test)]
mod tests {
    use linattn_kernels::{Packed, Random, Storage};

    use super::*;
    use crate::{Engine, Precision};

    #[test]
    fn each_matrix_gets_its_own_rounding_whatever_reads_the_rows_beside_it() {
        let (engine, [rows, outputs, inputs]) = (Engine::new().unwrap(), [5, 16, 256]);
        let linears = [Storage::Q4K, Storage::Q8_0].map(|storage| {
            // Any two of these bytes make a normal f16.
            let bytes: Vec<u8> = (0x20..0x3f).cycle().take(outputs * storage.row_bytes(inputs)).collect();
            let mut weights = Packed::zeros(storage, outputs, inputs).unwrap();
            assert!(weights.strips_mut(outputs).all(|strip| engine.kernels.pack(&bytes, strip)));
            Linear { weights, ..Linear::new(&[0.0], [1, 1], None).unwrap() }
        });
        let x = Random::new(0).uniform(rows * inputs, 1.0);
        engine.run(0, |exact| {
            let fast = exact.with_precision(Precision::Fast);
            let together = project_each(fast, x[..].into(), linears.each_ref().map(plain));
            for (linear, y) in linears.iter().zip(together) {
                assert_eq!(*y, *linear.apply(fast, &x[..]));
                assert_ne!(*y, *linear.apply(exact, &x[..]));
            }
        });
    }
}
