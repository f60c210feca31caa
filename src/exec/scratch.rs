//! Working memory that is kept from call to call.

use std::{
    cell::RefCell,
    marker::PhantomData,
    mem,
    ops::{Deref, DerefMut},
    sync::Mutex,
};

use bytemuck::Pod;

/// Spare memory has no type yet: it is words of 32 bits.
type Buffer = linattn_kernels::Buffer<u32>;

/// Buffers of this many words outgrow a core's own cache. All threads share them, or each thread that ever led a
/// call would keep a set.
const SHARED_LEN: usize = 1 << 18;

static SHARED: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());

/// The smallest buffer. It serves any share of a decoding step's row, whichever share a thread happens to claim.
const LEAST_LEN: usize = 4096;

const SIZE_CLASSES: usize = SHARED_LEN.ilog2() as usize + 1;

thread_local! {
    /// A stack for each power of two. A request takes only its own size, so a repeated call allocates nothing.
    static OWN: RefCell<[Vec<Buffer>; SIZE_CLASSES]> = const { RefCell::new([const { Vec::new() }; SIZE_CLASSES]) };
}

/// The size of the buffer that serves `len` words.
fn capacity(len: usize) -> usize {
    if len < SHARED_LEN { len.max(LEAST_LEN).next_power_of_two() } else { len }
}

/// Runs `work` on the spare buffers that serve `len` words, unless they cannot be had at once: the thread may be
/// ending, or the process may have been forked while the lock was held.
fn with_spares<T>(len: usize, work: impl FnOnce(&mut Vec<Buffer>) -> T) -> Option<T> {
    if len < SHARED_LEN {
        OWN.try_with(|spares| work(&mut spares.borrow_mut()[capacity(len).ilog2() as usize])).ok()
    } else {
        (0..1000).find_map(|_| SHARED.try_lock().ok()).map(|mut spares| work(&mut spares))
    }
}

/// The smallest spare that holds `len`. If none does, the largest is freed to make way for a new one.
fn take_best(spares: &mut Vec<Buffer>, len: usize) -> Option<Buffer> {
    let misfit = |&index: &usize| (spares[index].len() < len, spares[index].len().abs_diff(len));
    let best = (0..spares.len()).rev().min_by_key(misfit)?;
    Some(spares.remove(best)).filter(|buffer| buffer.len() >= len)
}

/// Aligned values of 32 bits with stale contents, borrowed until dropped.
pub(crate) struct Scratch<T = f32> {
    buffer: Buffer,
    len: usize,
    values: PhantomData<T>,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        Self::of_len(len)
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut copy = Self::new(values.len());
        copy.copy_from_slice(values);
        copy
    }
}

impl Scratch<u32> {
    pub fn words(len: usize) -> Self {
        Self::of_len(len)
    }
}

impl<T> Scratch<T> {
    fn of_len(len: usize) -> Self {
        let take = |spares: &mut Vec<Buffer>| if len < SHARED_LEN { spares.pop() } else { take_best(spares, len) };
        let buffer = match len {
            0 => Buffer::default(),
            _ => with_spares(len, take).flatten().unwrap_or_else(|| Buffer::zeros(capacity(len))),
        };
        Self { buffer, len, values: PhantomData }
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            with_spares(self.len, |spares| spares.push(mem::take(&mut self.buffer)));
        }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.buffer[..self.len])
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.buffer[..self.len])
    }
}
