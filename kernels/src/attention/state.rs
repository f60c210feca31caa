//! The running sums of one head, and how they stay accurate.
//!
//! A head is `⌈V / PANEL⌉` panels. Each holds `[K][PANEL]` columns of `S = Σ φ(k) ⊗ v` and then
//! its own copy of `z = Σ φ(k)`, so any run of panels is a whole state for its value columns.
//!
//! Every sum has a twin in a second array that holds what rounding has dropped from it (Kahan
//! summation). Queries never read the twins, and updates do only after [`PLAIN_TOKENS`].

use crate::{PANEL, padded, simd::Simd, tile::Panels};

/// Tokens that are summed without compensation. Their error is at most about 5e-5, when they
/// come one at a time and every rounding goes the same way.
const PLAIN_TOKENS: u64 = 2048;

/// The key and value widths of a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateShape {
    /// K.
    pub key_dim: usize,
    /// V.
    pub value_dim: usize,
}

impl StateShape {
    /// Floats per panel.
    #[inline(always)]
    pub fn panel_len(self) -> usize {
        self.key_dim * PANEL + padded(self.key_dim)
    }

    /// Floats per head, in each of the two arrays.
    #[inline(always)]
    pub fn head_len(self) -> usize {
        self.value_dim.div_ceil(PANEL) * self.panel_len()
    }

    /// Whether a state that has seen `tokens` tokens may have touched its second array.
    #[inline(always)]
    pub fn is_compensated(tokens: u64) -> bool {
        tokens > PLAIN_TOKENS
    }

    /// Appends one array of a head to `plain` as `[K, V + 1]`: `S`, with `z` as its last column.
    pub fn export(self, head: &[f32], plain: &mut Vec<f32>) {
        for row in 0..self.key_dim {
            for (panel, start) in head.chunks(self.panel_len()).zip((0..self.value_dim).step_by(PANEL)) {
                plain.extend(&panel[row * PANEL..][..PANEL.min(self.value_dim - start)]);
            }
            plain.push(head[self.key_dim * PANEL + row]);
        }
    }

    /// The inverse of [`export`](Self::export). It leaves the padding as it is.
    pub fn import(self, plain: &[f32], head: &mut [f32]) {
        assert!(plain.len() == self.key_dim * (self.value_dim + 1) && head.len() == self.head_len());
        for (row, values) in plain.chunks(self.value_dim + 1).enumerate() {
            for (panel, columns) in head.chunks_mut(self.panel_len()).zip(values[..self.value_dim].chunks(PANEL)) {
                panel[row * PANEL..][..columns.len()].copy_from_slice(columns);
                panel[self.key_dim * PANEL + row] = values[self.value_dim];
            }
        }
    }
}

/// A head's state, to query.
#[derive(Clone, Copy, Debug)]
pub struct StateRef<'a> {
    /// The widths.
    pub shape: StateShape,
    /// `shape.head_len()` sums.
    pub sums: &'a [f32],
}

impl<'a> StateRef<'a> {
    /// `S`.
    #[inline(always)]
    pub(super) fn matrix(self) -> Panels<'a> {
        Panels { data: self.sums, stride: self.shape.panel_len() }
    }

    /// `z`, padded with zeros.
    #[inline(always)]
    pub(super) fn key_sum(self) -> &'a [f32] {
        &self.sums[self.shape.key_dim * PANEL..self.shape.panel_len()]
    }
}

/// A head's state, to update.
#[derive(Debug)]
pub struct StateMut<'a> {
    /// The widths.
    pub shape: StateShape,
    /// `shape.head_len()` sums.
    pub sums: &'a mut [f32],
    /// What rounding has dropped from each sum.
    pub residues: &'a mut [f32],
    /// How many tokens the sums hold.
    pub tokens: u64,
}

impl StateMut<'_> {
    #[inline(always)]
    pub(super) fn as_ref(&self) -> StateRef<'_> {
        StateRef { shape: self.shape, sums: self.sums }
    }

    /// Whether the next update is compensated.
    #[inline(always)]
    fn compensates(&self) -> bool {
        self.tokens >= PLAIN_TOKENS
    }

    /// Adds `terms` to the vectors of sums that start at `at`, one row apart, and returns each
    /// vector before and after.
    #[inline(always)]
    pub(super) fn add<S: Simd, const R: usize>(&mut self, s: S, at: usize, terms: [S::V; R]) -> [[S::V; 2]; R] {
        let (span, compensate) = (at..at + (R - 1) * PANEL + S::LANES, self.compensates());
        let sums = &mut self.sums[span.clone()];
        let mut changes = [[s.zero(); 2]; R];
        if compensate {
            let residues = &mut self.residues[span];
            for r in 0..R {
                let (before, owed) = (s.load(&sums[r * PANEL..]), s.add(terms[r], s.load(&residues[r * PANEL..])));
                changes[r] = [before, s.add(before, owed)];
                s.store(&mut residues[r * PANEL..], s.sub(owed, s.sub(changes[r][1], before)));
            }
        } else {
            for r in 0..R {
                let before = s.load(&sums[r * PANEL..]);
                changes[r] = [before, s.add(before, terms[r])];
            }
        }
        for (r, [_, after]) in changes.into_iter().enumerate() {
            s.store(&mut sums[r * PANEL..], after);
        }
        changes
    }

    /// Adds the rows of `keys`, each `padded(K)` wide, to the first panel's `z`.
    #[inline(always)]
    pub(super) fn add_keys<S: Simd>(&mut self, s: S, keys: &[f32]) {
        let key_dim = self.shape.key_dim;
        // A line at a time, whose vectors do not wait for each other.
        for col in (0..key_dim).step_by(PANEL) {
            let mut totals = [s.zero(); PANEL];
            for key in keys.chunks_exact(padded(key_dim)) {
                for (total, vector) in totals.iter_mut().zip(key[col..col + PANEL].chunks_exact(S::LANES)) {
                    *total = s.add(*total, s.load(vector));
                }
            }
            for (vector, &total) in totals[..PANEL / S::LANES].iter().enumerate() {
                self.add(s, key_dim * PANEL + col + vector * S::LANES, [total]);
            }
        }
    }

    /// Copies the first panel's `z` to the others.
    pub(super) fn share_key_sum(&mut self) {
        let (start, stride) = (self.shape.key_dim * PANEL, self.shape.panel_len());
        for panel in 1..self.shape.value_dim.div_ceil(PANEL) {
            self.sums.copy_within(start..stride, panel * stride + start);
            if StateShape::is_compensated(self.tokens) {
                self.residues.copy_within(start..stride, panel * stride + start);
            }
        }
    }
}
