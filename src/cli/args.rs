use std::path::PathBuf;

use clap::{
    Args, Parser,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};

use super::speed::{BenchArgs, TuneArgs};
use crate::{Backend, Engine, Loader, Result, Tuning, files::model_files, limits};

/// Fast linear attention on the CPU.
#[derive(Parser)]
#[command(name = "linattn", version)]
pub(super) enum Command {
    /// Run a batch through a model.
    Run(RunArgs),
    /// Show the back ends, caches, threads and build, and optionally a model.
    Info(InfoArgs),
    /// Print the log-likelihood and perplexity of each line of a file.
    #[cfg(feature = "text")]
    Score(super::text::ScoreArgs),
    /// Continue a prompt.
    #[cfg(feature = "text")]
    Generate(super::text::GenerateArgs),
    /// Measure the FMA peak and the memory's read rate, and place shapes or a model against them.
    Bench(BenchArgs),
    /// Search the chunk size, the block size and the crossover, and write them to a tuning file.
    Tune(TuneArgs),
}

#[derive(Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Floats of shape [T, D] or [B, T, D], or a language model's token ids, [T] or [B, T] [default: a generated batch]
    #[arg(long, value_name = "X.npy")]
    pub input: Option<PathBuf>,
    /// Where to write the result, as f32: in the input's shape, or a language model's logits
    #[arg(long, value_name = "Y.npy")]
    pub output: Option<PathBuf>,
    /// The real length of each sequence; the rest is padding, and comes out as zeros
    #[arg(long, value_name = "L.npy")]
    pub lengths: Option<PathBuf>,
    /// Resume the streams in this file, one per sequence
    #[arg(long, value_name = "FILE")]
    pub state_in: Option<PathBuf>,
    /// Save the streams to this file
    #[arg(long, value_name = "FILE")]
    pub state_out: Option<PathBuf>,
    /// Compare every token with the slow f64 reference, and fail if they differ
    #[arg(long)]
    pub verify: bool,
    #[command(flatten)]
    pub engine: EngineArgs,
}

impl RunArgs {
    pub fn writes_to_stdout(&self) -> bool {
        self.output.iter().chain(&self.state_out).any(|path| path.as_os_str() == "/dev/stdout")
    }
}

#[derive(Args)]
pub(super) struct InfoArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineArgs,
}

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
            let needs = crate::text::Needs { config: self.config.is_none(), tokenizer };
            return crate::text::locate_files(model, needs).map(Some);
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

#[derive(Args)]
pub(super) struct EngineArgs {
    /// Force a back end [default: $LINATTN_BACKEND, or the fastest that the CPU has]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = backend())]
    backend: Option<Backend>,
    /// Threads to use [default: one per core]
    #[arg(long, value_name = "N", value_parser = up_to(limits::MAX_THREADS))]
    threads: Option<usize>,
    /// Tokens per chunk of causal attention [default: 16]
    #[arg(long, value_name = "N", value_parser = up_to(limits::MAX_CHUNK_SIZE))]
    chunk_size: Option<usize>,
    /// Use the sizes that `linattn tune` wrote to this file
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
}

fn backend() -> impl TypedValueParser<Value = Backend> {
    let names = PossibleValuesParser::new(Backend::ALL.iter().map(|backend| backend.name()));
    names.try_map(|name| Backend::from_name(&name).ok_or("unknown back end"))
}

fn up_to(limit: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit as u64)
}

impl EngineArgs {
    pub fn build(&self) -> Result<Engine> {
        let mut builder = Engine::builder();
        if let Some(backend) = self.backend {
            builder = builder.backend(backend);
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        if let Some(tokens) = self.chunk_size {
            builder = builder.chunk_size(tokens);
        }
        if let Some(path) = &self.tuning {
            builder = builder.tuning(Tuning::load(path)?);
        }
        builder.build()
    }
}
