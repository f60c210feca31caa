use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::PANEL;

/// Floats in a huge page of x86-64, and of Arm with its usual page size.
const HUGE_PAGE: usize = (2 << 20) / size_of::<f32>();

/// Floats that start on a cache line, so that no vector access straddles two.
#[derive(Debug)]
pub struct Buffer {
    // Over-allocated rather than typed with an alignment: only so does the allocator hand out
    // zero pages without touching them.
    memory: Memory,
    start: usize,
    len: usize,
}

#[derive(Debug)]
enum Memory {
    Heap(Vec<f32>),
    Mapped(MmapMut),
}

impl Buffer {
    /// `len` zeros.
    pub fn zeros(len: usize) -> Self {
        Self::on_heap(vec![0.0; len + PANEL - 1], len)
    }

    /// `len` zeros, unless memory is short. A large buffer takes memory only as it is written, and
    /// asks for huge pages, which are quicker both to fill and to read.
    pub fn try_zeros(len: usize) -> Option<Self> {
        if len < HUGE_PAGE {
            return Some(Self::on_heap(bytemuck::allocation::try_zeroed_vec(len + PANEL - 1).ok()?, len));
        }
        let map = MmapMut::map_anon(len.checked_add(HUGE_PAGE)?.checked_mul(size_of::<f32>())?).ok()?;
        let start = floats_to_boundary(map.as_ptr().addr(), HUGE_PAGE);
        // The end keeps small pages, so as to waste no memory. If the system declines, all of it does.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(
            memmap2::Advice::HugePage,
            start * size_of::<f32>(),
            (len - len % HUGE_PAGE) * size_of::<f32>(),
        );
        Some(Self { memory: Memory::Mapped(map), start, len })
    }

    /// A copy, unless memory is short.
    pub fn try_clone(&self) -> Option<Self> {
        let mut copy = Self::try_zeros(self.len)?;
        copy.copy_from_slice(self);
        Some(copy)
    }

    fn on_heap(floats: Vec<f32>, len: usize) -> Self {
        Self { start: floats_to_boundary(floats.as_ptr().addr(), PANEL), memory: Memory::Heap(floats), len }
    }
}

/// How many floats lie between `address` and the next multiple of `alignment` floats.
fn floats_to_boundary(address: usize, alignment: usize) -> usize {
    (address / size_of::<f32>()).wrapping_neg() % alignment
}

impl Default for Buffer {
    fn default() -> Self {
        Self { memory: Memory::Heap(Vec::new()), start: 0, len: 0 }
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
        let floats: &[f32] = match &self.memory {
            Memory::Heap(floats) => floats,
            Memory::Mapped(map) => bytemuck::cast_slice(map),
        };
        &floats[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        let floats: &mut [f32] = match &mut self.memory {
            Memory::Heap(floats) => floats,
            Memory::Mapped(map) => bytemuck::cast_slice_mut(map),
        };
        &mut floats[self.start..][..self.len]
    }
}
