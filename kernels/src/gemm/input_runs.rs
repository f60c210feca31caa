//! Inputs that are rounded to bytes. Those that share a scale are a *run*, which is one or more *groups* of 32.

use bytemuck::{Pod, Zeroable};

use crate::simd::Dot;

/// The inputs of a group. Few types of weights change their scale more often, and none more than twice as often.
pub(super) const GROUP: usize = 32;

/// Words of four quants in a group.
pub(super) const STEPS: usize = GROUP / 4;

/// Groups in a [`LongRun`]. llama.cpp has twice as many, which saves little more time, and lets an outlier coarsen
/// twice as many inputs. This many are also as wide as the usual head, which can then be rounded alone.
pub(super) const LONG: usize = 4;

/// A run whose largest value is below this rounds to zeros, which keeps its products normal.
const SMALLEST: f32 = 1e-30;

/// Some of the inputs of a run.
#[derive(Clone, Copy)]
pub(super) enum Span {
    Run,
    Group(usize),
    Half { group: usize, half: usize },
}

pub(super) trait Run: Pod {
    const GROUPS: usize;
    const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    /// `[GROUPS][STEPS]`, with four signed bytes in each. They come first in memory.
    fn quants(&self) -> &[[u32; STEPS]];

    fn scale(&self) -> f32;

    /// The sum of the quants, which is what a minimum in the weights multiplies.
    fn sum(&self, span: Span) -> f32;

    /// What [`Dot::dot`] gives for weights of `-center`. Sums that start there end as those of centred weights.
    fn start(&self, span: Span, center: u32) -> u32;

    /// Takes the first of `values`.
    fn round<D: Dot>(&mut self, values: &[f32]);
}

/// Its only starts are for a centre of 128.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ShortRun {
    quants: [[u32; STEPS]; 1],
    scale: f32,
    sum: f32,
    start: u32,
    first_half_start: u32,
}

impl Run for ShortRun {
    const GROUPS: usize = 1;

    #[inline(always)]
    fn quants(&self) -> &[[u32; STEPS]] {
        &self.quants
    }

    #[inline(always)]
    fn scale(&self) -> f32 {
        self.scale
    }

    #[inline(always)]
    fn sum(&self, _: Span) -> f32 {
        self.sum
    }

    #[inline(always)]
    fn start(&self, span: Span, _: u32) -> u32 {
        match span {
            Span::Half { half: 0, .. } => self.first_half_start,
            Span::Half { .. } => self.start.wrapping_sub(self.first_half_start),
            Span::Run | Span::Group(_) => self.start,
        }
    }

    #[inline(always)]
    fn round<D: Dot>(&mut self, values: &[f32]) {
        self.scale = to_bytes(&values[..GROUP], bytemuck::cast_slice_mut(&mut self.quants));
        let [first, second] = quarter_sums(self.quants[0]).map(|[low, high]| low + high);
        self.sum = (first + second) as f32;
        [self.start, self.first_half_start] = [first + second, first].map(|sum| (-128 * sum).cast_unsigned());
    }
}

/// Four cache lines. Only weights with a scale for every 16 read the last.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct LongRun {
    quants: [[u32; STEPS]; LONG],
    scale: f32,
    /// Each length of span has its starts for the centre that it most often needs: 128, 8 and 32.
    run_start: u32,
    group_starts: [u32; LONG],
    group_sums: [f32; LONG],
    unused: [u32; 6],
    half_starts: [[u32; 2]; LONG],
    half_sums: [[f32; 2]; LONG],
}

impl Run for LongRun {
    const GROUPS: usize = LONG;

    #[inline(always)]
    fn quants(&self) -> &[[u32; STEPS]] {
        &self.quants
    }

    #[inline(always)]
    fn scale(&self) -> f32 {
        self.scale
    }

    #[inline(always)]
    fn sum(&self, span: Span) -> f32 {
        match span {
            Span::Run => self.group_sums.iter().sum(),
            Span::Group(group) => self.group_sums[group],
            Span::Half { group, half } => self.half_sums[group][half],
        }
    }

