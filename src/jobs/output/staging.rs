//! Collects results beside their targets, so that a job which is killed at any moment can go on.
//!
//! Results are on the disk before the progress that counts them. In the end the finished files are recorded before
//! they get their names, so the next run can complete that step too.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use super::{
    partial::{Partial, hash_of, partial_path},
    progress::Progress,
};
use crate::{
    Error, Result,
    error::in_file,
    files::{Access, AtomicFile},
    jobs::{identity::Identity, pass::Mark},
};

/// Makes the output of all that has been collected.
pub(super) type Convert<'a> = &'a dyn Fn(&Partial, &mut BufWriter<File>) -> Result<()>;

pub(super) struct Staging {
    targets: Vec<PathBuf>,
    pub partials: Vec<BufWriter<Partial>>,
    /// Whether there is progress to come back to. Otherwise nothing is left behind.
    is_recorded: bool,
}

impl Staging {
    /// The record of a run that has finished `job` on an input that ends at `end`, if its output is still there.
    pub fn finished(targets: &[PathBuf], job: &Identity, end: Mark) -> Result<Option<Progress>> {
        let done = Progress::load(&Progress::path_when_done(&targets[0])).ok().flatten();
        let Some(done) = done.filter(|done| (&done.job, done.mark(), done.hashes.len()) == (job, end, targets.len()))
        else {
            return Ok(None);
        };
        let mut unnamed = Vec::new();
        for (target, hash) in targets.iter().zip(&done.hashes) {
            match Partial::open(&partial_path(target))? {
                Some(partial) if hash_of(&partial.file)? == *hash => unnamed.push((partial, Some(target))),
                left if File::open(target).and_then(hash_of).is_ok_and(|own| own == *hash) => {
                    unnamed.extend(left.map(|partial| (partial, None)));
                }
                _ => return Ok(None),
            }
        }
        // Progress that is not at the end is that of a later run.
        let path = Progress::path(&targets[0]);
        match Progress::load(&path)? {
            Some(later) if (&later.job, later.mark()) != (job, end) => return Ok(None),
            left => left.iter().try_for_each(|_| fs::remove_file(&path))?,
        }
        for (Partial { path, .. }, target) in &unnamed {
            in_file(path, || Ok(target.map_or_else(|| fs::remove_file(path), |target| fs::rename(path, target))?))?;
        }
        Ok(Some(done))
    }

    /// If it resumes, `progress` becomes that of the earlier run. `version_1` is the job's identity in that format.
    pub fn open(
        targets: Vec<PathBuf>,
        progress: &mut Progress,
        resumes: bool,
        version_1: impl Fn() -> Option<Identity>,
    ) -> Result<Self> {
        let left = targets.iter().map(|target| Partial::open(&partial_path(target))).collect::<Result<Vec<_>>>()?;
        let (path, mut staging) =
            (Progress::path(&targets[0]), Self { targets, partials: Vec::new(), is_recorded: true });
        let refuse = |why: &str| in_file(&path, || Err(Error::invalid(why)));
        let Some(old) = Progress::load(&path)? else {
            staging.is_recorded = false;
            for (target, left) in staging.targets.iter().zip(left) {
                staging.partials.push(BufWriter::new(Partial::create(
                    &partial_path(target),
                    left,
                    &Access::of(target),
                )?));
            }
            return Ok(staging);
        };
        if !resumes {
            return refuse("a job was stopped here; go on with --resume, or delete this file");
        }
        let is_same = match old.job {
            Identity::Whole(_) => version_1().as_ref() == Some(&old.job),
            Identity::Parts(_) => old.job == progress.job,
        };
        if !is_same || old.bytes.len() != left.len() {
            let what = old.job.difference(&progress.job);
            let began =
                old.hub_model.iter().map(|own| format!("; it began with {} at commit {}", own.name, own.commit));
            let began: String = began.filter(|_| what == "model").collect();
            return refuse(&format!(
                "this is not the progress of a job with the same model and options: the {what} differs{began}"
            ));
        }
        for (index, (target, left)) in staging.targets.iter().zip(left).enumerate() {
            let damaged = || Error::invalid("results are missing or damaged; delete the .progress file to start again");
            let partial = in_file(&partial_path(target), || {
                let mut partial = left.ok_or_else(damaged)?;
                let contents = partial.replay(old.bytes[index])?;
                let is_sound = match old.hashes.get(index) {
                    Some(hash) => partial.hash() == *hash,
                    None if index + 1 < old.bytes.len() => contents.zeros < partial.len,
                    None => contents.zeros == 0 && contents.line_ends.abs_diff(old.rows) <= 1,
                };
                if !is_sound || partial.len != old.bytes[index] {
                    return Err(damaged());
                }
                Access::of(target)
                    .apply(&partial.file)
                    .and_then(|()| partial.cut())
                    .map(|()| partial)
                    .map_err(Error::Io)
            })?;
            staging.partials.push(BufWriter::new(partial));
        }
        (progress.rows, progress.skipped) = (old.rows, old.skipped);
        progress.set_mark(old.mark());
        Ok(staging)
    }

