//! A file in which results collect until their job is done.

use std::{
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::Xxh3;

use super::progress::{refuse_link, with_suffix};
use crate::{
    Error, Result,
    error::in_file,
    files::{Access, FileId},
};

pub(super) fn partial_path(target: &Path) -> PathBuf {
    with_suffix(target, ".partial")
}

fn scan(bytes: impl Read, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(1 << 16, bytes);
    while let part @ [_, ..] = reader.fill_buf()? {
        visit(part);
        let len = part.len();
        reader.consume(len);
    }
    Ok(())
}

fn digest(hash: &Xxh3) -> String {
    format!("{:032x}", hash.digest128())
}

pub(super) fn hash_of(bytes: impl Read) -> io::Result<String> {
    let mut hash = Xxh3::new();
    scan(bytes, |part| hash.update(part)).map(|()| digest(&hash))
}

/// It is locked for as long as it is open.
pub(super) struct Partial {
    pub path: PathBuf,
    pub file: File,
    pub len: u64,
    hash: Xxh3,
}

/// What a partial file held, besides its hash.
#[derive(Default)]
pub(super) struct Contents {
    pub line_ends: u64,
    pub zeros: u64,
}

impl Partial {
    /// The one that an earlier run has left, if any.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        in_file(path, || match refuse_link(path).map(|()| File::options().read(true).write(true).open(path))? {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => Self::locked(path, file?).map(Some),
        })
    }

    /// Whoever could read an `old` one may still have it open, so it is never used again.
    pub fn create(path: &Path, old: Option<Self>, access: &Access) -> Result<Self> {
        in_file(path, || {
            old.iter().try_for_each(|old| fs::remove_file(&old.path))?;
            drop(old);
            Self::locked(path, access.create(path)?)
        })
    }

    fn locked(path: &Path, file: File) -> Result<Self> {
        // Some of the file systems of clusters have no locks.
        let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_held || FileId::of(&file) != FileId::new(&path.symlink_metadata()?) {
            return Err(Error::invalid("another job is writing here"));
        }
        Ok(Self { path: path.into(), file, len: 0, hash: Xxh3::new() })
    }

    /// Reads up to `len` bytes, as if it had just written them.
    pub fn replay(&mut self, len: u64) -> io::Result<Contents> {
        let mut contents = Contents::default();
        self.file.rewind()?;
        scan((&self.file).take(len), |part| {
            self.hash.update(part);
            self.len += part.len() as u64;
            contents.line_ends += part.iter().filter(|&&byte| byte == b'\n').count() as u64;
            contents.zeros += part.iter().filter(|&&byte| byte == 0).count() as u64;
        })?;
        Ok(contents)
    }

    /// Drops what was written after the last progress.
    pub fn cut(&mut self) -> io::Result<()> {
        self.file.set_len(self.len).and_then(|()| self.file.seek(SeekFrom::End(0))).map(drop)
    }

    pub fn hash(&self) -> String {
        digest(&self.hash)
    }

    /// The file, from its start.
    pub fn reader(&self) -> io::Result<&File> {
        (&self.file).rewind().map(|()| &self.file)
    }
}

impl Write for Partial {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.file.write(bytes)?;
        self.hash.update(&bytes[..len]);
        self.len += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
