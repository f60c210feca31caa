//! Allocations whose size the input decides. They give an error where the standard ones abort.

use std::{hint::black_box, io, sync::LazyLock};

use linattn_kernels::{Arena, Buffer};
use sysinfo::System;

use crate::{Error, Result};

/// Fewer bytes than this are not worth asking about.
pub(crate) const SMALL: usize = 16 << 20;

/// The bytes of memory and swap that the machine, or the process's container, has in all.
static CAPACITY: LazyLock<u64> = LazyLock::new(|| {
    let mut system = System::new();
    system.refresh_memory();
    match system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) {
        0 => u64::MAX,
        memory => memory.saturating_add(system.total_swap()),
    }
});

pub(crate) fn exhausted(what: &str, bytes: u64) -> Error {
    io::Error::new(io::ErrorKind::OutOfMemory, format!("out of memory for {what} ({})", in_words(bytes))).into()
}

pub(crate) fn in_words(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.1} GB", bytes / 1e9),
        bytes @ 1e6.. => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.1} kB", bytes / 1e3),
    }
}

/// Fails unless there is room for `bytes` that will be allocated in many pieces.
///
/// A system may grant each piece, and kill the process once they are used. So the total is compared with the
/// machine's memory, and is then reserved for a moment, which meets any limit on the process.
pub(crate) fn check(what: &str, bytes: u64) -> Result<()> {
    if bytes < SMALL as u64 {
        return Ok(());
    }
    if bytes > *CAPACITY {
        let reason = format!("out of memory for {what} ({}): there is {} in all", in_words(bytes), in_words(*CAPACITY));
        return Err(io::Error::new(io::ErrorKind::OutOfMemory, reason).into());
    }
    let mut trial = Vec::<u8>::new();
    let reserved = trial.try_reserve_exact(usize::try_from(bytes).unwrap_or(usize::MAX));
    // Or the optimiser would drop the allocation.
    black_box(&trial);
    reserved.map_err(|_| exhausted(what, bytes))
}

/// `len` aligned zeros.
pub(crate) fn buffer(what: &str, len: usize) -> Result<Buffer> {
    buffer_in(&mut Arena::default(), what, len)
}

pub(crate) fn buffer_in(arena: &mut Arena, what: &str, len: usize) -> Result<Buffer> {
    arena.zeros(len).ok_or_else(|| exhausted(what, (len as u64).saturating_mul(size_of::<f32>() as u64)))
}

pub(crate) fn copy(what: &str, values: &[f32]) -> Result<Buffer> {
    copy_in(&mut Arena::default(), what, values)
}

pub(crate) fn copy_in(arena: &mut Arena, what: &str, values: &[f32]) -> Result<Buffer> {
    let mut copy = buffer_in(arena, what, values.len())?;
    copy.copy_from_slice(values);
    Ok(copy)
}
