//! Projection: GEMM and, for one row, GEMV, on the same packed weights.

mod pack;
mod packed;

pub use pack::StripMut;
pub use packed::{DEPTH_BLOCK, Packed};

use crate::{
    Activation, Kernels, MatMut, MatRef, PANEL, Storage,
    backend::dispatch,
    simd::Simd,
    tile::{Heights, Product, STEPS_PER_LINE, TileJob, for_each_tile, load_row, store_row, unrolled},
};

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
    /// of [`PANEL`].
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
        let cols = out.cols();
        assert!(x.rows() == out.rows() && x.cols() == weights.inputs());
        assert!(first_output.is_multiple_of(PANEL) && first_output + cols <= weights.outputs());
        if !matches!(weights.storage(), Storage::F32 | Storage::Bf16) {
            project_by_output(self, x, weights, first_output, epilogue, out.reborrow());
            return self.activate(epilogue.activation, out);
        }
        for depth in weights.shape.depth_blocks() {
            let first = depth.start == 0;
            let (left, right) = (x.slice_cols(depth.clone()), weights.panels(first_output, &depth));
            let bias = epilogue.bias.filter(|_| first).map(|bias| &bias[first_output..][..cols]);
            let (accumulate, out) = (epilogue.accumulate || !first, out.reborrow());
            if weights.storage() == Storage::Bf16 {
                Projection::<true> { product: Product { left, right }, bias, accumulate, out }.run(self);
            } else {
                Projection::<false> { product: Product { left, right }, bias, accumulate, out }.run(self);
            }
        }
        self.activate(epilogue.activation, out);
    }
}

/// Unpacks one output's weights at a time.
fn project_by_output(
    _: Kernels,
    x: MatRef<'_>,
    weights: &Packed,
    first: usize,
    epilogue: Epilogue<'_>,
    mut out: MatMut<'_>,
) {
    let mut weight = vec![0.0; weights.inputs()];
    for col in 0..out.cols() {
        weights.unpack_row(first + col, &mut weight);
        for row in 0..x.rows() {
            let product: f32 = x.row(row).iter().zip(&weight).map(|(x, weight)| x * weight).sum();
            let slot = &mut out.row(row)[col];
            let before = if epilogue.accumulate { *slot } else { 0.0 };
            *slot = product + epilogue.bias.map_or(0.0, |bias| bias[first + col]) + before;
        }
    }
}

struct Projection<'a, const PAIRED: bool> {
    product: Product<'a, false, PAIRED>,
    bias: Option<&'a [f32]>,
    accumulate: bool,
    out: MatMut<'a>,
}

impl<const PAIRED: bool> Projection<'_, PAIRED> {
    fn run(&mut self, kernels: Kernels) {
        dispatch!(kernels, |s| for_each_tile(s, self.out.rows(), self.out.cols(), self));
    }
}

impl<const PAIRED: bool> TileJob for Projection<'_, PAIRED> {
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

        // The next strip of weights follows this one, and each tile fetches a share of it.
        let next_strip = (col + width).div_ceil(PANEL) * right.stride;
        let pace = if PAIRED { PANEL / 2 } else { PANEL };
        let share = left.cols() / STEPS_PER_LINE * pace;
        let mut ahead = right.data.as_ptr().wrapping_add(next_strip + row / S::TILE_ROWS * share);
        let mut sums = [[s.zero(); N]; R];
        self.product.add_to(
            s,
            &mut sums,
            (row, col),
            #[inline(always)]
            || {
                if R > 1 {
                    s.prefetch(ahead);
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
