//! Writes a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use tempfile::TempPath;
use xxhash_rust::xxh3::xxh3_64;

use super::access::Access;
use crate::{Result, error::in_file};

const HIDDEN_PREFIX: &str = ".linattn-";

/// A hidden file beside the target, which replaces it on [`commit`](Self::commit) and is removed
/// if dropped before. A device, a pipe or an open descriptor, which cannot be replaced, is written directly.
pub(crate) struct AtomicFile {
    /// The target as the user named it.
    pub path: PathBuf,
    writer: BufWriter<File>,
    /// The hidden file, and the target with links resolved.
    pending: Option<(TempPath, PathBuf)>,
}

impl AtomicFile {
    /// It has the permissions of the file that it replaces, or else the usual ones.
    pub fn create(path: &Path) -> Result<Self> {
        Self::with_access(path, &Access::of(path))
    }

    /// Only its owner can read it.
    #[allow(dead_code, reason = "some features alone write such files")]
    pub fn create_private(path: &Path) -> Result<Self> {
        Self::with_access(path, &Access::Owner)
    }

    pub fn with_access(path: &Path, access: &Access) -> Result<Self> {
        in_file(path, || {
            let direct = |file| Ok(Self { path: path.into(), writer: BufWriter::new(file), pending: None });
            if let Some(entry) = descriptor_entry(path) {
                return direct(open_descriptor(&entry)?);
            }
            let existing = path.metadata().ok();
            if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
                return direct(File::options().write(true).open(path)?);
            }
            let target = resolve(path)?;
            let folder = target.parent().expect("a resolved file is in a folder");
            if existing.is_some() {
                // A rename would get round the protection of a read-only file.
                File::options().write(true).open(path)?;
            }
            let (file, hidden) = tempfile::Builder::new()
                .prefix(&hidden_prefix(&target))
                .make_in(folder, |path| access.create(path))?
                .into_parts();
            // The lock shows that its writer lives. Where there are no locks, nothing counts as abandoned.
            file.try_lock().ok();
            Ok(Self { path: path.into(), writer: BufWriter::new(file), pending: Some((hidden, target)) })
        })
    }

    /// Removes the hidden files that killed programs have left in `folder`: those for one `target`, or else all.
    #[allow(dead_code, reason = "some features alone write such files")]
    pub fn remove_abandoned(folder: &Path, target: Option<&Path>) {
        let prefix = target.map_or(HIDDEN_PREFIX.into(), hidden_prefix);
        let is_abandoned = |entry: &fs::DirEntry| {
            let Ok(about) = entry.metadata() else { return false };
            // An empty one may be so new that it is not locked yet.
            let is_old =
                about.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(60)));
            let is_free = || File::options().write(true).open(entry.path()).is_ok_and(|file| file.try_lock().is_ok());
            about.is_file() && (about.len() > 0 || is_old) && is_free()
        };
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let hidden = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        hidden.filter(is_abandoned).for_each(|entry| drop(fs::remove_file(entry.path())));
    }

    /// The hidden file and the file that it will replace.
    #[cfg(any(feature = "cli", feature = "jobs"))]
    pub fn pending(&self) -> Option<(&Path, &Path)> {
        self.pending.as_ref().map(|(hidden, target)| (&**hidden, &**target))
    }

    /// Of the file that is being written.
    #[cfg(feature = "cli")]
    pub fn id(&self) -> Option<FileId> {
        FileId::of(self.writer.get_ref())
    }

    #[cfg(any(feature = "cli", feature = "jobs"))]
    pub fn names_a_descriptor(path: &Path) -> bool {
        descriptor_entry(path).is_some()
    }

    /// Runs `work` on the contents, naming the target in any error.
    pub fn write<T>(&mut self, work: impl FnOnce(&mut BufWriter<File>) -> Result<T>) -> Result<T> {
        in_file(&self.path, || work(&mut self.writer))
    }

    /// Puts the contents on the disk, which is the last step that can run out of space.
    pub fn sync(&mut self) -> Result<()> {
        let on_disk = self.pending.is_some();
        self.write(|writer| {
            writer.flush()?;
            Ok(if on_disk { writer.get_ref().sync_all() } else { Ok(()) }?)
        })
    }

    pub fn commit(mut self) -> Result<()> {
        self.sync()?;
        let Some((hidden, target)) = self.pending else { return Ok(()) };
        in_file(&self.path, || Ok(hidden.persist(target).map_err(io::Error::from)?))
    }
}

