use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use safetensors::{Dtype, tensor::TensorInfo};

use super::{
    safetensors::SafetensorsFile,
    shards::{is_index, shard_names},
};
use crate::{
    Error, Result,
    error::{check_finite, check_len, in_any_file, list, try_zeros},
    model::Matrix,
};

/// Named tensors, in safetensors files or in memory. A file's are read only when asked for.
#[derive(Default)]
pub struct Tensors {
    /// What errors name: the one file, or the index of the shards.
    path: Option<PathBuf>,
    files: Vec<SafetensorsFile>,
    entries: BTreeMap<String, Entry>,
}

enum Entry {
    Stored { file: usize, info: TensorInfo },
    Inserted { shape: Vec<usize>, values: Vec<f32> },
}

impl Tensors {
    /// No tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensors of a safetensors file or, given a `*.index.json`, of all the shards that it lists.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let paths = match is_index(path) {
            true => shard_names(path)?.iter().map(|name| path.with_file_name(name)).collect(),
            false => vec![path.to_path_buf()],
        };
        let files = paths.iter().map(|path| SafetensorsFile::open(path)).collect::<Result<_>>()?;
        Self::from_files(Some(path.into()), files)
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::from_files(None, vec![SafetensorsFile::from_bytes(bytes)?])
    }

    fn from_files(path: Option<PathBuf>, files: Vec<SafetensorsFile>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for (file, shard) in files.iter().enumerate() {
            for (name, info) in shard.header.tensors() {
                if entries.insert(name.clone(), Entry::Stored { file, info: info.clone() }).is_some() {
                    let reason = format!("tensor {name:?} is also in another shard");
                    return in_any_file(shard.path.as_deref(), || Err(Error::format(reason)));
                }
            }
        }
        Ok(Self { path, files, entries })
    }

    /// Adds or replaces a tensor, in memory only. Its values must be finite.
    pub fn insert(&mut self, name: impl Into<String>, shape: &[usize], values: Vec<f32>) -> Result<()> {
        let name = name.into();
        let what = format!("tensor {name:?}");
        check_len(&what, values.len(), shape)?;
        check_finite(&what, &values, 0, shape)?;
        self.entries.insert(name, Entry::Inserted { shape: shape.to_vec(), values });
        Ok(())
    }

    /// Every name, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The shape of a tensor, if it is there.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        let (Entry::Stored { info: TensorInfo { shape, .. }, .. } | Entry::Inserted { shape, .. }) =
            self.entries.get(name)?;
        Some(shape)
    }

    /// The values of a tensor, which must have `shape` and be finite f32, f16, bf16 or f64.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.naming_file(|| {
            let found = self.shape(name).ok_or_else(|| self.missing(name, shape))?;
            if found != shape {
                return Err(Error::shape(format!("tensor {name:?}"), shape, found));
            }
            match &self.entries[name] {
                Entry::Inserted { values, .. } => Ok(values.clone()),
                Entry::Stored { file, info } => {
                    let mut values = try_zeros(shape.iter().product())?;
                    self.files[*file].read_floats(name, info, 0, &mut values).map(|()| values)
                }
            }
        })
    }

    /// [`read`](Self::read), except that bf16 is not widened.
    pub(super) fn read_matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        match self.entries.get(name) {
            Some(Entry::Stored { file, info }) if info.dtype == Dtype::BF16 && info.shape == shape => {
                self.files[*file].read_bf16(name, info).map(Matrix::Bf16)
            }
            _ => self.read(name, shape).map(Matrix::F32),
        }
    }

    /// Runs `work`, naming the file, if there is one, in any error.
    pub(super) fn naming_file<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        in_any_file(self.path.as_deref(), work)
    }

    pub(super) fn missing(&self, name: &str, shape: &[usize]) -> Error {
        let found = match self.names().find_map(|other| other.strip_suffix(name).filter(|rest| rest.ends_with('.'))) {
            Some(prefix) => format!("found it under the prefix {prefix:?}"),
            None => format!("found {}", list(&self.entries.keys().cloned().collect::<Vec<_>>())),
        };
        Error::MissingTensor { name: name.into(), expected: shape.to_vec(), found }
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.names().map(|name| (name, self.shape(name)))).finish()
    }
}
