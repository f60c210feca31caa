//! The arguments of `run` and `info`, and those that set up the engine for every command.

use std::{io, path::PathBuf};

use clap::{
    Args,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};
use rayon::ThreadPoolBuilder;

use super::model_args::ModelArgs;
use crate::{Backend, Engine, Result, Tuning, limits};

#[derive(Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Floats of shape [T, D] or [B, T, D], or token ids, [T] or [B, T] [default: a generated batch]
    #[arg(long, value_name = "X.npy")]
    pub input: Option<PathBuf>,
    /// Where to write the result, as f32: a row for each token or, if the model pools, for each sequence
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
    /// Name each sequence's stream, so that states are matched by id and not by order: one id a line, or an .npy file
    #[arg(long, value_name = "FILE")]
    pub stream_ids: Option<PathBuf>,
    /// Leave out of --state-out the saved streams that --stream-ids does not name [default: keep them as they are]
    #[arg(long, requires_all = ["stream_ids", "state_in", "state_out"])]
    pub drop_absent: bool,
    /// Compare every token with the slow f64 reference, and fail if they differ
    #[arg(long)]
    pub verify: bool,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args)]
pub(super) struct InfoArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[cfg(feature = "text")]
    #[command(flatten)]
    pub tokenizer: super::text::TokenizerArgs,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineArgs,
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
        if let Some(tokens) = self.block_size {
            builder = builder.block_size(tokens);
        }
        if let Some(path) = &self.tuning {
            builder = builder.tuning(Tuning::load(path)?);
        }
        let engine = builder.build()?;
        if self.threads.is_none() {
            // Left to start by itself, rayon's pool would panic if the system refused a thread.
            let refused = |error| io::Error::other(format!("cannot start the threads, so ask for fewer: {error}"));
            ThreadPoolBuilder::new().build_global().map_err(refused)?;
        }
        Ok(engine)
    }
}
