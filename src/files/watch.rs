//! Notices that a file was written to while it was being read.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub(crate) use super::changed;
use crate::{Result, error::in_file, files};

/// It follows the open file and not its name, since renaming another over it changes nothing for a reader.
pub(crate) struct Watch {
    path: PathBuf,
    file: File,
    first_seen: (u64, Option<SystemTime>),
}

impl Watch {
    /// Comes before the first read.
    pub fn start(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (file, _) = files::open(path)?;
            Ok(Self { path: path.into(), first_seen: size_and_time(&file)?, file })
        })
    }

    /// Comes after a read, and before any error of that read, of which a change would be the cause.
    pub fn check(&self) -> Result<()> {
        in_file(&self.path, || if size_and_time(&self.file)? == self.first_seen { Ok(()) } else { Err(changed()) })
    }
}

fn size_and_time(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}