    /// Runs `work` on a partial file, naming its target in any error.
    pub fn write(&mut self, index: usize, work: impl FnOnce(&mut BufWriter<Partial>) -> io::Result<()>) -> Result<()> {
        in_file(&self.targets[index], || Ok(work(&mut self.partials[index])?))
    }

    pub fn record(&mut self, progress: &mut Progress) -> Result<()> {
        for index in 0..self.partials.len() {
            self.write(index, |partial| partial.flush().and_then(|()| partial.get_ref().file.sync_data()))?;
        }
        let partials = self.partials.iter().map(BufWriter::get_ref);
        (progress.bytes, progress.hashes) = partials.map(|partial| (partial.len, partial.hash())).unzip();
        progress.save(&Progress::path(&self.targets[0]), &Access::of(&self.targets[0]))?;
        self.is_recorded = true;
        Ok(())
    }

    /// Gives the files their names. The one file of an output that must be converted is replaced by the result.
    pub fn finish(mut self, progress: &mut Progress, header: &[u8], convert: Option<Convert<'_>>) -> Result<()> {
        self.record(progress)?;
        let (first, mut done) = (&self.targets[0], progress.clone());
        let (partial, access) = (self.partials[0].get_ref(), Access::of(first));
        let mut converted = convert.map(|_| AtomicFile::create(first)).transpose()?;
        if let Some((file, convert)) = converted.as_mut().zip(convert) {
            file.write(|writer| convert(partial, writer))?;
            file.sync()?;
            done.hashes[0] = file.write(|writer| Ok(hash_from_start(writer.get_ref())?))?;
        } else if !header.is_empty() {
            // It is recorded first, since a partial file with its last header no longer fits the progress.
            done.hashes[0] = in_file(first, || {
                let mut rest = partial.reader()?;
                io::copy(&mut io::Read::take(&mut rest, header.len() as u64), &mut io::sink())?;
                Ok(hash_of(io::Read::chain(header, rest))?)
            })?;
        }
        done.save(&Progress::path_when_done(first), &access)?;

        in_file(first, || Ok(partial.reader()?.write_all(header).and_then(|()| partial.file.sync_all())?))?;
        let is_converted = converted.map(AtomicFile::commit).transpose()?.is_some();
        for (target, partial) in self.targets.iter().zip(self.partials.iter().map(BufWriter::get_ref)).rev() {
            in_file(target, || match is_converted {
                true => Ok(fs::remove_file(&partial.path)?),
                false => {
                    Ok(Access::of(target).apply(&partial.file).and_then(|()| fs::rename(&partial.path, target))?)
                }
            })?;
        }
        in_file(first, || Ok(fs::remove_file(Progress::path(first))?))
    }
}

fn hash_from_start(mut file: &File) -> io::Result<String> {
    io::Seek::rewind(&mut file).and_then(|()| hash_of(file))
}

impl Drop for Staging {
    fn drop(&mut self) {
        let unwanted = self.partials.iter().filter(|_| !self.is_recorded);
        unwanted.for_each(|partial| drop(fs::remove_file(&partial.get_ref().path)));
    }
}
