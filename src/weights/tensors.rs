use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use linattn_kernels::Storage;

use super::{
    SafetensorsFile, Tensor,
    gguf::TensorInfo,
    room,
    shards::{is_index, shard_names},
    tensor::{Data, Element, Source},
};
use crate::{
    Error, Result,
    error::{check_finite, check_len, in_any_file, list},
    files::watch::Watch,
    limits,
};

/// Named tensors, in safetensors files or in memory. A file's are read only when asked for.
#[derive(Default)]
pub struct Tensors {
    /// What errors name: the one file, or the index of the shards.
    path: Option<PathBuf>,
    /// What they were opened from.
    sources: Vec<Arc<Source>>,
    pub(super) entries: BTreeMap<String, Tensor>,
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
        let mut tensors = Self { path: Some(path.into()), ..Self::new() };
        paths.iter().try_for_each(|path| tensors.add_file(&SafetensorsFile::open(path)?))?;
        Ok(tensors)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut tensors = Self::new();
        tensors.add_file(&SafetensorsFile::from_bytes(bytes)?).map(|()| tensors)
    }

    /// The tensors of a GGUF model, which `path` names.
    pub(crate) fn from_gguf(path: &Path, files: Vec<(PathBuf, File)>, tensors: Vec<TensorInfo>) -> Result<Self> {
        let source = |(path, file): (PathBuf, File)| Ok(Arc::new(Source::File(Watch::of(&path, file)?)));
        let sources: Vec<_> = files.into_iter().map(source).collect::<Result<_>>()?;
        let entries = tensors.into_iter().map(|TensorInfo { name, shape, storage, file, offset }| {
            let data = Data::Stored { source: sources[file].clone(), offset, element: Element::Known(storage) };
            (name.clone(), Tensor { name, shape, data })
        });
        Ok(Self { path: Some(path.into()), entries: entries.collect(), sources })
    }

    /// The same for a model that has not been downloaded.
    #[cfg(feature = "hub")]
    pub(crate) fn absent(tensors: impl Iterator<Item = TensorInfo>) -> Self {
        let entries = tensors.map(|TensorInfo { name, shape, storage, .. }| {
            (name.clone(), Tensor { name, shape, data: Data::Absent(Element::Known(storage)) })
        });
        Self { entries: entries.collect(), ..Self::new() }
    }

    /// The same for safetensors files, by their headers.
    #[cfg(feature = "hub")]
    pub(crate) fn absent_safetensors(headers: &[safetensors::tensor::Metadata]) -> Self {
        let entries = headers.iter().flat_map(|header| header.tensors()).map(|(name, info)| {
            (name.clone(), Tensor { name, shape: info.shape.clone(), data: Data::Absent(info.dtype.into()) })
        });
        Self { entries: entries.collect(), ..Self::new() }
    }

    fn add_file(&mut self, file: &SafetensorsFile) -> Result<()> {
        if file.about("format") == "linattn-state" {
            let reason = "this is a state file, not a model; name the model, and resume from this file with \
                          `--state-in` or `load_states`";
            return file.source.naming_file(|| Err(Error::format(reason)));
        }
        for (name, info) in file.header.tensors() {
            // GGUF has this limit too. Errors quote names.
            file.source
                .naming_file(|| limits::at_most("the size of a tensor's name", name.len() as u64, u16::MAX.into()))?;
            if self.entries.insert(name.clone(), file.tensor(&name, info)).is_some() {
                let reason = format!("tensor {name:?} is also in another shard");
                return file.source.naming_file(|| Err(Error::format(reason)));
            }
        }
        self.sources.push(file.source.clone());
        Ok(())
    }

    /// Fails if one of their files has been written to since it was opened.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.sources
            .iter()
            .try_for_each(|source| if let Source::File(file) = &**source { file.check() } else { Ok(()) })
    }

    /// Adds or replaces a tensor, in memory only. Its values must be finite.
    pub fn insert(&mut self, name: impl Into<String>, shape: &[usize], values: Vec<f32>) -> Result<()> {
        let name = name.into();
        let what = format!("tensor {name:?}");
        check_len(&what, values.len(), shape)?;
        check_finite(&what, &values, 0, shape)?;
        self.entries.insert(name.clone(), Tensor::from_values(&name, shape, values));
        Ok(())
    }

    /// Every name, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The shape of a tensor, if it is there.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|tensor| &tensor.shape[..])
    }

    /// The values of a tensor, which must have `shape` and be finite f32, f16, bf16 or f64.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = || self.entries.get(name).cloned().ok_or_else(|| self.missing(name, shape));
        self.naming_file(|| tensor()?.with_shape(shape)?.read_all())
    }

    /// What they would take in memory as they are stored.
    pub(crate) fn bytes(&self) -> u64 {
        self.entries.values().map(|tensor| tensor.bytes_as(tensor.storage().unwrap_or(Storage::F32))).sum()
    }

    /// Fails unless there is room to list them a few times over.
    pub(super) fn check_room_for_names(&self) -> Result<()> {
        room::check("the names of the tensors", self.names().map(|name| 3 * name.len() as u64 + 256).sum())
    }

    /// Runs `work`, naming the file, if there is one, in any error.
    pub(crate) fn naming_file<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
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
