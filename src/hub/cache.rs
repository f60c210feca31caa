//! One repository in the cache that huggingface_hub and llama.cpp also use.
//!
//! ```text
//! models--owner--name/blobs/ETAG               a file's contents
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     refs/REVISION            the commit that a branch or a tag stood for
//!                     .no_exist/COMMIT/FILE    a file that the commit lacks
//!                     .linattn/COMMIT          the commit's files, one a line; ours alone
//! .locks/models--owner--name/ETAG.lock
//! ```

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::{
    name::{is_file_name, is_relative_path},
    retry::notify,
};
use crate::{Result, error::in_file, files::AtomicFile};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_file_name(text.trim()).then(|| text.trim().into())
    }

    pub fn save_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        save(&self.folder.join("refs").join(revision), commit)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    /// The mark only saves a request, so a cache that cannot be written does without.
    pub fn mark_absent(&self, commit: &str, file: &str) {
        save(&self.absence(commit, file), "").ok();
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let text = fs::read_to_string(self.folder.join(".linattn").join(commit)).ok()?;
        Some(text.lines().filter(|file| is_relative_path(file)).map(String::from).collect())
    }

    /// As with a mark of absence, a cache that cannot be written does without.
    pub fn save_listing(&self, commit: &str, files: &[String]) {
        save(&self.folder.join(".linattn").join(commit), &files.join("\n")).ok();
    }

    /// The files of a commit that have been downloaded, by their names on the hub.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let (snapshot, mut folders, mut files) = (self.snapshot(commit), vec![String::new()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in snapshot.join(&folder).read_dir().into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => folders.push(name + "/"),
                    _ => files.push(name),
                }
            }
        }
        files
    }

    /// Waits until no other process works on a blob. The lock ends with the result, or with the process.
    pub fn lock(&self, etag: &str, file: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        in_file(&path, || {
            create_parent(&path)?;
            let lock = File::options().append(true).create(true).open(&path)?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    notify(&format!("waiting for another download of {file}"));
                    lock.lock()?;
                }
                locked => locked.map_err(io::Error::from)?,
            }
            Ok(lock)
        })
    }

    /// Makes a blob a file of a commit. The caller holds the blob's lock.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        in_file(&path, || {
            create_parent(&path)?;
            // A link whose blob was deleted may be in the way.
            fs::remove_file(&path).ok();
            #[cfg(unix)]
            {
                let blob = format!("{}blobs/{etag}", "../".repeat(2 + file.matches('/').count()));
                if std::os::unix::fs::symlink(blob, &path).is_ok() {
                    return Ok(());
                }
            }
            // Where there are no links, a snapshot holds the files themselves.
            Ok(fs::rename(self.blob(etag), &path)?)
        })
    }
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn save(path: &Path, text: &str) -> Result<()> {
    in_file(path, || Ok(create_parent(path)?))?;
    let mut file = AtomicFile::create(path)?;
    file.write(|writer| Ok(writer.write_all(text.as_bytes())?))?;
    file.commit()
}
