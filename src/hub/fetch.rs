//! Which of a repository's files make up a model.

use std::path::{Path, PathBuf};

use super::{
    error::{is_not_found, not_found},
    gguf,
    name::is_relative_path,
    repository::Repository,
};
use crate::{
    Config, Result, Tensors,
    arch::LanguageConfig,
    error::in_file,
    files::WORLD_VOCABULARY,
    weights::{
        LoadOptions,
        adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig},
        folder::{CONFIG, INDEX, WEIGHTS},
        gguf::Metadata,
        modules::{self, MODULES},
        room, shard_names,
    },
};

const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_EXTRAS: [&str; 3] = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// Fails if a GGUF file's tokenizer cannot be used.
pub(crate) type CheckTokenizer = fn(&Metadata) -> Result<()>;

/// The files that are wanted besides the weights. A GGUF file has them all inside it.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub config: bool,
    pub tokenizer: Option<CheckTokenizer>,
}

impl Needs {
    pub const MODEL: Self = Self { config: true, tokenizer: None };
}

/// The model's folder, or the first part of its GGUF file. What its small files rule out is refused before its weights.
///
/// A file that a model may lack comes before the one that it accompanies. So a cache that has the weights, or the
/// tokenizer, has all that goes with them, even if the download was interrupted and the hub is then out of reach.
pub(super) fn fetch(repository: &mut Repository<'_>, needs: Needs) -> Result<PathBuf> {
    if repository.name.quantization.is_some() {
        let files = repository.listing()?;
        return fetch_gguf(repository, &files, needs);
    }
    let mut weights = match repository.has(WEIGHTS)? {
        true => vec![WEIGHTS.into()],
        false => repository.get(INDEX)?.map_or(Ok(Vec::new()), |index| shard_names(&index))?,
    };
    let has_base = !weights.is_empty();
    if let Some(config) = repository.get(ADAPTER_CONFIG)? {
        AdapterConfig::load(&config)?;
        weights.insert(0, ADAPTER_WEIGHTS.into());
    } else if !has_base {
        return fetch_without_safetensors(repository, needs);
    }
    if needs.config && has_base {
        check_config(&repository.require(CONFIG)?)?;
    }
    repository.get(GENERATION_CONFIG)?;
    // An embedding model's few small files come even without the tokenizer, which may be named apart.
    if let Some(list) = repository.get(MODULES)? {
        let mut files = modules::files(&list).into_iter().filter(|file| is_relative_path(file));
        files.try_for_each(|file| repository.get(&file).map(drop))?;
    }
    if needs.tokenizer.is_some() {
        TOKENIZER_EXTRAS.iter().try_for_each(|file| repository.get(file).map(drop))?;
        if repository.has(TOKENIZER)? || (repository.get(WORLD_VOCABULARY)?.is_none() && has_base) {
            repository.require(TOKENIZER)?;
        }
    }
    weights.iter().try_for_each(|file| repository.require(file).map(drop))?;
    Ok(repository.folder().expect("a fetched file has a commit"))
}

/// Whether a folder has a tokenizer of its own.
pub(super) fn has_tokenizer(folder: &Path) -> bool {
    [TOKENIZER, WORLD_VOCABULARY].iter().any(|file| folder.join(file).exists())
}

fn check_config(path: &Path) -> Result<()> {
    in_file(path, || match room::read_config(path)? {
        text if LanguageConfig::has_known_type(&text)? => LanguageConfig::from_json(&text).map(drop),
        text => Config::from_json(&text).map(drop),
    })
}

fn fetch_without_safetensors(repository: &mut Repository<'_>, needs: Needs) -> Result<PathBuf> {
    let files = match repository.listing() {
        // A mirror may serve files and no lists.
        Err(error) if is_not_found(&error) => Vec::new(),
        files => files?,
    };
    if gguf::has_model(&files) && !files.iter().any(|file| file == WEIGHTS || file == INDEX) {
        return fetch_gguf(repository, &files, needs);
    }
    let Some(config) = repository.get(CONFIG)? else {
        return Err(not_found(format!("no such folder, and the hub has no model of this name with a {WEIGHTS}")));
    };
    if needs.config {
        check_config(&config)?;
    }
    Err(not_found(format!("this model on the hub has no {WEIGHTS}, no shards of one and no GGUF file")))
}

fn fetch_gguf(repository: &mut Repository<'_>, files: &[String], needs: Needs) -> Result<PathBuf> {
    let parts = gguf::pick(files, repository.name.quantization)?;
    if let Some(headers) =
        parts.iter().map(|part| repository.header_to_download(part)).collect::<Result<Option<Vec<_>>>>()?
    {
        // The model is built as if every weight were there, which reads none and touches no memory for them.
        let tensors = Tensors::absent(headers.iter().flat_map(|header| header.tensors.iter().cloned()));
        LanguageConfig::from_gguf(&headers[0].metadata, &tensors)?.build(&tensors, &LoadOptions::default())?;
        needs.tokenizer.iter().try_for_each(|check| check(&headers[0].metadata))?;
    }
    let mut paths = parts.iter().map(|part| repository.require(part)).collect::<Result<Vec<_>>>()?;
    Ok(paths.swap_remove(0))
}
