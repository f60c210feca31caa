//! Allocations whose size the input decides. They give an error where the standard ones abort.

use std::{
    fs,
    hint::black_box,
    io,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use linattn_kernels::{Arena, Buffer};
use sysinfo::System;

use crate::{Error, Result};

/// Fewer bytes than this are not worth asking about.
pub(crate) const SMALL: usize = 16 << 20;

/// The bytes of memory and swap that the process may have in all.
static CAPACITY: LazyLock<u64> = LazyLock::new(|| {
    let system = system();
    within_limit(system.total_memory()).saturating_add(system.total_swap())
});

/// The bytes of memory that the process could have now, with all that holds files.
pub(crate) fn available() -> u64 {
    within_limit(system().available_memory())
}

fn system() -> System {
    let mut system = System::new();
    system.refresh_memory();
    system
}

/// `bytes` is 0 if it is not known.
fn within_limit(bytes: u64) -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = cgroup_limits(&groups, Path::new("/sys/fs/cgroup"));
    limits.chain((bytes > 0).then_some(bytes)).min().unwrap_or(u64::MAX)
}

/// Those of the process's control groups and of all above them. sysinfo reads only the topmost, which a container has,
/// and not those of a service or of a cluster's job.
fn cgroup_limits<'a>(groups: &'a str, root: &'a Path) -> impl Iterator<Item = u64> + 'a {
    let places = groups.lines().filter_map(move |line| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some((root.into(), group, "memory.max")),
        ("memory", group) => Some((root.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files = places.flat_map(|(root, group, file): (PathBuf, _, _)| {
        Path::new(group).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_of_a_group_and_of_its_parents_are_found() {
        let root = tempfile::tempdir().unwrap();
        let files = [("a/b/memory.max", "max"), ("a/memory.max", "30"), ("memory/c/memory.limit_in_bytes", "20")];
        for (file, limit) in files.map(|(file, limit)| (root.path().join(file), limit)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{limit}\n")).unwrap();
        }
        let limits: Vec<_> = cgroup_limits("4:memory:/c\n3:cpu:/a\n0::/a/b\n", root.path()).collect();
        assert_eq!(limits, [20, 30]);
    }
}
