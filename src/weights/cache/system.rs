//! What the cache needs of a Unix system. Elsewhere it is switched off.

use std::{
    fs::{DirBuilder, Metadata},
    io,
    path::Path,
    time::Duration,
};

/// What changes whenever a file is written or replaced, even by a tool that restores its other times.
pub(super) struct Version {
    pub inode: u64,
    /// Since the epoch.
    pub changed: Duration,
}

#[cfg(unix)]
pub(super) fn version(about: &Metadata) -> io::Result<Version> {
    use std::os::unix::fs::MetadataExt;
    Ok(Version { inode: about.ino(), changed: Duration::new(about.ctime().max(0) as u64, about.ctime_nsec() as u32) })
}

#[cfg(not(unix))]
pub(super) fn version(_: &Metadata) -> io::Result<Version> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(unix)]
pub(super) fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
pub(super) fn free_bytes(_: &Path) -> io::Result<u64> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Writing past `ulimit -f` would end the process.
pub(super) fn max_file_bytes() -> u64 {
    #[cfg(unix)]
    return rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX);
    #[cfg(not(unix))]
    u64::MAX
}

/// Weights may be secret.
pub(super) fn create_private_folder(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}
