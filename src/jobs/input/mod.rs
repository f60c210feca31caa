//! Reads the records of a file, a folder, a pipe or a list.

mod delimited;
pub(super) mod entry;
mod json_lines;
mod lines;
#[cfg(feature = "parquet")]
pub(super) mod parquet;

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::SystemTime,
};

use self::entry::{Entry, Visit, Wanted};
use super::format::{Compression, Format, extension};
use crate::{Error, Result, error::in_file, files::watch::changed};

const STANDARD_INPUT: &str = "-";

/// Where a record is: in which file, and its line or its place among the records, from 1.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub file: usize,
    pub number: u64,
}

/// A regular file's size and time of modification.
type Stamp = (u64, Option<SystemTime>);

fn stamp(path: &Path) -> io::Result<Option<Stamp>> {
    path.metadata().map(|about| about.is_file().then(|| (about.len(), about.modified().ok())))
}

pub(super) struct InputFile {
    pub path: PathBuf,
    pub format: Option<Format>,
    /// As the job first saw it. A pipe has none.
    stamp: Option<Stamp>,
}

impl InputFile {
    fn new(path: PathBuf, format: Option<Format>) -> Result<Self> {
        let stamp = if path == Path::new(STANDARD_INPUT) { None } else { in_file(&path, || Ok(stamp(&path)?))? };
        Ok(Self { format: format.or(Format::of(&path)), path, stamp })
    }

    fn open(&self) -> io::Result<Box<dyn Read>> {
        match self.path == Path::new(STANDARD_INPUT) {
            true => Ok(Box::new(io::stdin().lock())),
            false => Compression::of(&self.path).0.decoder(File::open(&self.path)?),
        }
    }

    /// Parquet is read from its end, so what cannot seek is copied to a file without a name.
    #[cfg(feature = "parquet")]
    pub fn open_seekable(&self) -> io::Result<File> {
        if self.stamp.is_some() && Compression::of(&self.path).0 == Compression::None {
            return File::open(&self.path);
        }
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut self.open()?, &mut copy).map(|_| copy)
    }

    fn read<'w>(&self, wanted: &'w Wanted, visit: Visit<'_, 'w>) -> Result<()> {
        match self.format {
            #[cfg(feature = "parquet")]
            Some(Format::Parquet) => parquet::read(self.open_seekable()?, wanted, visit),
            #[cfg(not(feature = "parquet"))]
            Some(Format::Parquet) => Err(super::format::no_parquet()),
            Some(format) if format.is_table() => delimited::read(self.open()?, format, wanted, visit),
            format => lines::read(self.open()?, format, wanted, visit),
        }
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let is_same = self.stamp.is_none() || stamp(&self.path).ok().flatten() == self.stamp;
        in_file(&self.path, || if is_same { Ok(()) } else { Err(changed()) })
    }
}

#[derive(Default)]
pub(super) struct Input<'a> {
    pub files: Vec<InputFile>,
    pub folder: Option<PathBuf>,
    /// The files of the folder whose names say that they hold no records.
    pub passed_over: Vec<PathBuf>,
    /// The JSON of each record, in place of files.
    pub list: &'a [String],
}

impl Input<'_> {
    pub fn at(path: &Path, format: Option<Format>) -> Result<Self> {
        if path == Path::new(STANDARD_INPUT) || !path.is_dir() {
            return Ok(Self { files: vec![InputFile::new(path.into(), format)?], ..Self::default() });
        }
        let mut input = Self { folder: Some(path.into()), ..Self::default() };
        input.add_folder(path, format)?;
        let advice = "this folder has no .txt, .jsonl, .csv, .tsv or .parquet file; for other names, give --format";
        if input.files.is_empty() { in_file(path, || Err(Error::invalid(advice))) } else { Ok(input) }
    }

    /// Names that begin with `.` or `_` are the bookkeeping of whatever wrote the folder.
    fn add_folder(&mut self, folder: &Path, format: Option<Format>) -> Result<()> {
        let paths = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>();
        let mut paths = in_file(folder, paths)?;
        paths.sort();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            let own = Format::of(&path);
            let is_text = extension(&Compression::of(&path).1) == "txt";
            let is_data = format.map_or(own.is_some() || is_text, |format| {
                own.is_none_or(|own| own == format) || format == Format::Text || format == Format::UnquotedTsv
            });
            match () {
                _ if name.starts_with(['.', '_']) => {}
                // A link to a folder that is being read would repeat its records.
                _ if path.is_symlink()
                    && path
                        .canonicalize()
                        .is_ok_and(|to| folder.canonicalize().is_ok_and(|own| own.starts_with(to))) => {}
                _ if path.is_dir() => self.add_folder(&path, format)?,
                _ if is_data && !name.starts_with("readme") && !name.starts_with("license") => {
                    self.files.push(InputFile::new(path, format)?);
                }
                _ => self.passed_over.push(path),
            }
        }
        Ok(())
    }

    /// Whether it can be read only once.
    pub fn is_pipe(&self) -> bool {
        self.files.iter().any(|file| file.stamp.is_none())
    }

    /// The names by which what it reads can be found.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files
            .iter()
            .map(|file| if file.path == Path::new(STANDARD_INPUT) { Path::new("/dev/stdin") } else { &file.path })
    }

    /// What a [`Place`] counts in this file.
    pub fn unit(&self, file: usize) -> &'static str {
        let has_lines = self.files.get(file).is_some_and(|file| !file.format.is_some_and(Format::is_table));
        if has_lines { "line" } else { "record" }
    }

    /// A file's name within the folder.
    pub fn name(&self, file: usize) -> Option<String> {
        Some(self.files[..].get(file)?.path.strip_prefix(self.folder.as_ref()?).ok()?.to_string_lossy().into())
    }

    pub fn error_at(&self, place: Place, why: &str) -> Error {
        let error = Error::format(format!("{} {}: {why}", self.unit(place.file), place.number));
        match self.files.get(place.file) {
            Some(file) => Error::File { path: file.path.clone(), error: error.into() },
            None => error,
        }
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(InputFile::check_unchanged)
    }

    pub fn for_each<'w>(
        &self,
        wanted: &'w Wanted,
        mut visit: impl FnMut(Place, Entry<'_, 'w>) -> Result<()>,
    ) -> Result<()> {
        for (json, number) in self.list.iter().zip(1..) {
            visit(
                Place { file: 0, number },
                Entry { bytes: json.as_bytes(), record: Some(json_lines::parse(json, wanted)) },
            )?;
        }
        for (index, file) in self.files.iter().enumerate() {
            let (mut number, mut is_visitors) = (0, false);
            let outcome = file.read(wanted, &mut |entry| {
                number += 1;
                visit(Place { file: index, number }, entry).inspect_err(|_| is_visitors = true)
            });
            // A change would be the cause of any other error.
            file.check_unchanged()?;
            if is_visitors { outcome } else { in_file(&file.path, || outcome) }?;
        }
        Ok(())
    }
}
