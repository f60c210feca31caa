use std::{
    ops::{Deref, DerefMut, Range},
    slice,
    sync::Arc,
};

use memmap2::{MmapMut, MmapRaw};

use crate::{PANEL, padded};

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
    /// Invariant: the buffer's range lies within the mapping, and no other buffer has any of it.
    Mapped(Arc<MmapRaw>),
}

/// Memory for many buffers that are freed together. Side by side they fill huge pages, which are quicker both to
/// fault in and to read. It takes memory only as it is written.
#[derive(Debug, Default)]
pub struct Arena {
    map: Option<Arc<MmapRaw>>,
    /// The floats of the mapping that no buffer has yet.
    free: Range<usize>,
}

impl Arena {
    /// Room for about `len` floats. It has none if they would not fill a huge page, or if memory is short.
    pub fn new(len: usize) -> Self {
        let bytes = len.checked_add(HUGE_PAGE).and_then(|len| len.checked_mul(size_of::<f32>()));
        let Some(map) = bytes.filter(|_| len >= HUGE_PAGE).and_then(|bytes| MmapMut::map_anon(bytes).ok()) else {
            return Self::default();
        };
        let start = floats_to_boundary(map.as_ptr().addr(), HUGE_PAGE);
        // The end keeps small pages, so as to waste no memory. If the system declines, all of it does.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(
            memmap2::Advice::HugePage,
            start * size_of::<f32>(),
            (len - len % HUGE_PAGE) * size_of::<f32>(),
        );
        Self { map: Some(Arc::new(map.into())), free: start..start + len }
    }

    /// Has the system provide the memory now, where it can, so that its first use does not wait for that.
    pub fn fault_in(&self) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            let [start, len] = [self.free.start, self.free.len()].map(|floats| floats * size_of::<f32>());
            let _ = map.advise_range(memmap2::Advice::PopulateWrite, start, len);
        }
    }

    /// `len` zeros: from the arena while it has room, and then from elsewhere, unless memory is short.
    pub fn zeros(&mut self, len: usize) -> Option<Buffer> {
        self.take(len).or_else(|| Buffer::try_zeros(len))
    }

    fn take(&mut self, len: usize) -> Option<Buffer> {
        let (map, start) = (self.map.as_ref().filter(|_| len <= self.free.len())?, self.free.start);
        self.free.start = self.free.end.min(start + padded(len));
        Some(Buffer { memory: Memory::Mapped(map.clone()), start, len })
    }
}

impl Buffer {
    /// `len` zeros.
    pub fn zeros(len: usize) -> Self {
        Self::on_heap(vec![0.0; len + PANEL - 1], len)
    }

    /// `len` zeros, unless memory is short. A large buffer has an [`Arena`] of its own.
    pub fn try_zeros(len: usize) -> Option<Self> {
        if len < HUGE_PAGE {
            return Some(Self::on_heap(bytemuck::allocation::try_zeroed_vec(len + PANEL - 1).ok()?, len));
        }
        Arena::new(len).take(len)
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
        match &self.memory {
            Memory::Heap(floats) => &floats[self.start..][..self.len],
            // SAFETY: by the invariant, these floats are mapped and only this buffer reaches them.
            Memory::Mapped(map) => unsafe {
                slice::from_raw_parts(map.as_ptr().cast::<f32>().add(self.start), self.len)
            },
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        match &mut self.memory {
            Memory::Heap(floats) => &mut floats[self.start..][..self.len],
            // SAFETY: as for `deref`, and the buffer is borrowed exclusively.
            Memory::Mapped(map) => unsafe {
                slice::from_raw_parts_mut(map.as_mut_ptr().cast::<f32>().add(self.start), self.len)
            },
        }
    }
}
