use std::{
    alloc::{Layout, handle_alloc_error},
    ops::{Deref, DerefMut, Range},
    slice,
    sync::Arc,
};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

/// Bytes in a cache line.
const LINE: usize = 64;

/// Bytes in a huge page of x86-64, and of Arm with its usual page size.
pub const HUGE_PAGE: usize = 2 << 20;

/// Values that start on a cache line, so that no vector access straddles two. `T` is a number.
#[derive(Debug)]
pub struct Buffer<T = f32> {
    // Over-allocated rather than typed with an alignment: only so does the allocator hand out
    // zero pages without touching them.
    memory: Memory<T>,
    start: usize,
    len: usize,
}

#[derive(Debug)]
enum Memory<T> {
    Heap(Vec<T>),
    /// Invariant: the buffer's range lies within the mapping, is aligned, and no other buffer has any of it.
    Mapped(Arc<MmapRaw>),
}

/// Memory for many buffers that are freed together. Side by side they fill huge pages, which are quicker both to
/// fault in and to read. It takes memory only as it is written.
#[derive(Debug, Default)]
pub struct Arena {
    map: Option<Arc<MmapRaw>>,
    /// The bytes of the mapping that no buffer has yet.
    free: Range<usize>,
}

impl Arena {
    /// Room for about `len` values of 32 bits. It has none if they would not fill a huge page, or if memory is short.
    pub fn new(len: usize) -> Self {
        Self::of_bytes(len.saturating_mul(size_of::<f32>()))
    }

    fn of_bytes(len: usize) -> Self {
        let mapped = len.checked_add(HUGE_PAGE).filter(|_| len >= HUGE_PAGE);
        let Some(map) = mapped.and_then(|bytes| MmapMut::map_anon(bytes).ok()) else { return Self::default() };
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // The end keeps small pages, so as to waste no memory. If the system declines, all of it does.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
        Self { map: Some(Arc::new(map.into())), free: start..start + len }
    }

    /// Has the system provide the memory now, where it can, so that its first use does not wait for that.
    pub fn fault_in(&self) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            let _ = map.advise_range(memmap2::Advice::PopulateWrite, self.free.start, self.free.len());
        }
    }

    /// `len` zeros: from the arena while it has room, and then from elsewhere, unless memory is short.
    pub fn zeros<T: Pod>(&mut self, len: usize) -> Option<Buffer<T>> {
        self.take(len).or_else(|| Buffer::try_zeros(len))
    }

    fn take<T: Pod>(&mut self, len: usize) -> Option<Buffer<T>> {
        const { assert!(LINE.is_multiple_of(size_of::<T>())) };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= self.free.len())?;
        let (map, start) = (self.map.as_ref().filter(|_| bytes > 0)?, self.free.start);
        self.free.start = self.free.end.min(start + bytes.next_multiple_of(LINE));
        Some(Buffer { memory: Memory::Mapped(map.clone()), start: start / size_of::<T>(), len })
    }
}

impl<T: Pod> Buffer<T> {
    /// What a buffer on the heap needs beyond its length, to reach a cache line.
    const SLACK: usize = LINE / size_of::<T>() - 1;

    /// `len` zeros.
    pub fn zeros(len: usize) -> Self {
        let total = len + Self::SLACK;
        let out_of_memory = |()| handle_alloc_error(Layout::array::<T>(total).expect("the buffer is too long"));
        Self::on_heap(bytemuck::try_zeroed_vec(total).unwrap_or_else(out_of_memory), len)
    }

    /// `len` zeros, unless memory is short. A large buffer has an [`Arena`] of its own.
    pub fn try_zeros(len: usize) -> Option<Self> {
        match len.checked_mul(size_of::<T>())? {
            ..HUGE_PAGE => Some(Self::on_heap(bytemuck::try_zeroed_vec(len + Self::SLACK).ok()?, len)),
            bytes => Arena::of_bytes(bytes).take(len),
        }
    }

    /// A copy, unless memory is short.
    pub fn try_clone(&self) -> Option<Self> {
        let mut copy = Self::try_zeros(self.len)?;
        copy.copy_from_slice(self);
        Some(copy)
    }

    fn on_heap(values: Vec<T>, len: usize) -> Self {
        let start = values.as_ptr().addr().wrapping_neg() % LINE / size_of::<T>();
        Self { start, memory: Memory::Heap(values), len }
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { memory: Memory::Heap(Vec::new()), start: 0, len: 0 }
    }
}

impl<T: Pod> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len);
        copy.copy_from_slice(self);
        copy
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.memory {
            Memory::Heap(values) => &values[self.start..][..self.len],
            // SAFETY: by the invariant, these values are mapped and only this buffer reaches them. Any bits are a `T`.
            Memory::Mapped(map) => unsafe { slice::from_raw_parts(map.as_ptr().cast::<T>().add(self.start), self.len) },
        }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.memory {
            Memory::Heap(values) => &mut values[self.start..][..self.len],
            // SAFETY: as for `deref`, and the buffer is borrowed exclusively.
            Memory::Mapped(map) => unsafe {
                slice::from_raw_parts_mut(map.as_mut_ptr().cast::<T>().add(self.start), self.len)
            },
        }
    }
}

/// Makes threads share one heap. glibc would reserve 64 MB of addresses for each, which can use up a limit on the
/// address space while hardly any memory is in use. Other allocators need no such setting.
pub fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::c_int;

        const M_ARENA_MAX: c_int = -8;
        unsafe extern "C" {
            fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        // SAFETY: it takes no pointer, and sets this parameter under the allocator's own lock.
        unsafe { mallopt(M_ARENA_MAX, 1) };
    }
}
