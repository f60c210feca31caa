use std::ops::{Deref, DerefMut};

use crate::PANEL;

/// Floats that start on a cache line, so that no vector access straddles two.
#[derive(Debug, Default)]
pub struct Buffer {
    // Over-allocated rather than typed with an alignment: only so does the allocator hand out
    // zero pages without touching them.
    storage: Vec<f32>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// `len` zeros.
    pub fn zeros(len: usize) -> Self {
        let storage = vec![0.0; len + PANEL - 1];
        let start = (storage.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % PANEL;
        Self { storage, start, len }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len);
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..][..self.len]
    }
}
