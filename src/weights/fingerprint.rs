//! The hash by which saved states name their model.
//!
//! What goes into it, and in which order, is part of the state format. It is fixed for every model that a release
//! can load.

use linattn_kernels::PANEL;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

#[derive(Clone, Default)]
pub(crate) struct Fingerprint {
    hash: Xxh3,
    /// Whether matrices count by their values as `f32`, one after another, and not by their stored bytes. That is
    /// several times slower, and is kept for the models that state format 1 first covered.
    pub by_value: bool,
}

impl Fingerprint {
    pub fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        self.hash.update(bytemuck::cast_slice(&words.into_iter().map(u32::to_le).collect::<Vec<_>>()));
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.length(bytes.len());
        self.hash.update(bytes);
    }

    /// Starts a tensor of `len` [`values`](Self::values).
    pub(super) fn length(&mut self, len: usize) {
        self.hash.update(&(len as u64).to_le_bytes());
    }

    pub(super) fn values(&mut self, values: &[f32]) {
        values.chunks(4096).for_each(|values| self.words(values.iter().map(|value| value.to_bits())));
    }

    /// An absent tensor counts as an empty one.
    pub(super) fn tensor(&mut self, values: &[f32]) {
        self.length(values.len());
        self.values(values);
    }

    /// The share of a matrix's hash that some of its rows make, from a multiple of [`PANEL`] on. Shares are added
    /// with wrapping, so threads can take them in any order.
    pub(super) fn of_rows(first_row: usize, rows: &[u8], row_bytes: usize) -> u128 {
        let panels = rows.chunks(PANEL * row_bytes).zip((first_row / PANEL) as u128..);
        let placed =
            panels.map(|(panel, index)| xxh3_128([xxh3_128(panel), index].map(u128::to_le_bytes).as_flattened()));
        placed.fold(0, u128::wrapping_add)
    }

    pub(super) fn finish(&self) -> u128 {
        self.hash.digest128()
    }
}
