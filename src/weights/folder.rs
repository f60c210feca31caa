//! Finds the files of a model, given its folder or any one of them.

use std::path::{Path, PathBuf};

use super::{
    Tensors,
    adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig},
    gguf::is_gguf,
    safetensors::PICKLE_ADVICE,
    shards::{is_index, shard_names},
};
use crate::{Error, Result, error::in_file};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The files need not exist.
pub(crate) struct Folder {
    pub config: PathBuf,
    /// One safetensors file, or the index of several.
    pub weights: PathBuf,
    /// The config of an adapter for those weights, if there is one.
    pub adapter: Option<PathBuf>,
}

impl Folder {
    pub fn of(path: &Path) -> Result<Self> {
        let beside = |config: PathBuf| {
            let [whole, index] = [WEIGHTS, INDEX].map(|name| config.with_file_name(name));
            let adapter = Some(config.with_file_name(ADAPTER_CONFIG)).filter(|adapter| adapter.exists());
            Self { config, weights: if !whole.exists() && index.exists() { index } else { whole }, adapter }
        };
        if in_file(path, || Ok(path.metadata()?))?.is_dir() {
            return Ok(beside(path.join(CONFIG)));
        }
        if [ADAPTER_CONFIG, ADAPTER_WEIGHTS].iter().any(|name| path.ends_with(name)) {
            return Ok(Self {
                adapter: Some(path.with_file_name(ADAPTER_CONFIG)),
                ..beside(path.with_file_name(CONFIG))
            });
        }
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) && !is_index(path) {
            return Ok(beside(path.into()));
        }
        // One shard stands for them all.
        let index = path.with_file_name(INDEX);
        let is_shard = shard_names(&index).is_ok_and(|names| names.iter().any(|name| path.ends_with(name)));
        let (own, weights) = (beside(path.with_file_name(CONFIG)), if is_shard { index } else { path.into() });
        Ok(Self { adapter: own.adapter.filter(|_| own.weights == weights), config: own.config, weights })
    }

    /// The model that an adapter is for, by its path or its name on the hub, unless it lies beside the adapter.
    pub fn named_base(&self) -> Result<Option<PathBuf>> {
        let Some(adapter) = self.adapter.as_ref().filter(|_| !self.weights.exists()) else { return Ok(None) };
        let unnamed = || Error::format("base_model_name_or_path is missing, and no model lies beside the adapter");
        in_file(adapter, || AdapterConfig::load(adapter)?.base.map(|base| Some(base.into())).ok_or_else(unnamed))
    }

    pub fn open_weights(&self) -> Result<Tensors> {
        let pickles = ["pt", "pth", "bin", "ckpt"];
        match (!self.weights.exists()).then(|| first_file(&self.weights.with_file_name(""), &pickles)).flatten() {
            Some(pickle) => in_file(&pickle, || Err(Error::format(PICKLE_ADVICE))),
            None => Tensors::open(&self.weights),
        }
    }

    /// All that the model is read from, with its tokenizer.
    #[cfg(feature = "cli")]
    pub fn files(self) -> Result<Vec<PathBuf>> {
        let Self { config, weights, adapter } = self;
        let adapter = adapter.into_iter().flat_map(|config| [config.with_file_name(ADAPTER_WEIGHTS), config]);
        let shards = if is_index(&weights) { shard_names(&weights)? } else { Vec::new() };
        let beside =
            shards.iter().map(String::as_str).chain(["tokenizer.json"]).map(|name| weights.with_file_name(name));
        Ok([config, weights.clone()].into_iter().chain(beside).chain(adapter).collect())
    }
}

/// Whether `path` is a GGUF file. A folder with such files and no config is an error that names one.
pub(crate) fn names_gguf(path: &Path) -> Result<bool> {
    if path.is_dir()
        && ![CONFIG, WEIGHTS, ADAPTER_CONFIG].iter().any(|name| path.join(name).exists())
        && let Some(file) = first_file(path, &["gguf"])
    {
        let reason = format!("this folder has no {CONFIG}; name one of its GGUF files, such as {}", file.display());
        return in_file(path, || Err(Error::invalid(reason)));
    }
    Ok(is_gguf(path))
}

/// By name, of those with one of these extensions.
fn first_file(folder: &Path, extensions: &[&str]) -> Option<PathBuf> {
    let files = folder.join(".").read_dir().ok()?.flatten().map(|entry| folder.join(entry.file_name()));
    files.filter(|file| file.extension().is_some_and(|end| extensions.iter().any(|known| end == *known))).min()
}
