//! Snapshots in files, which a thread of their own writes.
//!
//! A file that cannot be read or written is only a miss.

use std::{
    fs::{self, File},
    io::Write,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        mpsc::{Sender, channel},
    },
    thread::{self, JoinHandle},
    time::SystemTime,
};

use super::{Snapshot, file};
use crate::{LanguageModel, Result, error::in_file, files::AtomicFile};

const EXTENSION: &str = "linattn-snapshot";

#[derive(Clone)]
struct Folder {
    model: LanguageModel,
    path: PathBuf,
    budget: u64,
}

pub(super) struct Disk {
    folder: Folder,
    /// Snapshots that leave memory before their turn are not written.
    queue: Option<Sender<(u128, Weak<Snapshot>)>>,
    writer: Option<AssertUnwindSafe<JoinHandle<()>>>,
}

impl Disk {
    pub fn open(model: &LanguageModel, path: &Path, budget: u64) -> Result<Self> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        in_file(path, || Ok(builder.recursive(true).create(path).and_then(|()| tempfile::tempfile_in(path))?))?;
        let (folder, (sender, queue)) = (Folder { model: model.clone(), path: path.into(), budget }, channel());
        in_file(path, || folder.tidy())?;
        let own = folder.clone();
        let write = move |(key, snapshot): (u128, Weak<Snapshot>)| {
            if let Some(snapshot) = snapshot.upgrade() {
                own.write(key, &snapshot).and_then(|()| own.trim()).ok();
            }
        };
        let writer = thread::Builder::new().spawn(move || queue.into_iter().for_each(write))?;
        Ok(Self { folder, queue: Some(sender), writer: Some(AssertUnwindSafe(writer)) })
    }

    pub fn store(&self, key: u128, snapshot: &Arc<Snapshot>) {
        self.queue.iter().for_each(|sender| drop(sender.send((key, Arc::downgrade(snapshot)))));
    }

    pub fn load(&self, key: u128) -> Option<Snapshot> {
        let path = self.folder.file(key);
        let bytes = path.metadata().is_ok_and(|file| file.is_file() && file.len() <= self.folder.budget);
        let bytes = bytes.then(|| fs::read(&path).ok()).flatten()?;
        let snapshot = file::decode(&self.folder.model, &bytes)?;
        // Files are dropped in the order of their times.
        File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now())).ok();
        Some(snapshot)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.queue = None;
        self.writer.take().into_iter().for_each(|writer| drop(writer.0.join()));
    }
}

impl Folder {
    fn file(&self, key: u128) -> PathBuf {
        self.path.join(format!("{key:032x}.{EXTENSION}"))
    }

    fn write(&self, key: u128, snapshot: &Snapshot) -> Result<()> {
        let parts = file::encode(&self.model, snapshot)?;
        // One that cannot fit would push out all the others first.
        if parts.iter().map(|part| part.len() as u64).sum::<u64>() > self.budget {
            return Ok(());
        }
        let mut file = AtomicFile::create_private(&self.file(key))?;
        file.write(|writer| Ok(parts.iter().try_for_each(|part| writer.write_all(part))?))?;
        file.commit()
    }

    fn snapshots(&self) -> Result<impl Iterator<Item = PathBuf>> {
        let files = self.path.read_dir()?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        Ok(files
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION)))
    }

    /// Removes what a killed server was writing, and makes private the snapshots that are not.
    fn tidy(&self) -> Result<()> {
        AtomicFile::remove_abandoned(&self.path, None);
        #[cfg(unix)]
        for path in self.snapshots()? {
            fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).ok();
        }
        self.trim()
    }

    /// Removes the least recently used snapshots until the rest fit.
    fn trim(&self) -> Result<()> {
        let about = |path: PathBuf| path.metadata().and_then(|file| Ok((file.modified()?, file.len(), path))).ok();
        let (mut files, mut total) = (self.snapshots()?.filter_map(about).collect::<Vec<_>>(), 0);
        files.sort();
        for (_, len, path) in files.into_iter().rev() {
            total += len;
            if total > self.budget {
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }
}
