//! Vectors of four lanes as blocks of 2 × 2, which Arm's matrix instructions multiply.
//!
//! An operand has two words of one row or output, and then two of the next. A block of sums has two outputs of one
//! row, and then the same two of the next. Where a tile has `tile[r][n]` and `tile[r + 1][n]`, it holds the blocks for
//! the first and the last two outputs of that vector.

use super::Simd;
use crate::tile::Tile;

/// Apple's cores take as long for a block as for its two dot products, and the shuffles would come on top.
pub(crate) const ARE_QUICKER: bool = !cfg!(target_vendor = "apple");

#[inline(always)]
pub(crate) fn from_halves<S: Simd>(s: S, first: [u32; 2], second: [u32; 2]) -> S::V {
    let mut vector = [s.zero()];
    bytemuck::cast_slice_mut::<_, [u32; 2]>(&mut vector).copy_from_slice(&[first, second]);
    vector[0]
}

/// The first halves of both, and their second halves. That turns two rows into their blocks, or back.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(s: S, both: [S::V; 2]) -> [S::V; 2] {
    let halves: &[[u32; 2]] = bytemuck::cast_slice(&both);
    [from_halves(s, halves[0], halves[2]), from_halves(s, halves[1], halves[3])]
}

/// The same for each two rows of a tile.
#[inline(always)]
pub(crate) fn transpose_tile<S: Simd, const R: usize, const N: usize>(s: S, tile: &mut Tile<S, R, N>) {
    for [top, bottom] in tile.as_chunks_mut().0 {
        for n in 0..N {
            [top[n], bottom[n]] = transpose(s, [top[n], bottom[n]]);
        }
    }
}

/// What the instructions compute, in terms of `add_products(sums, row words, column words)` within each lane.
#[inline(always)]
pub(crate) fn multiply<S: Simd>(
    s: S,
    sums: S::V,
    rows: S::V,
    columns: S::V,
    add_products: impl Fn(S::V, S::V, S::V) -> S::V,
) -> S::V {
    let both = [rows, columns];
    let words: &[u32] = bytemuck::cast_slice(&both);
    (0..2).fold(sums, |sums, i| {
        let columns = [words[4 + i], words[6 + i]];
        add_products(sums, from_halves(s, [words[i]; 2], [words[2 + i]; 2]), from_halves(s, columns, columns))
    })
}
