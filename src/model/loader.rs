//! Finds the config and the weights of a model, in a folder or a GGUF file.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    Config, Error, LanguageModel, Model, Precision, Quantization, Result, Tensors, Tuning,
    arch::LanguageConfig,
    error::in_file,
    files::{check_not_a_pointer, open},
    limits,
    weights::gguf::{Gguf, is_gguf},
    weights::{LoadOptions, PICKLE_ADVICE, is_index, shard_names},
};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Loads a model with options: another precision, quantised weights, a config that is elsewhere, or one part of a
/// larger file.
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
    pub(crate) options: LoadOptions,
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
        Self { options: LoadOptions { prefix: prefix.into(), ..self.options }, ..self }
    }

    /// Sets the arithmetic. The default is exact for float weights, and fast for quantised ones.
    pub fn precision(self, precision: Precision) -> Self {
        Self { options: LoadOptions { precision: Some(precision), ..self.options }, ..self }
    }

    /// Rounds a float model's matrices as they load. Those whose rows are not whole blocks of 32 stay as they are,
    /// and so do the routers of experts.
    pub fn quantize(self, to: Quantization) -> Self {
        Self { options: LoadOptions { quantize: Some(to), ..self.options }, ..self }
    }

    /// Loads the folder that `path` names, or the one that holds the config or weights it names.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        if let Some(file) = gguf_at(path.as_ref())? {
            let reason = "a GGUF file holds a language model, which takes token ids; load it as a LanguageModel";
            return in_file(&file, || Err(Error::format(reason)));
        }
        let [config, weights] = self.locate(path.as_ref())?;
        let tensors = open_weights(&weights)?;
        let config = self.config.clone().map_or_else(|| Config::load(config), Ok)?;
        Model::build(&config, &tensors, &self.options, None)
    }

    /// [`load`](Self::load) for a language model, whose config must come from a file. `path` may also be a GGUF file,
    /// or any part of a split one.
    pub fn load_language_model(&self, path: impl AsRef<Path>) -> Result<LanguageModel> {
        if self.config.is_some() {
            return Err(Error::invalid("a Config does not describe a language model; name a config file instead"));
        }
        if let Some(file) = gguf_at(path.as_ref())? {
            return in_file(&file, || self.load_gguf(&file));
        }
        let [config, weights] = self.locate(path.as_ref())?;
        if !config.exists() && weights == path.as_ref() {
            // What is wrong with the file that was named is likelier to help.
            open_weights(&weights)?;
        }
        let config = read_config(&config, LanguageConfig::from_json)?;
        config.build(&open_weights(&weights)?, &self.options).map(LanguageModel::new)
    }

    /// Whether `path` is for [`load_language_model`](Self::load_language_model), and not for [`load`](Self::load).
    pub fn is_language_model(&self, path: impl AsRef<Path>) -> Result<bool> {
        let path = path.as_ref();
        Ok(is_gguf(path)
            || (self.config.is_none() && read_config(&self.locate(path)?[0], LanguageConfig::has_known_type)?))
    }

    fn load_gguf(&self, path: &Path) -> Result<LanguageModel> {
        if self.config_file.is_some() {
            return Err(Error::invalid("a GGUF file has its own config, so it takes no other"));
        }
        let Gguf { metadata, files, tensors } = Gguf::open(path)?;
        let tensors = Tensors::from_gguf(path, files, tensors);
        let config = LanguageConfig::from_gguf(&metadata, &tensors)?;
        drop(metadata);
        config.build(&tensors, &self.options).map(LanguageModel::new)
    }

    fn locate(&self, path: &Path) -> Result<[PathBuf; 2]> {
        locate(path).map(|[config, weights]| [self.config_file.clone().unwrap_or(config), weights])
    }
}

/// `path`, if it is a GGUF file. A folder with such files and no config is an error that names them.
fn gguf_at(path: &Path) -> Result<Option<PathBuf>> {
    if path.is_dir() && !path.join(CONFIG).exists() && !path.join(WEIGHTS).exists() {
        let files = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        if let Some(file) = files.filter(|file| file.extension().is_some_and(|end| end == "gguf")).min() {
            let reason = format!("this folder has no {CONFIG}; name one of its GGUF files, such as {}", file.display());
            return in_file(path, || Err(Error::invalid(reason)));
        }
    }
    Ok(is_gguf(path).then(|| path.into()))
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

/// The files that the model at `path` is read from, with a folder's tokenizer.
#[cfg(feature = "cli")]
pub(crate) fn model_files(path: &Path) -> Result<Vec<PathBuf>> {
    if is_gguf(path) {
        return Ok(Gguf::open(path)?.files.into_iter().map(|(path, _)| path).collect());
    }
    let [config, weights] = locate(path)?;
    let shards = if is_index(&weights) { shard_names(&weights)? } else { Vec::new() };
    let beside = shards.iter().map(String::as_str).chain(["tokenizer.json"]).map(|name| weights.with_file_name(name));
    Ok([config, weights.clone()].into_iter().chain(beside).collect())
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
        let text = io::read_to_string(file)?;
        check_not_a_pointer(text.as_bytes())?;
        parse(&text)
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
    /// Loads a GGUF file, or a folder as transformers or flash-linear-attention saves it, with `config.json` and
    /// `model.safetensors` or its shards. `path` may also name any of those files. [`Loader`] has more options.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Loader::new().load_language_model(path)
    }

    /// Builds a model from the contents of its two files.
    pub fn from_bytes(config_json: &str, safetensors: &[u8]) -> Result<Self> {
        let config = LanguageConfig::from_json(config_json)?;
        config.build(&Tensors::from_bytes(safetensors)?, &LoadOptions::default()).map(Self::new)
    }

    /// Whether the config that [`load`](Self::load) would read has the `model_type` of a language model. Every
    /// GGUF file counts as one.
    pub fn is_at(path: impl AsRef<Path>) -> Result<bool> {
        Loader::new().is_language_model(path)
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
