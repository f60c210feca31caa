//! `linattn serve`: joins the crate `linattn-server` to a batcher.

mod backend;
mod worker;

use std::{
    env,
    io::{self, Write},
    net::TcpListener,
    path::PathBuf,
    sync::Arc,
};

use clap::Args;
use linattn_server::Settings;

use super::{
    BuiltIn,
    args::{EngineArgs, up_to},
    model_args::ModelArgs,
    text::TokenizerArgs,
};
use crate::{Error, Result, text::Batcher};

const DEFAULT_CONTEXT: u64 = 32_768;
const MIB: u64 = 1 << 20;

#[derive(Args)]
pub(super) struct ServeArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// Require this key of clients [default: $LINATTN_API_KEY, which other users cannot see as they can an argument]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// What the model is listed as [default: its file's or folder's name]
    #[arg(long)]
    name: Option<String>,
    /// The most tokens in a prompt and its completion [default: the model's context length, up to 32768]
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX as usize))]
    context: Option<usize>,
    /// The most generations that run at once
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = up_to(1024))]
    streams: usize,
    /// The most that wait; further requests get a 503
    #[arg(long, value_name = "N", default_value_t = 256)]
    queue: u16,
    /// The memory for snapshots of prompts; 0 turns the cache off
    #[arg(long, value_name = "MIB", default_value_t = 2048)]
    cache_size: u32,
    /// Also keep snapshots in this folder, so that they outlive a restart
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The disk space for them
    #[arg(long, value_name = "MIB", default_value_t = 16384, requires = "cache_dir")]
    cache_dir_size: u32,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(super) fn serve(args: &ServeArgs, built_in: BuiltIn) -> Result<()> {
    let api_key = args.api_key.clone().or(env::var("LINATTN_API_KEY").ok());
    if api_key.as_ref().is_some_and(String::is_empty) {
        return Err(Error::invalid("the API key is empty"));
    }
    if args.cache_dir.is_some() && args.cache_size == 0 {
        return Err(Error::invalid("--cache-dir needs a --cache-size above 0"));
    }
    // A port that is taken is better found before a long load.
    let refused = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot listen on {}:{}: {error}", args.host, args.port))
    };
    let listener = TcpListener::bind((args.host.as_str(), args.port)).map_err(refused)?;
    let (engine, model) = (args.engine.build()?, args.tokenizer.load(&args.model, built_in)?);
    let longest = model.model().context_length().unwrap_or(u64::MAX);
    let context = args.context.unwrap_or(longest.min(DEFAULT_CONTEXT) as usize);
    crate::limits::at_most("--context", context as u64, longest)?;

    let mut batcher = Batcher::new(&model, &engine).with_max_streams(args.streams);
    if args.cache_size > 0 {
        batcher = batcher.with_cache(u64::from(args.cache_size) * MIB);
    }
    if let Some((cache, folder)) = batcher.cache.as_mut().zip(args.cache_dir.as_ref()) {
        cache.persist(model.model(), folder, u64::from(args.cache_dir_size) * MIB)?;
    }
    let name = args.name.clone().unwrap_or_else(|| args.model.name());
    let banner = format!("serving {name:?} at http://{}/v1", listener.local_addr()?);
    let settings = Settings { name, api_key, context, places: args.streams + usize::from(args.queue) };
    let (backend, worker) = backend::start(model, engine, batcher)?;
    linattn_server::serve(listener, Arc::new(backend), settings, || drop(writeln!(io::stderr(), "{banner}")))?;
    // It writes the last snapshots as it ends.
    worker.join().map_err(|_| Error::invalid("a bug in linattn stopped the model; see above"))
}
