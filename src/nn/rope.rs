//! Rotary position embeddings.

use linattn_kernels::{MatMut, MatRef};

use super::{Sequences, sequences::Angles};
use crate::exec::{Exec, FLOPS_PER_VALUE, Scratch};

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

    /// The cosines, and then the sines.
    fn fill_row(&self, position: u64, row: &mut [f32]) {
        let pairs = self.frequencies.len();
        for (pair, &frequency) in self.frequencies.iter().enumerate() {
            let (sin, cos) = Self::angle(position, frequency).sin_cos();
            (row[pair], row[pairs + pair]) = (cos as f32 * self.magnitude, sin as f32 * self.magnitude);
        }
    }

    /// Turns one head, as if its token were at `position`.
    pub(super) fn apply_at(&self, exec: Exec, position: u64, head: &mut [f32]) {
        let (mut row, width) = (Scratch::new(2 * self.frequencies.len()), head.len());
        self.fill_row(position, &mut row);
        exec.kernels.rotate(MatRef::new(&row, row.len()), width, MatMut::new(head, width));
    }

    /// A row for each token.
    fn table(&self, exec: Exec, sequences: &mut Sequences) -> Scratch {
        let pairs = self.frequencies.len();
        let [table] =
            sequences.map(exec, [2 * pairs], &|_, rows| rows * pairs * FLOPS_PER_ANGLE, &|exec, sequence, [table]| {
                let (first, work) = (sequence.position, pairs * FLOPS_PER_ANGLE / FLOPS_PER_VALUE);
                exec.map_rows_of(table.rows(), work, table, MatMut::split_rows, |rows, mut table| {
                    for (row, position) in (0..rows.len()).zip(first + rows.start as u64..) {
                        self.fill_row(position, table.row(row));
                    }
                });
            });
        table
    }

    /// Turns every head of q and of k, either of which may be empty.
    pub(super) fn apply(&self, exec: Exec, sequences: &mut Sequences, head_dim: usize, q_and_k: [&mut [f32]; 2]) {
        let is_own = |known: &Angles| *known.frequencies == *self.frequencies && known.magnitude == self.magnitude;
        let angles = sequences.angles.take().filter(is_own).unwrap_or_else(|| {
            let (frequencies, table) = (Scratch::copy_of(&self.frequencies), self.table(exec, sequences));
            Angles { frequencies, magnitude: self.magnitude, table }
        });
        let table = MatRef::new(&sequences.angles.insert(angles).table, 2 * self.frequencies.len());
        for x in q_and_k.into_iter().filter(|x| !x.is_empty()) {
            let width = x.len() / table.rows();
            exec.map_rows(x, width, |rows, x| {
                exec.kernels.rotate(table.slice_rows(rows), head_dim, MatMut::new(x, width))
            });
        }
    }
}
