//! The arguments that name a model and say how to load it.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{LanguageModel, Loader, Precision, Quantization, Result, model::model_files, weights::Progress};

/// A load that is over sooner shows no progress.
const QUIET_LOAD: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(super) struct ModelArgs {
    /// A model folder, its config.json, a .safetensors or .gguf file, or a Hugging Face name [default: one that is built in]
    model: Option<PathBuf>,
    /// Use this config in place of the model's config.json
    #[arg(long, value_name = "FILE", requires = "model")]
    pub config: Option<PathBuf>,
    /// Take only the tensors whose names start with this
    #[arg(long, value_name = "P", requires = "model")]
    pub prefix: Option<String>,
    /// exact: f32 throughout. fast: products may round their inputs [default: fast for quantised weights, else exact]
    #[arg(long, value_name = "exact|fast", requires = "model")]
    precision: Option<Precision>,
    /// Round a float model's matrices as it loads: q8_0, q5_1, q5_0, q4_1 or q4_0
    #[arg(long, value_name = "TYPE", requires = "model")]
    quantize: Option<Quantization>,
    /// Where the model is with its tokenizer, so that the hub is asked once.
    #[cfg(feature = "hub")]
    #[arg(skip)]
    located: std::sync::OnceLock<PathBuf>,
}

impl ModelArgs {
    #[cfg(feature = "text")]
    pub fn is_given(&self) -> bool {
        self.model.is_some()
    }

    /// Whether it is no file and has spaces, which a name on the hub cannot have.
    #[cfg(feature = "text")]
    pub fn looks_like_text(&self) -> bool {
        self.model
            .as_ref()
            .is_some_and(|model| !model.exists() && model.iter().count() == 1 && model.to_string_lossy().contains(' '))
    }

    /// Without the folders that it lies in.
    #[cfg(feature = "serve")]
    pub fn name(&self) -> String {
        let Some(model) = &self.model else { return "kjv-bytes".into() };
        let local = std::path::absolute(model).ok().filter(|path| path.exists());
        local.as_deref().and_then(|path| path.file_name()).unwrap_or(model.as_os_str()).to_string_lossy().into()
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
            let path = self.located.get().cloned().map_or_else(|| crate::hub::locate_files(model, needs), Ok)?;
            return Ok(Some(if tokenizer { self.located.get_or_init(|| path).clone() } else { path }));
        }
        Ok(self.model.clone())
    }

    pub fn loader(&self) -> Loader {
        let loader = Loader::new().prefix(self.prefix.as_deref().unwrap_or_default());
        let mut loader = self.config.iter().fold(loader, Loader::config_file);
        (loader.options.precision, loader.options.quantize) = (self.precision, self.quantize);
        loader.options.progress = Some(progress_bar());
        loader
    }

    /// The files that the model is read from.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let files = self.path()?.as_deref().map(model_files).transpose()?;
        Ok(files.into_iter().flatten().chain(self.config.clone()).collect())
    }
}

/// It is drawn on a terminal only, and is cleared when the loader is dropped.
fn progress_bar() -> Progress {
    let style = ProgressStyle::with_template("loading {wide_bar} {percent}%, {eta} left").expect("a valid template");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    Progress(Arc::new(move |done, total| {
        if bar.elapsed() > QUIET_LOAD {
            bar.set_length(total);
            bar.set_position(done);
        }
    }))
}

pub(super) fn show_warnings(model: &LanguageModel) {
    // A closed standard error is no reason to stop.
    model.warnings().iter().for_each(|warning| drop(writeln!(io::stderr(), "warning: {warning}")));
}
