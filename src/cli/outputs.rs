//! Output files that an interrupt leaves no trace of.

use std::{
    fs,
    path::{Path, PathBuf},
    process,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::{Error, Result, error::in_file, files::AtomicFile};

/// The hidden file and the target of each output. The lock also holds off an interrupt.
static PENDING: Mutex<Vec<(PathBuf, PathBuf)>> = Mutex::new(Vec::new());

fn pending() -> MutexGuard<'static, Vec<(PathBuf, PathBuf)>> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn clean_up_on_interrupt() {
    // This declines if any of the signals is ignored, so that nohup works. Targets are safe even then.
    ctrlc::try_set_handler(|| {
        let pending = pending();
        pending.iter().for_each(|(hidden, _)| drop(fs::remove_file(hidden)));
        process::exit(130);
    })
    .ok();
}

/// Starts an output, unless it would replace another output or one of `protected`.
pub(super) fn create<'a>(path: &Path, protected: impl IntoIterator<Item = &'a PathBuf>) -> Result<AtomicFile> {
    let mut pending = pending();
    let file = AtomicFile::create(path)?;
    if let Some((hidden, target)) = file.pending() {
        if pending.iter().any(|(_, other)| other == target) {
            return in_file(path, || Err(Error::invalid("the output and the state need different files")));
        }
        if protected.into_iter().any(|input| input.canonicalize().is_ok_and(|input| input == target)) {
            return in_file(path, || Err(Error::invalid("writing here would replace an input of another kind")));
        }
        pending.push((hidden.into(), target.into()));
    }
    Ok(file)
}

/// Replaces no target until every file is on the disk.
pub(super) fn commit(mut files: Vec<AtomicFile>) -> Result<()> {
    files.iter_mut().try_for_each(AtomicFile::sync)?;
    let _uninterrupted = pending();
    files.into_iter().try_for_each(AtomicFile::commit)
}
