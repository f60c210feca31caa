//! Projection: GEMM and, for one row, GEMV, on the same packed weights.

mod half_row;
mod input_runs;
mod pack;
mod packed;
mod quantized;
mod round;
mod unit_bf16;
mod widened;

use std::{marker::PhantomData, ops::Range};

pub use pack::StripMut;
pub use packed::{DEPTH_BLOCK, Packed};
pub use round::{Rounded, RoundedMut, Rounding};

use crate::{
    Activation, Kernels, MatMut, MatRef, PANEL, Storage,
    backend::{dispatch, dispatch_dot, dispatch_pairs},
    simd::Simd,
    tile::{Heights, Product, STEPS_PER_LINE, TileJob, Word, for_each_tile, load_row, store_row, unrolled},
};

/// The most distant parts of the weights that a lone row reads at once.
const MAX_STREAMS: usize = 4;

/// How a lone row reads its weights, which decides how near it comes to the speed of memory.
struct Streams<S>(PhantomData<S>);

impl<S: Simd> Streams<S> {
    /// Zen 3 reads four streams half as fast again as one, and leads them well by itself. Cores with AVX-512 are
    /// quickest with two that we fetch far ahead.
    const FETCHED_FAR: bool = S::LANES == PANEL;
    const COUNT: usize = if Self::FETCHED_FAR { 2 } else { MAX_STREAMS };

    /// Fetches ahead of `address`: by `near` bytes, unless the streams are fetched far.
    #[inline(always)]
    fn fetch(s: S, address: *const u8, near: usize) {
        const FAR: usize = 3072;
        match Self::FETCHED_FAR {
            true => s.prefetch_near(address.wrapping_add(FAR).cast()),
            false => s.prefetch(address.wrapping_add(near).cast()),
        }
    }
}

/// The most vectors across a panel, on the back ends that have a kernel for a lone row.
const MAX_VECTORS: usize = 4;

/// What a projection does with its product: `out = activation(product + bias + out)`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// One value for each output of the weights.
    pub bias: Option<&'a [f32]>,
    /// Whether what `out` holds is part of the sum, as in a residual connection.
    pub accumulate: bool,
    /// Applied last.
    pub activation: Activation,
}

impl Kernels {
    /// Projects `x` (`[rows, inputs]`) onto `out.cols()` outputs from `first_output`, a multiple
    /// of [`PANEL`]. The arithmetic is `f32`, on the exact values of any weights.
    ///
    /// `x` is read once per strip of weights, so callers pass as many rows as stay in cache.
    pub fn project(
        self,
        x: MatRef<'_>,
        weights: &Packed,
        first_output: usize,
        epilogue: Epilogue<'_>,
        mut out: MatMut<'_>,
    ) {
        assert_shapes([x.rows(), x.cols()], weights, first_output, &out);
        let done = dispatch_dot!(self, |d| half_row::project(d, x, weights, first_output, epilogue, out.reborrow()));
        let (first_output, mut rest) = (first_output + done, out.reborrow().split_cols(done).1);
        match weights.storage() {
            _ if rest.cols() == 0 => {}
            Storage::F32 => weights.shape.depth_blocks().for_each(|depth| {
                let left = x.slice_cols(depth.clone());
                Projection::<f32, f32>::new(left, weights, first_output, depth, epilogue, rest.reborrow()).run(self);
            }),
            Storage::Bf16 => weights.shape.depth_blocks().for_each(|depth| {
                let left = x.slice_cols(depth.clone());
                Projection::<f32, u32>::new(left, weights, first_output, depth, epilogue, rest.reborrow()).run(self);
            }),
            _ => dispatch_dot!(self, |d| widened::project(self, d, x, weights, first_output, epilogue, rest)),
        }
        self.activate(epilogue.activation, out);
    }

