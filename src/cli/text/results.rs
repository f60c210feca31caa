//! Where a job's results go, so that a job which is killed can go on. `docs/jobs.md` has the format.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    error::in_file,
    files::{AtomicFile, FileId, outputs},
};

const FORMAT: &str = "linattn-progress 1";

/// What a job has done.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    format: String,
    /// A hash of the model and the options.
    job: String,
    /// The number of the last input line that was dealt with, and a hash of the lines up to it.
    pub line: u64,
    pub input: String,
    pub rows: u64,
    pub skipped: u64,
    /// How much of each partial file is those rows.
    bytes: Vec<u64>,
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}

pub(super) enum Results {
    Stdout,
    /// A device or a pipe.
    Direct(AtomicFile),
    /// Each target has a partial file until the job is done.
    Files {
        targets: Vec<PathBuf>,
        partials: Vec<File>,
    },
}

impl Results {
    /// `targets` are none for standard output. They may not replace any of `inputs`.
    pub fn open(targets: Vec<PathBuf>, inputs: &[PathBuf], job: String, resumes: bool) -> Result<(Self, Progress)> {
        let fresh = Progress { format: FORMAT.into(), job, bytes: vec![0; targets.len()], ..Progress::default() };
        let mut checked = targets.iter().map(|target| outputs::create(target, inputs)).collect::<Result<Vec<_>>>()?;
        let Some(first) = targets.first() else { return Ok((Self::Stdout, fresh)) };
        if checked[0].pending().is_none() {
            if resumes || targets.len() > 1 {
                return in_file(first, || Err(Error::invalid("this output must be a regular file")));
            }
            return Ok((Self::Direct(checked.remove(0)), fresh));
        }
        // A link is followed, as for every other output. A partial file must be on its target's file system.
        let real = |(file, target): (&AtomicFile, &PathBuf)| match file.pending() {
            Some((_, real)) if target.is_symlink() => real.into(),
            _ => target.clone(),
        };
        let targets: Vec<PathBuf> = checked.iter().zip(&targets).map(real).collect();
        drop(checked);

        let path = with_suffix(&targets[0], ".progress");
        let progress = in_file(&path, || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(fresh),
            _ if !resumes => Err(Error::invalid("a job was stopped here; go on with --resume, or delete this file")),
            bytes => match serde_json::from_slice::<Progress>(&bytes?) {
                Ok(old) if (&old.format, &old.job, old.bytes.len()) == (&fresh.format, &fresh.job, targets.len()) => {
                    Ok(old)
                }
                _ => Err(Error::invalid("this is not the progress of a job with the same model and options")),
            },
        })?;
        let open = |(target, &bytes): (&PathBuf, &u64)| {
            let path = with_suffix(target, ".partial");
            in_file(&path, || {
                if FileId::at(&path).is_some_and(|own| inputs.iter().any(|input| FileId::at(input) == Some(own))) {
                    return Err(Error::invalid("the results are collected here, which would replace an input"));
                }
                let mut file = File::options().write(true).create(true).truncate(false).open(&path)?;
                file.try_lock().map_err(|_| Error::invalid("another job is writing here"))?;
                if file.metadata()?.len() < bytes {
                    return Err(Error::invalid("some results are missing; delete the .progress file to start again"));
                }
                file.set_len(bytes)?;
                file.seek(SeekFrom::End(0))?;
                Ok(file)
            })
        };
        let partials = targets.iter().zip(&progress.bytes).map(open).collect::<Result<_>>()?;
        Ok((Self::Files { targets, partials }, progress))
    }

    /// Adds a part to each output, and then records `progress`.
    pub fn append(&mut self, parts: &[Vec<u8>], progress: &mut Progress) -> Result<()> {
        let (targets, partials) = match self {
            Self::Stdout => return Ok(io::stdout().write_all(&parts[0])?),
            Self::Direct(file) => {
                return file.write(|writer| Ok(writer.write_all(&parts[0]).and_then(|()| writer.flush())?));
            }
            Self::Files { targets, partials } => (targets, partials),
        };
        for (index, (file, part)) in partials.iter_mut().zip(parts).enumerate() {
            in_file(&targets[index], || Ok(file.write_all(part).and_then(|()| file.sync_data())?))?;
            progress.bytes[index] += part.len() as u64;
        }
        let mut file = AtomicFile::create(&with_suffix(&targets[0], ".progress"))?;
        file.write(|writer| Ok(serde_json::to_writer(writer, progress).map_err(io::Error::from)?))?;
        file.commit()
    }

    /// Writes `header` over the start of the first file, and puts the files in place.
    pub fn finish(self, header: &[u8]) -> Result<()> {
        let Self::Files { targets, mut partials } = self else { return Ok(()) };
        let first = &mut partials[0];
        in_file(&targets[0], || {
            Ok(first.rewind().and_then(|()| first.write_all(header)).and_then(|()| first.sync_all())?)
        })?;
        drop(partials);
        for target in targets.iter().rev() {
            let partial = with_suffix(target, ".partial");
            in_file(target, || {
                target.metadata().into_iter().try_for_each(|old| fs::set_permissions(&partial, old.permissions()))?;
                Ok(fs::rename(&partial, target)?)
            })?;
        }
        Ok(fs::remove_file(with_suffix(&targets[0], ".progress"))?)
    }
}
