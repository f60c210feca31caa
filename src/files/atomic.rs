//! Writes a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use tempfile::TempPath;

use crate::{Result, error::in_file};

/// A hidden file beside the target, which replaces it on [`commit`](Self::commit) and is removed
/// if dropped before. A device or a pipe, which cannot be replaced, is written directly.
pub(crate) struct AtomicFile {
    /// The target as the user named it.
    pub path: PathBuf,
    writer: BufWriter<File>,
    /// The hidden file, and the target with links resolved.
    pending: Option<(TempPath, PathBuf)>,
}

impl AtomicFile {
    pub fn create(path: &Path) -> Result<Self> {
        in_file(path, || {
            let existing = path.metadata().ok();
            if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
                let writer = BufWriter::new(File::options().write(true).open(path)?);
                return Ok(Self { path: path.into(), writer, pending: None });
            }
            let target = resolve(path)?;
            let folder = target.parent().expect("a resolved file is in a folder");
            // Not tempfile's own way of opening, which would make the output private to its owner.
            let (file, hidden) = tempfile::Builder::new()
                .prefix(".linattn-")
                .make_in(folder, |path| File::create_new(path))?
                .into_parts();
            if let Some(existing) = existing {
                // A rename would get round the protection of a read-only file.
                File::options().write(true).open(path)?;
                file.set_permissions(existing.permissions())?;
            }
            Ok(Self { path: path.into(), writer: BufWriter::new(file), pending: Some((hidden, target)) })
        })
    }

    /// The hidden file and the file that it will replace.
    #[cfg(feature = "cli")]
    pub fn pending(&self) -> Option<(&Path, &Path)> {
        self.pending.as_ref().map(|(hidden, target)| (&**hidden, &**target))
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

/// The absolute path of the file that writing to `path` would make or change.
fn resolve(path: &Path) -> io::Result<PathBuf> {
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
