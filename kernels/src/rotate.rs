//! The rotation of rotary position embeddings.

use crate::{
    Kernels, MatMut, MatRef,
    backend::dispatch,
    simd::{Simd, for_each_vector},
};

impl Kernels {
    /// Turns the columns `i` and `i + pairs` of each head of `x`, for every `i` below `pairs`.
    ///
    /// `table` has a row for each row of `x`: the cosine of each pair's angle, and then the sines.
    pub fn rotate(self, table: MatRef<'_>, head_dim: usize, mut x: MatMut<'_>) {
        assert!(table.rows() == x.rows() && table.cols().is_multiple_of(2) && table.cols() <= head_dim);
        assert!(x.cols().is_multiple_of(head_dim));
        dispatch!(self, |s| for row in 0..x.rows() {
            for head in x.row(row).chunks_exact_mut(head_dim) {
                rotate_head(s, table.row(row), &mut head[..table.cols()]);
            }
        });
    }
}

#[inline(always)]
fn rotate_head<S: Simd>(s: S, table: &[f32], x: &mut [f32]) {
    let ((cosines, sines), (first, second)) = (table.split_at(table.len() / 2), x.split_at_mut(table.len() / 2));
    for_each_vector!(S, cosines.len(), |at, load, store| {
        let (cos, sin) = (load(s, &cosines[at..]), load(s, &sines[at..]));
        let (a, b) = (load(s, &first[at..]), load(s, &second[at..]));
        store(s, &mut first[at..], s.sub(s.mul(a, cos), s.mul(b, sin)));
        store(s, &mut second[at..], s.mul_add(a, sin, s.mul(b, cos)));
    });
}
