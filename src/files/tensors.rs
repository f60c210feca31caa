use std::{collections::BTreeMap, fmt, path::Path};

use safetensors::tensor::TensorInfo;

use super::safetensors::SafetensorsFile;
use crate::{
    Error, Result,
    error::{check_finite, check_len, in_file, list, try_zeros},
};

/// Named tensors, in a safetensors file or in memory. A file's are read only when asked for.
#[derive(Default)]
pub struct Tensors {
    file: Option<SafetensorsFile>,
    entries: BTreeMap<String, Entry>,
}

enum Entry {
    Stored(TensorInfo),
    Inserted { shape: Vec<usize>, values: Vec<f32> },
}

impl Tensors {
    /// No tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensors of a safetensors file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = SafetensorsFile::open(path.as_ref())?;
        let entries =
            file.header.tensors().into_iter().map(|(name, info)| (name, Entry::Stored(info.clone()))).collect();
        Ok(Self { file: Some(file), entries })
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
        let (Entry::Stored(TensorInfo { shape, .. }) | Entry::Inserted { shape, .. }) = self.entries.get(name)?;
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
                Entry::Stored(info) => {
                    let file = self.file.as_ref().expect("stored tensors come from the file");
                    let mut values = try_zeros(shape.iter().product())?;
                    file.read_floats(name, info, 0, &mut values).map(|()| values)
                }
            }
        })
    }

    /// Runs `work`, naming the file, if there is one, in any error.
    pub(super) fn naming_file<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.file {
            Some(file) => in_file(&file.path, work),
            None => work(),
        }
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
