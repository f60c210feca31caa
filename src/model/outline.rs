//! A model whose weights have not been downloaded. It is built as if each were there, which reads none and touches no
//! memory for them, and so shows whether it will run.

use std::path::PathBuf;

use super::{LanguageModel, LoadedModel, Loader, Model, loader::read_config};
use crate::{
    Config, Result, Tensors,
    arch::LanguageConfig,
    weights::{adapter::Adapter, gguf::Metadata},
};

pub(crate) struct Outline {
    /// From the headers of its files.
    pub tensors: Tensors,
    pub form: Form,
    /// The size of the files that are still to come.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub download_bytes: u64,
}

pub(crate) enum Form {
    Gguf(Metadata),
    Folder { config: PathBuf, adapter: Option<PathBuf> },
}

impl Loader {
    /// Fails as loading would, unless the values of weights are the cause. The results of such a model mean nothing.
    pub(crate) fn load_outline(&self, outline: &mut Outline) -> Result<LoadedModel> {
        let Outline { tensors, form, .. } = outline;
        let config = match form {
            Form::Gguf(metadata) => self.gguf_config(metadata, tensors)?,
            Form::Folder { config, adapter } => {
                let config = self.config_file.as_ref().unwrap_or(config);
                let adapter = adapter.as_deref().map(Adapter::open).transpose()?;
                if !read_config(config, LanguageConfig::has_known_type)? {
                    adapter.into_iter().try_for_each(|adapter| adapter.apply(tensors, None))?;
                    return Ok(Model::build(&Config::load(config)?, tensors, &self.options, None)?.into());
                }
                let mut config = read_config(config, LanguageConfig::from_json)?;
                config.prepare(tensors, adapter).map(|()| config)?
            }
        };
        Ok(LanguageModel::new(config.build(tensors, &self.options)?).into())
    }
}
