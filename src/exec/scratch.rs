//! Working memory that is kept from call to call.

use std::{
    cell::RefCell,
    mem,
    ops::{Deref, DerefMut},
    sync::Mutex,
};

use linattn_kernels::Buffer;

/// Buffers of this many floats outgrow a core's own cache. All threads share them, or each thread that ever led a
/// call would keep a set.
const SHARED_LEN: usize = 1 << 18;

static SHARED: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());

/// The smallest buffer.
const LEAST_LEN: usize = 256;

const SIZE_CLASSES: usize = SHARED_LEN.ilog2() as usize + 1;

thread_local! {
    /// A stack for each power of two. A request takes only its own size, so a repeated call allocates nothing.
    static OWN: RefCell<[Vec<Buffer>; SIZE_CLASSES]> = const { RefCell::new([const { Vec::new() }; SIZE_CLASSES]) };
}

/// The size of the buffer that serves `len` floats.
fn capacity(len: usize) -> usize {
    if len < SHARED_LEN { len.max(LEAST_LEN).next_power_of_two() } else { len }
}

/// Runs `work` on the spare buffers that serve `len` floats, unless they cannot be had at once: the thread may be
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

/// Aligned floats with stale contents, borrowed until dropped.
#[derive(Default)]
pub(crate) struct Scratch {
    buffer: Buffer,
    len: usize,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        if len == 0 {
            return Self::default();
        }
        let spare =
            with_spares(len, |spares| if len < SHARED_LEN { spares.pop() } else { take_best(spares, len) }).flatten();
        Self { buffer: spare.unwrap_or_else(|| Buffer::zeros(capacity(len))), len }
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut copy = Self::new(values.len());
        copy.copy_from_slice(values);
        copy
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.len > 0 {
            with_spares(self.len, |spares| spares.push(mem::take(&mut self.buffer)));
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.buffer[..self.len]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.len]
    }
}
