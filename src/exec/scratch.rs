use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
};

use linattn_kernels::Buffer;

thread_local! {
    // A stack, because a thread that waits for one task runs others meanwhile.
    static SPARE: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
}

/// Aligned floats with stale contents, borrowed from this thread until dropped.
pub(crate) struct Scratch {
    buffer: Buffer,
    len: usize,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        Self { buffer: spare.filter(|buffer| buffer.len() >= len).unwrap_or_else(|| Buffer::zeros(len)), len }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // This fails only while the thread ends, and then the buffer is simply freed.
        SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.buffer))).ok();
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