    #[inline(always)]
    fn start(&self, span: Span, center: u32) -> u32 {
        match span {
            Span::Run => self.run_start.wrapping_mul(center / 128),
            Span::Group(group) => self.group_starts[group].wrapping_mul(center / 8),
            Span::Half { group, half } => self.half_starts[group][half].wrapping_mul(center / 32),
        }
    }

    #[inline(always)]
    fn round<D: Dot>(&mut self, values: &[f32]) {
        self.scale = to_bytes(&values[..LONG * GROUP], bytemuck::cast_slice_mut(&mut self.quants));
        let mut run_sum = 0;
        for group in 0..LONG {
            let mut sum = 0;
            for (half, [low, high]) in quarter_sums(self.quants[group]).into_iter().enumerate() {
                let start = if D::NARROW { (-32 * low) & 0xffff | (-32 * high) << 16 } else { -32 * (low + high) };
                self.half_starts[group][half] = start.cast_unsigned();
                self.half_sums[group][half] = (low + high) as f32;
                sum += low + high;
            }
            (self.group_starts[group], self.group_sums[group]) = ((-8 * sum).cast_unsigned(), sum as f32);
            run_sum += sum;
        }
        self.run_start = (-128 * run_sum).cast_unsigned();
    }
}

// SAFETY: both are all numbers of 32 bits, so they have no padding and any bits are valid.
unsafe impl Zeroable for ShortRun {}
// SAFETY: as above.
unsafe impl Pod for ShortRun {}
// SAFETY: as above.
unsafe impl Zeroable for LongRun {}
// SAFETY: as above.
unsafe impl Pod for LongRun {}

/// Fills `words` with the runs of `values`, which are whole ones.
#[inline(always)]
pub(super) fn round_runs<D: Dot, R: Run>(_: D, values: &[f32], words: &mut [u32]) {
    assert!(values.len().is_multiple_of(R::GROUPS * GROUP));
    for (run, values) in bytemuck::cast_slice_mut::<_, R>(words).iter_mut().zip(values.chunks_exact(R::GROUPS * GROUP))
    {
        run.round::<D>(values);
    }
}

/// Returns their scale. It is written over plain arrays, in a form that the compiler vectorises.
#[inline(always)]
fn to_bytes(values: &[f32], quants: &mut [[i8; GROUP]]) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;

    // Comparing bits ranks a NaN highest, so that it becomes the scale.
    let mut largest = 0;
    for value in values {
        largest = value.abs().to_bits().max(largest);
    }
    let largest = f32::from_bits(largest);
    let (scale, inverse) = if largest < SMALLEST { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) };
    for (slot, values) in quants.iter_mut().zip(values.as_chunks::<GROUP>().0) {
        let mut group = [0; GROUP];
        for (quant, value) in group.iter_mut().zip(values) {
            *quant = (value * inverse + ROUNDER).to_bits() as i8;
        }
        *slot = group;
    }
    scale
}

/// For each half of a group, the sums of the low and of the high pairs of its words. They are added up in 16-bit
/// fields of plain integers, after raising each quant by 128.
#[inline(always)]
fn quarter_sums(quants: [u32; STEPS]) -> [[i32; 2]; 2] {
    const EVEN_BYTES: u64 = 0x00ff_00ff_00ff_00ff;

    bytemuck::cast::<_, [[u64; 2]; 2]>(quants).map(|half| {
        let [a, b] = half.map(|bytes| bytes ^ 0x8080_8080_8080_8080);
        let pairs = (a & EVEN_BYTES) + (a >> 8 & EVEN_BYTES) + (b & EVEN_BYTES) + (b >> 8 & EVEN_BYTES);
        let pairs = (pairs + (pairs >> 32)) as i32;
        [pairs & 0xffff, pairs >> 16].map(|raised| raised - 8 * 128)
    })
}
