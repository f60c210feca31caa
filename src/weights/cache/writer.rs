//! Writes a copy while its model loads. Each matrix is used from the file as soon as it is there.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use linattn_kernels::{HUGE_PAGE, Mapping};
use positioned_io::WriteAt;

use super::{
    Entry, Key,
    copy::{self, Index, LINE},
    folder::FolderLock,
};
use crate::files::Access;

/// The system cannot take back memory that is still to be written, which matters under a limit.
const SYNC_EVERY_BYTES: usize = 256 << 20;

pub(in crate::weights) struct Writer {
    lock: FolderLock,
    target: PathBuf,
    key: Key,
    file: File,
    /// As long as the file may get.
    mapping: Mapping,
    entries: Vec<Entry>,
    position: usize,
    synced: usize,
}

impl Writer {
    /// The most that a copy of `bytes` of weights may take. Matrices are padded to whole panels.
    pub(super) fn capacity(bytes: u64) -> u64 {
        bytes + bytes / 16 + 4 * HUGE_PAGE as u64
    }

    pub(super) fn new(lock: FolderLock, target: PathBuf, key: Key, bytes: u64) -> io::Result<Self> {
        let file = Access::Owner.create(&lock.unfinished())?;
        file.try_lock_shared()?;
        let mapping = copy::map(&file, Self::capacity(bytes).try_into().map_err(io::Error::other)?, bytes)?;
        Ok(Self { lock, target, key, file, mapping, entries: Vec::new(), position: 0, synced: 0 })
    }

    /// Appends a packed matrix, and gives it as it lies in the file.
    pub fn push(&mut self, entry: Entry, bytes: &[u8]) -> io::Result<Mapping> {
        let written = self.mapping.part(self.position, bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        // Linux keeps a part of a file in a huge page if the first write to it fills one.
        let (end, started) = (self.position + bytes.len(), self.position.next_multiple_of(HUGE_PAGE));
        let last_page = end - end % HUGE_PAGE;
        if (started..end).contains(&last_page) {
            // New zeros would not be in memory yet, and Linux would then write them in smaller pieces.
            self.file.write_all_at(last_page as u64, &vec![0xff; HUGE_PAGE])?;
        }
        self.file.write_all_at(self.position as u64, bytes)?;
        self.position = end.next_multiple_of(LINE);
        self.entries.push(entry);
        if self.position - self.synced >= SYNC_EVERY_BYTES {
            self.synced = self.position;
            self.file.sync_data()?;
        }
        Ok(written)
    }

    /// Gives the copy its name, once all of it is on the disk.
    pub fn finish(mut self, fingerprint: u128) -> io::Result<()> {
        let len = self.position.next_multiple_of(HUGE_PAGE);
        let matrices = self.mapping.part(0, len).ok_or(io::ErrorKind::FileTooLarge)?;
        // Every file system can hold an even second, and no write from now on gets one that has passed.
        let seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let sealed = UNIX_EPOCH + Duration::from_secs((seconds - seconds % 2).saturating_sub(60));
        let (Key { contents, sources, .. }, samples) = (self.key, copy::hash_of_samples(matrices.bytes()));
        let index = Index { contents, sources, sealed, len, samples, fingerprint, entries: self.entries };
        self.file.write_all_at(len as u64, &index.to_bytes()?)?;
        // A network's file system sets the time when the data reaches it.
        self.file.sync_data()?;
        self.file.set_modified(sealed)?;
        let mut permissions = self.file.metadata()?.permissions();
        permissions.set_readonly(true);
        self.file.set_permissions(permissions)?;
        self.file.sync_all()?;
        fs::rename(self.lock.unfinished(), &self.target)?;
        drop(self.lock);
        matrices.fault_in();
        Ok(())
    }
}