    /// [`project`](Self::project) for rows that [`round`](Self::round) has rounded as
    /// [`rounding`](Self::rounding) says for these weights.
    pub fn project_rounded(
        self,
        x: Rounded<'_>,
        weights: &Packed,
        first_output: usize,
        epilogue: Epilogue<'_>,
        mut out: MatMut<'_>,
    ) {
        assert_eq!(self.rounding(weights.storage()), Some(x.rounding()), "these weights take other inputs");
        assert_shapes([x.rows(), x.cols], weights, first_output, &out);
        match x.rounding {
            Rounding::Int8 | Rounding::LongInt8 => {
                dispatch_dot!(self, |d| quantized::project(
                    d,
                    self.2,
                    x,
                    weights,
                    first_output,
                    epilogue,
                    out.reborrow()
                ));
            }
            // Both operands are words of two inputs, so this is an `f32` product of half the depth.
            Rounding::Bf16 => weights.shape.depth_blocks().for_each(|depth| {
                let left = x.words.slice_cols(x.rounding.words(depth.start)..x.rounding.words(depth.end));
                let mut job = Projection::<u32, u32>::new(left, weights, first_output, depth, epilogue, out.reborrow());
                match self.2 {
                    Some(unit) => unit_bf16::project(self, unit, job),
                    None => _ = dispatch_pairs!(self, |s| for_each_tile(s, job.out.rows(), job.out.cols(), &mut job)),
                }
            }),
        }
        self.activate(epilogue.activation, out);
    }
}

/// `out = left · right`, on the tiles of a projection.
pub(crate) fn multiply_panels(kernels: Kernels, left: MatRef<'_>, right: crate::tile::Panels<'_>, out: MatMut<'_>) {
    Projection { product: Product { left, right }, bias: None, accumulate: false, out }.run(kernels);
}

fn assert_shapes(x: [usize; 2], weights: &Packed, first_output: usize, out: &MatMut<'_>) {
    assert_eq!(x, [out.rows(), weights.inputs()]);
    assert!(first_output.is_multiple_of(PANEL) && first_output + out.cols() <= weights.outputs());
}

struct Projection<'a, Left, Right> {
    product: Product<'a, false, Left, Right>,
    bias: Option<&'a [f32]>,
    accumulate: bool,
    out: MatMut<'a>,
}

impl<'a, Left: Word, Right: Word> Projection<'a, Left, Right> {
    /// The part of a projection that one depth block of `weights` adds.
    fn new(
        left: MatRef<'a, Left>,
        weights: &'a Packed,
        first_output: usize,
        depth: Range<usize>,
        epilogue: Epilogue<'a>,
        out: MatMut<'a>,
    ) -> Self {
        let (first, right) = (depth.start == 0, weights.panels(first_output, &depth));
        let bias = epilogue.bias.filter(|_| first).map(|bias| &bias[first_output..][..out.cols()]);
        Self { product: Product { left, right }, bias, accumulate: epilogue.accumulate || !first, out }
    }

    fn run(&mut self, kernels: Kernels) {
        dispatch!(kernels, |s| for_each_tile(s, self.out.rows(), self.out.cols(), self));
    }
}

impl<Left: Word, Right: Word> TileJob for Projection<'_, Left, Right> {
    const HEIGHTS: Heights = Heights::Any;

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const N: usize>(&mut self, s: S, row: usize, col: usize) {
        let Product { left, right } = self.product;
        let width = N * S::LANES;
        for r in 0..R {
            // By last column: if the row is not aligned, the strip before has fetched its first line.
            for line in 1..=width.div_ceil(PANEL) {
                s.prefetch(self.out.address(row + r, col + line * PANEL - 1));
            }
        }

        // The next strip of weights follows this one, and each tile, tall or short, fetches its own share of it.
        let next_strip = (col + width).div_ceil(PANEL) * right.stride;
        let pace = if Product::<false, Left, Right>::WIDENS { PANEL / 2 } else { PANEL };
        let share = left.cols() / STEPS_PER_LINE * pace;
        let mut ahead = right.data.as_ptr().wrapping_add(next_strip + row.div_ceil(S::TILE_ROWS) * share);
        let mut sums = [[s.zero(); N]; R];
        self.product.add_to(
            s,
            &mut sums,
            row,
            col,
            #[inline(always)]
            || {
                if R > 1 {
                    s.prefetch(ahead.cast());
                    ahead = ahead.wrapping_add(pace);
                }
            },
        );

        if let Some(bias) = self.bias {
            let bias = load_row::<S, N>(s, &bias[col..]);
            for sums in &mut sums {
                add_row(s, sums, bias);
            }
        }
        unrolled!(r < R => {
            let out = &mut self.out.row(row + r)[col..];
            if self.accumulate {
                add_row(s, &mut sums[r], load_row(s, out));
            }
            store_row(s, out, sums[r]);
        });
    }
}

#[inline(always)]
fn add_row<S: Simd, const N: usize>(s: S, sums: &mut [S::V; N], terms: [S::V; N]) {
    for n in 0..N {
        sums[n] = s.add(sums[n], terms[n]);
    }
}
