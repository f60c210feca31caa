//! The arguments that set up the engine for every command.

use std::path::PathBuf;

use clap::{
    Args,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};

use super::model_args::{ModelArgs, show_warnings};
pub(super) use crate::model::LoadedModel;
use crate::{Backend, Engine, Result, Tuning, limits};

#[derive(Args)]
pub(super) struct EngineArgs {
    /// Force a back end [default: $LINATTN_BACKEND, or the fastest that the CPU has]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = backend())]
    backend: Option<Backend>,
    /// Threads to use [default: $RAYON_NUM_THREADS, or one per physical core]
    #[arg(long, value_name = "N", value_parser = up_to(limits::MAX_THREADS))]
    threads: Option<usize>,
    /// Tokens per chunk of causal attention [default: 16]
    #[arg(long, value_name = "N", value_parser = up_to(limits::MAX_CHUNK_SIZE))]
    chunk_size: Option<usize>,
    /// Tokens that a thread takes through a model together [default: by the size of the cache]
    #[arg(long, value_name = "N", value_parser = up_to(limits::MAX_BLOCK_SIZE))]
    block_size: Option<usize>,
    /// Use the sizes that `linattn tune` wrote to this file
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
}

fn backend() -> impl TypedValueParser<Value = Backend> {
    let names = PossibleValuesParser::new(Backend::ALL.iter().map(|backend| backend.name()));
    names.try_map(|name| Backend::from_name(&name).ok_or("unknown back end"))
}

pub(super) fn up_to(limit: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit as u64)
}

impl EngineArgs {
    pub fn build(&self) -> Result<Engine> {
        let mut builder = Engine::builder().threads(self.threads.map_or_else(Engine::default_threads, Ok)?);
        if let Some(backend) = self.backend {
            builder = builder.backend(backend);
        }
        if let Some(tokens) = self.chunk_size {
            builder = builder.chunk_size(tokens);
        }
        if let Some(tokens) = self.block_size {
            builder = builder.block_size(tokens);
        }
        if let Some(path) = &self.tuning {
            builder = builder.tuning(Tuning::load(path)?);
        }
        builder.build()
    }
}

impl LoadedModel {
    /// The one that `args` name, if they name one.
    pub(super) fn load(args: &ModelArgs) -> Result<Option<Self>> {
        let (Some(path), loader) = (args.path()?, args.loader()) else { return Ok(None) };
        // If the config cannot be read, the loader says why, or finds a likelier cause.
        if !loader.is_language_model(&path).unwrap_or(false) {
            return Ok(Some(loader.load(path)?.into()));
        }
        Ok(Some(loader.load_language_model(path).inspect(show_warnings)?.into()))
    }
}
