//! Rotary position embeddings.

use linattn_kernels::{MatMut, MatRef};

use super::Sequences;
use crate::exec::{Exec, Scratch};

/// A sine and a cosine take about as long as this many FLOPs of a projection.
const FLOPS_PER_ANGLE: usize = 2000;

/// Turns the pair of columns `i` and `i + frequencies.len()` of each head by its token's position times frequency `i`.
/// Any further columns stay as they are.
#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    /// What the turned columns are multiplied by, under YaRN.
    pub magnitude: f32,
}

impl Rope {
    /// Models are trained with angles that are rounded to `f32`, so we round them too, until that would blur one
    /// position into the next.
    pub fn angle(position: u64, frequency: f32) -> f64 {
        if position < 1 << 18 { f64::from(position as f32 * frequency) } else { position as f64 * f64::from(frequency) }
    }

    /// For each token: the cosines, and then the sines.
    fn table(&self, exec: Exec, sequences: &mut Sequences) -> Scratch {
        let pairs = self.frequencies.len();
        let (width, flops_per_row) = (2 * pairs, pairs * FLOPS_PER_ANGLE);
        sequences.map(exec, (width, sequences.rows() * flops_per_row), |sequence, table| {
            let first = sequence.position;
            exec.slice_blocks(table, width, flops_per_row, |_, rows, table| {
                for (position, row) in (first + rows.start as u64..).zip(table.chunks_mut(width)) {
                    for (pair, &frequency) in self.frequencies.iter().enumerate() {
                        let (sin, cos) = Self::angle(position, frequency).sin_cos();
                        (row[pair], row[pairs + pair]) = (cos as f32 * self.magnitude, sin as f32 * self.magnitude);
                    }
                }
            });
        })
    }

    /// Turns every head of q and of k, either of which may be empty.
    pub(super) fn apply(&self, exec: Exec, sequences: &mut Sequences, head_dim: usize, q_and_k: [&mut [f32]; 2]) {
        let angles = self.table(exec, sequences);
        q_and_k.into_iter().filter(|x| !x.is_empty()).for_each(|x| self.rotate(exec, &angles, head_dim, x));
    }

    /// Turns every head of `x`, which has a row for each row of `table`.
    fn rotate(&self, exec: Exec, table: &[f32], head_dim: usize, x: &mut [f32]) {
        let table = MatRef::new(table, 2 * self.frequencies.len());
        let width = x.len() / table.rows();
        exec.map_rows(x, width, |rows, x| exec.kernels.rotate(table.slice_rows(rows), head_dim, MatMut::new(x, width)));
    }
}
