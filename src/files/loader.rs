//! Finds the config and the weights of a model folder.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{
    Tensors, open,
    safetensors::PICKLE_ADVICE,
    shards::{is_index, shard_names},
    weights::assemble,
};
use crate::{Config, Error, LanguageModel, Model, Result, Tuning, error::in_file, limits, model::LanguageConfig};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Loads a model whose config is elsewhere, or that is one part of a larger file.
///
/// ```no_run
/// use linattn::{Config, Loader};
///
/// let model = Loader::new().config(Config::new(256, 8)).prefix("encoder.3.attn").load("big.safetensors")?;
/// # Ok::<(), linattn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Loader {
    config: Option<Config>,
    config_file: Option<PathBuf>,
    prefix: String,
}

impl Loader {
    /// Loads as [`Model::load`] and [`LanguageModel::load`] do.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this config in place of any file.
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Reads the config from this file in place of the folder's.
    pub fn config_file(self, path: impl Into<PathBuf>) -> Self {
        Self { config: None, config_file: Some(path.into()), ..self }
    }

    /// Takes only the tensors whose names start with `prefix`, with or without its last dot.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Loads the folder that `path` names, or the one that holds the config or weights it names.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let [config, weights] = self.locate(path.as_ref())?;
        let tensors = open_weights(&weights)?;
        let config = self.config.clone().map_or_else(|| Config::load(config), Ok)?;
        Model::from_tensors(&config, &tensors, &self.prefix)
    }

    /// [`load`](Self::load) for a language model, whose config must come from a file.
    pub fn load_language_model(&self, path: impl AsRef<Path>) -> Result<LanguageModel> {
        if self.config.is_some() {
            return Err(Error::invalid("a Config does not describe a language model; name a config file instead"));
        }
        let [config, weights] = self.locate(path.as_ref())?;
        let config = read_config(&config, LanguageConfig::from_json)?;
        assemble(&open_weights(&weights)?, &self.prefix, |weights| config.assemble(weights))
    }

    fn locate(&self, path: &Path) -> Result<[PathBuf; 2]> {
        locate(path).map(|[config, weights]| [self.config_file.clone().unwrap_or(config), weights])
    }
}

/// The config that `path` stands for, and the weights or their index.
fn locate(path: &Path) -> Result<[PathBuf; 2]> {
    let weights_beside = |config: PathBuf| {
        let [whole, index] = [WEIGHTS, INDEX].map(|name| config.with_file_name(name));
        [config, if !whole.exists() && index.exists() { index } else { whole }]
    };
    if in_file(path, || Ok(path.metadata()?))?.is_dir() {
        return Ok(weights_beside(path.join(CONFIG)));
    }
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) && !is_index(path) {
        return Ok(weights_beside(path.into()));
    }
    // One shard stands for them all.
    let index = path.with_file_name(INDEX);
    let is_shard = shard_names(&index).is_ok_and(|names| names.iter().any(|name| path.ends_with(name)));
    Ok([path.with_file_name(CONFIG), if is_shard { index } else { path.into() }])
}

/// The config that `path` stands for, then the weights or their index, and then any shards.
#[cfg(any(feature = "cli", feature = "text"))]
pub(crate) fn model_files(path: &Path) -> Result<Vec<PathBuf>> {
    let [config, weights] = locate(path)?;
    let shards = if is_index(&weights) { shard_names(&weights)? } else { Vec::new() };
    Ok([config, weights.clone()].into_iter().chain(shards.iter().map(|name| weights.with_file_name(name))).collect())
}

fn open_weights(weights: &Path) -> Result<Tensors> {
    match (!weights.exists()).then(|| pickle_beside(weights)).flatten() {
        Some(pickle) => in_file(&pickle, || Err(Error::format(PICKLE_ADVICE))),
        None => Tensors::open(weights),
    }
}

fn pickle_beside(weights: &Path) -> Option<PathBuf> {
    let files = weights.with_file_name(".").read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.file_name()));
    let paths = files.map(|name| weights.with_file_name(name));
    paths
        .filter(|path| {
            path.extension().is_some_and(|end| ["pt", "pth", "bin", "ckpt"].iter().any(|known| end == *known))
        })
        .min()
}

fn read_config<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    in_file(path, || {
        let (file, len) = open(path)?;
        limits::at_most("the config's size in bytes", len, limits::MAX_CONFIG_BYTES)?;
        parse(&io::read_to_string(file)?)
    })
}

impl Model {
    /// Loads a folder with `config.json` and `model.safetensors` or its shards. `path` may also name
    /// any of those files. [`Loader`] has more options.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Loader::new().load(path)
    }
}

impl LanguageModel {
    /// Loads a folder as flash-linear-attention saves it, with `config.json` and `model.safetensors` or
    /// its shards. `path` may also name any of those files. [`Loader`] has more options.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Loader::new().load_language_model(path)
    }

    /// Builds a model from the contents of its two files.
    pub fn from_bytes(config_json: &str, safetensors: &[u8]) -> Result<Self> {
        let config = LanguageConfig::from_json(config_json)?;
        assemble(&Tensors::from_bytes(safetensors)?, "", |weights| config.assemble(weights))
    }

    /// Whether the config that [`load`](Self::load) would read has the `model_type` of a language model.
    pub fn is_at(path: impl AsRef<Path>) -> Result<bool> {
        let [config, _] = locate(path.as_ref())?;
        read_config(&config, LanguageConfig::has_known_type)
    }
}

impl Config {
    /// Reads a `config.json`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read_config(path.as_ref(), Self::from_json)
    }
}

impl Tuning {
    /// Reads a tuning file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read_config(path.as_ref(), Self::from_json)
    }
}
