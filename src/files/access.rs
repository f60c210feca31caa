//! Who may read a file that is not finished yet.

use std::{
    fs::{File, Metadata},
    io,
    path::Path,
};

/// Who may read a new file.
pub(crate) enum Access {
    /// Whoever the umask lets.
    Usual,
    /// Its owner alone.
    Owner,
    /// Those who may read the file that it will replace.
    Like(Metadata),
}

impl Access {
    /// For what will become `target`.
    pub fn of(target: &Path) -> Self {
        target.metadata().map_or(Self::Usual, Self::Like)
    }

    /// Makes a file, which nobody else can open even for a moment. It follows no link.
    pub fn create(&self, path: &Path) -> io::Result<File> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, if matches!(self, Self::Usual) { 0o666 } else { 0o600 });
        let file = options.read(true).write(true).create_new(true).open(path)?;
        self.apply(&file).map(|()| file)
    }

    /// Gives `file` the group and the permissions of the one that it will replace.
    pub fn apply(&self, file: &File) -> io::Result<()> {
        let Self::Like(old) = self else { return Ok(()) };
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
            // The old group's rights must not pass to another group.
            if file.metadata()?.gid() != old.gid() && fchown(file, None, Some(old.gid())).is_err() {
                return file.set_permissions(PermissionsExt::from_mode(old.mode() & 0o707));
            }
        }
        file.set_permissions(old.permissions())
    }
}
