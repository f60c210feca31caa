//! The arguments that name a model and say how to load it.

use std::path::PathBuf;

use clap::Args;

use crate::{Loader, Result, files::model_files};

#[derive(Args)]
pub(super) struct ModelArgs {
    /// A model folder, its config.json, a .safetensors file or a Hugging Face name [default: one that is built in]
    model: Option<PathBuf>,
    /// Use this config in place of the model's config.json
    #[arg(long, value_name = "FILE", requires = "model")]
    pub config: Option<PathBuf>,
    /// Take only the tensors whose names start with this
    #[arg(long, value_name = "P", requires = "model")]
    pub prefix: Option<String>,
}

impl ModelArgs {
    #[cfg(feature = "text")]
    pub fn is_given(&self) -> bool {
        self.model.is_some()
    }

    /// Where the model is, once it has been fetched if it is a name on the hub.
    pub fn path(&self) -> Result<Option<PathBuf>> {
        self.path_with_tokenizer(false)
    }

    pub fn path_with_tokenizer(
        &self,
        #[cfg_attr(not(feature = "hub"), expect(unused_variables))] tokenizer: bool,
    ) -> Result<Option<PathBuf>> {
        #[cfg(feature = "hub")]
        if let Some(model) = &self.model {
            let needs = crate::hub::Needs { config: self.config.is_none(), tokenizer };
            return crate::hub::locate_files(model, needs).map(Some);
        }
        Ok(self.model.clone())
    }

    pub fn loader(&self) -> Loader {
        self.config.iter().fold(Loader::new().prefix(self.prefix.as_deref().unwrap_or_default()), Loader::config_file)
    }

    /// The files that the model is read from.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let files = self.path()?.as_deref().map(model_files).transpose()?;
        let tokenizer = files.as_ref().map(|files| files[1].with_file_name("tokenizer.json"));
        Ok(files.into_iter().flatten().chain(tokenizer).chain(self.config.clone()).collect())
    }
}