/// It is as short for any name, which may itself be as long as names can be.
fn hidden_prefix(target: &Path) -> String {
    format!("{HIDDEN_PREFIX}{:08x}-", xxh3_64(target.file_name().unwrap_or_default().as_encoded_bytes()) as u32)
}

/// What makes two names or descriptors the same file, pipe or device. Only Unix tells.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FileId {
    file_system: u64,
    inode: u64,
    /// A terminal or `/dev/null`, for example.
    pub is_device: bool,
}

impl FileId {
    #[cfg(unix)]
    pub fn new(metadata: &fs::Metadata) -> Option<Self> {
        use std::os::unix::fs::{FileTypeExt, MetadataExt};
        Some(Self {
            file_system: metadata.dev(),
            inode: metadata.ino(),
            is_device: metadata.file_type().is_char_device(),
        })
    }

    #[cfg(not(unix))]
    pub fn new(_: &fs::Metadata) -> Option<Self> {
        None
    }

    pub fn at(path: &Path) -> Option<Self> {
        Self::new(&path.metadata().ok()?)
    }

    pub fn of(file: &File) -> Option<Self> {
        Self::new(&file.metadata().ok()?)
    }

    #[cfg(any(feature = "cli", feature = "jobs"))]
    pub fn of_stdout() -> Option<Self> {
        Self::of(standard_streams()[0].as_ref()?)
    }

    #[cfg(feature = "cli")]
    pub fn of_stderr() -> Option<Self> {
        Self::of(standard_streams()[1].as_ref()?)
    }
}

/// Duplicates of stdout and stderr, which share their positions.
fn standard_streams() -> [Option<File>; 2] {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        [io::stdout().as_fd(), io::stderr().as_fd()].map(|stream| stream.try_clone_to_owned().ok().map(File::from))
    }
    #[cfg(not(unix))]
    [None, None]
}

/// The entry of `/dev/fd` or `/proc/…/fd` that `path` is or links to, as `/dev/stdout` does.
fn descriptor_entry(path: &Path) -> Option<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let folder = fs::canonicalize(path.parent()?).ok()?;
        let entry = folder.join(path.file_name()?);
        if folder == Path::new("/dev/fd") || folder.starts_with("/proc") && folder.ends_with("fd") {
            return Some(entry);
        }
        path = folder.join(fs::read_link(entry).ok()?);
    }
    None
}

/// Goes on from what has been written to a descriptor.
fn open_descriptor(entry: &Path) -> io::Result<File> {
    // The entry's mode is the descriptor's. Linux would open the file behind one that only reads.
    if entry.symlink_metadata()?.permissions().readonly() {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "this descriptor is not open for writing"));
    }
    // Safe code can duplicate no other descriptor. Opening one by name starts a position of its own.
    let stream = standard_streams().into_iter().flatten().find(|stream| FileId::of(stream) == FileId::at(entry));
    stream.map_or_else(|| File::options().append(true).open(entry), Ok)
}

/// The absolute path of the file that writing to `path` would make or change.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    match fs::canonicalize(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let names_a_folder = path.as_os_str().to_string_lossy().ends_with(std::path::is_separator);
            let path = std::path::absolute(path)?;
            let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), names_a_folder) else {
                return Err(error);
            };
            match fs::read_link(&path) {
                Ok(link) => resolve(&folder.join(link)),
                Err(_) => Ok(fs::canonicalize(folder)?.join(name)),
            }
        }
        resolved => resolved,
    }
}
