//! The GGUF container: metadata, and where each tensor lies. It knows no architecture.
//!
//! A file is a header of keys and tensor descriptions, padding, and the tensors' bytes. A split
//! model is several such files, of which the first has the metadata.

mod header;
mod metadata;
mod source;
#[cfg(test)]
mod tests;
mod types;

use std::{
    collections::HashSet,
    fs::File,
    io::{BufReader, Read},
    path::{Path, PathBuf},
};

use self::header::MAGIC;
#[cfg(any(feature = "text", test))]
pub(crate) use self::metadata::Strings;
pub(crate) use self::{
    header::{Header, TensorInfo},
    metadata::Metadata,
};
use crate::{Error, Result, error::in_file, files};

/// Whether `path` is a file with GGUF's magic, or anything but a folder with its extension.
pub(crate) fn is_gguf(path: &Path) -> bool {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) {
        return !path.is_dir();
    }
    let mut start = [0; 4];
    files::open(path).is_ok_and(|(mut file, _)| file.read_exact(&mut start).is_ok()) && start == MAGIC
}

/// An open model. Its tensors have distinct names, lie within their files and do not overlap.
#[derive(Debug)]
pub(crate) struct Gguf {
    pub metadata: Metadata,
    /// The parts in their order. Their cursors are at no particular place.
    pub files: Vec<(PathBuf, File)>,
    pub tensors: Vec<TensorInfo>,
}

impl Gguf {
    /// Reads the header of a file, or of every part of the split model that the file belongs to.
    pub fn open(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (file, Header { metadata, tensors }) = open_part(path)?;
            let gguf = match Split::of(&metadata)? {
                Some(split) => Self::open_split(path, split)?,
                None => Self { metadata, files: vec![(path.into(), file)], tensors },
            };
            let mut names = HashSet::new();
            if let Some(twice) = gguf.tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
                return Err(Error::format(format!("there are two tensors named {:?}", twice.name)));
            }
            Ok(gguf)
        })
    }

    fn open_split(given: &Path, split: Split) -> Result<Self> {
        let suffix = split.suffix();
        let Some(stem) = given.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix)) else {
            return Err(Error::format(format!(
                "this is {split} of a split model, so its name must end in {suffix:?} for the others to be found"
            )));
        };
        let mut gguf = Self { metadata: Metadata::default(), files: Vec::new(), tensors: Vec::new() };
        for index in 0..split.parts {
            let expected = Split { index, ..split };
            let path = given.with_file_name(format!("{stem}{}", expected.suffix()));
            if !path.try_exists()? {
                let missing = format!("{expected} of this split model is missing: there is no {}", path.display());
                return Err(std::io::Error::new(std::io::ErrorKind::NotFound, missing).into());
            }
            let (file, header) = in_file(&path, || {
                let (file, header) = open_part(&path)?;
                if Split::of(&header.metadata)? != Some(expected) {
                    let tensors = split.tensors;
                    return Err(Error::format(format!("this is not {expected} of a model of {tensors} tensors")));
                }
                Ok((file, header))
            })?;
            if index == 0 {
                gguf.metadata = header.metadata;
            }
            gguf.tensors.extend(header.tensors.into_iter().map(|tensor| TensorInfo { file: index, ..tensor }));
            gguf.files.push((path, file));
        }
        let (promised, found) = (split.tensors, gguf.tensors.len());
        if promised != found {
            return Err(Error::format(format!("the model should have {promised} tensors, but its parts hold {found}")));
        }
        Ok(gguf)
    }
}

fn open_part(path: &Path) -> Result<(File, Header)> {
    let (file, len) = files::open(path)?;
    let header = Header::read(BufReader::with_capacity(1 << 16, &file), len)?;
    Ok((file, header))
}

/// What one part says about a split model.
#[derive(Clone, Copy, PartialEq)]
struct Split {
    index: usize,
    parts: usize,
    /// In all parts together.
    tensors: usize,
}

impl Split {
    fn of(metadata: &Metadata) -> Result<Option<Self>> {
        // Merging the parts of a model leaves a count of 0.
        let Some(parts @ 2..) = metadata.get("split.count")? else { return Ok(None) };
        let index = metadata.require("split.no")?;
        if index >= parts {
            return Err(Error::format(format!("\"split.no\" is {index}, but there are only {parts} parts")));
        }
        Ok(Some(Self { index, parts, tensors: metadata.require("split.tensors.count")? }))
    }

    fn suffix(self) -> String {
        format!("-{:05}-of-{:05}.gguf", self.index + 1, self.parts)
    }
}

impl std::fmt::Display for Split {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "part {} of {}", self.index + 1, self.parts)
    }
}
