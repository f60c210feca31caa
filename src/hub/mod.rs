//! Finds models by their names on the Hugging Face hub. `docs/hub.md` describes the behaviour.
//!
//! The hf-hub crate is not used: 0.5 has no time-outs, trusts only bundled roots and sends the token
//! to other hosts, and 1.0 needs an async runtime and AWS-LC.

mod cache;
mod client;
mod download;
mod gguf;
mod name;
mod repository;
mod retry;
mod settings;

use std::{
    io,
    path::{Path, PathBuf},
};

use self::{name::Name, repository::Repository};
use crate::{Config, Error, LanguageModel, Result, error::in_file, weights::shard_names};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_EXTRAS: [&str; 3] = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The files that are wanted besides the weights. A GGUF file has them all inside it.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub config: bool,
    pub tokenizer: bool,
}

impl Needs {
    /// The files that are fetched if the model has them.
    fn extras(self) -> impl Iterator<Item = &'static str> {
        [GENERATION_CONFIG].into_iter().chain(TOKENIZER_EXTRAS.into_iter().filter(move |_| self.tokenizer))
    }
}

/// The path to load `model` from, which is `model` itself unless that names a model on the hub.
///
/// It does if it has the form `owner/name`, and no `owner` exists in the working folder. `@revision`
/// after it picks a branch, a tag or a commit, and `:Q4_K_M` a GGUF file. The config and weights are
/// downloaded, unless the Hugging Face cache has them. The result is their folder, or the first part
/// of the GGUF file. huggingface_hub's variables apply, such as `HF_HOME`, `HF_HUB_OFFLINE` and `HF_TOKEN`.
pub fn locate(model: impl AsRef<Path>) -> Result<PathBuf> {
    locate_files(model.as_ref(), Needs { config: true, tokenizer: false })
}

/// As [`locate`], and fetches `tokenizer.json` too, with its config and the chat template if there are any.
pub fn locate_with_tokenizer(model: impl AsRef<Path>) -> Result<PathBuf> {
    locate_files(model.as_ref(), Needs { config: true, tokenizer: true })
}

pub(crate) fn locate_files(model: &Path, needs: Needs) -> Result<PathBuf> {
    in_file(model, || {
        let Some(name) = Name::parse(model)? else { return Ok(model.into()) };
        let mut repository = Repository::new(name)?;
        if let Some(path) = with_cached_weights(&mut repository, needs)? {
            return Ok(path);
        }
        repository.move_to_newest_commit();
        let path = fetch(&mut repository, needs)?;
        // Only now, so that a download that fails leaves the name with the commit that it had.
        repository.save_commit()?;
        Ok(path)
    })
}

/// The model at the commit that the cache knows, if its weights are there. Small files may be added.
fn with_cached_weights(repository: &mut Repository<'_>, needs: Needs) -> Result<Option<PathBuf>> {
    let Some(folder) = repository.folder() else { return Ok(None) };
    if repository.name.quantization.is_some() || !has_safetensors(&folder) {
        let parts = gguf::pick(&repository.cached_listing(), repository.name.quantization).unwrap_or_default();
        let is_whole = parts.iter().all(|part| folder.join(part).is_file());
        return Ok(parts.first().filter(|_| is_whole).map(|first| folder.join(first)));
    }
    match fetch_required(repository, needs) {
        // A later commit may have the file.
        Err(error) if is_not_found(&error) && !repository.is_offline() => return Ok(None),
        result => result?,
    }
    repository.add_if_reachable(needs.extras());
    Ok(Some(folder))
}

fn has_safetensors(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).is_file();
    has(WEIGHTS) || shard_names(&folder.join(INDEX)).is_ok_and(|shards| shards.iter().all(|shard| has(shard)))
}

fn fetch(repository: &mut Repository<'_>, needs: Needs) -> Result<PathBuf> {
    if repository.name.quantization.is_some() {
        let files = repository.listing()?;
        return fetch_gguf(repository, &files);
    }
    let weights = if repository.has(WEIGHTS)? {
        vec![WEIGHTS.into()]
    } else if let Some(index) = repository.get(INDEX)? {
        shard_names(&index)?
    } else {
        return fetch_without_safetensors(repository, needs);
    };
    fetch_required(repository, needs)?;
    needs.extras().try_for_each(|file| repository.get(file).map(drop))?;
    weights.iter().try_for_each(|file| repository.require(file).map(drop))?;
    Ok(repository.folder().expect("a fetched file has a commit"))
}

fn fetch_required(repository: &mut Repository<'_>, needs: Needs) -> Result<()> {
    if needs.config {
        check_type(&repository.require(CONFIG)?)?;
    }
    if needs.tokenizer && (repository.has(TOKENIZER)? || repository.get(crate::files::WORLD_VOCABULARY)?.is_none()) {
        repository.require(TOKENIZER)?;
    }
    Ok(())
}

/// Refuses a model of another kind, before its weights are downloaded.
fn check_type(config: &Path) -> Result<()> {
    if LanguageModel::is_at(config)? { Ok(()) } else { Config::load(config).map(drop) }
}

fn fetch_without_safetensors(repository: &mut Repository<'_>, needs: Needs) -> Result<PathBuf> {
    let files = match repository.listing() {
        // A mirror may serve files and no lists.
        Err(error) if is_not_found(&error) => Vec::new(),
        files => files?,
    };
    if gguf::has_model(&files) {
        return fetch_gguf(repository, &files);
    }
    let Some(config) = repository.get(CONFIG)? else {
        return Err(not_found(format!("no such folder, and the hub has no model of this name with a {WEIGHTS}")));
    };
    if needs.config {
        check_type(&config)?;
    }
    Err(not_found(format!("this model on the hub has no {WEIGHTS}, no shards of one and no GGUF file")))
}

fn fetch_gguf(repository: &mut Repository<'_>, files: &[String]) -> Result<PathBuf> {
    let parts = gguf::pick(files, repository.name.quantization)?;
    let mut paths = parts.iter().map(|part| repository.require(part)).collect::<Result<Vec<_>>>()?;
    // The choice of a name without a type follows from the list, whatever else gets cached later.
    if !files.iter().any(|file| file == WEIGHTS || file == INDEX) {
        repository.save_listing(files)?;
    }
    Ok(paths.swap_remove(0))
}

fn failure(kind: io::ErrorKind, reason: impl Into<String>) -> Error {
    io::Error::new(kind, reason.into()).into()
}

fn not_found(reason: impl Into<String>) -> Error {
    failure(io::ErrorKind::NotFound, reason)
}

fn is_not_found(error: &Error) -> bool {
    matches!(error.root(), Error::Io(error) if error.kind() == io::ErrorKind::NotFound)
}
