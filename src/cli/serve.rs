//! `linattn serve`.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
};

use clap::Args;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use super::{
    args::{EngineArgs, up_to},
    model_args::ModelArgs,
    text::{DraftArgs, TokenizerArgs},
};
use crate::{
    Error, Result,
    api::Service,
    serve::{Access, Server, parse_origin},
    text::Batcher,
};

const DEFAULT_CONTEXT: u64 = 32_768;
const LOG_BACKLOG_LINES: usize = 4096;
const MIB: u64 = 1 << 20;

#[derive(Args)]
pub(super) struct ServeArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// The address to listen on; 0.0.0.0 lets other machines in, and needs a key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// Require this key of clients [default: $LINATTN_API_KEY, which other users cannot see as they can an argument]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Let other machines in without a key
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// Let web pages from this origin, such as http://localhost:3000, use the server. May be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    allow_origin: Vec<String>,
    /// Without a key, also answer requests that call the server by this name. May be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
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
    drafts: DraftArgs,
    /// Log no line for each request
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(super) fn serve(args: &ServeArgs) -> Result<()> {
    let key = match (&args.api_key, env::var("LINATTN_API_KEY")) {
        (None, Err(env::VarError::NotUnicode(_))) => {
            return Err(Error::invalid("the key in LINATTN_API_KEY is not UTF-8"));
        }
        (given, from_environment) => given.clone().or(from_environment.ok()),
    };
    let access = Access::new(key, args.no_api_key, args.allow_origin.clone(), args.allow_host.clone())?;
    if args.cache_dir.is_some() && args.cache_size == 0 {
        return Err(Error::invalid("--cache-dir needs a --cache-size above 0"));
    }
    let server = Server::bind(&args.host, args.port, access)?;
    let (engine, model) = (args.engine.build()?, args.tokenizer.load(&args.model)?.with_draft(args.drafts.draft));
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
    let banner = format!("serving {name:?} at http://{}/v1", server.address()?);
    let ready = || drop(writeln!(io::stderr(), "{banner}"));
    let _flush_at_the_end = (!args.quiet).then(start_log);
    server.run(Service::new(model, name, context), batcher, args.queue.into(), ready)
}

/// A thread of its own writes the log, and drops lines if stderr takes none, so that no request waits for it.
fn start_log() -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(LOG_BACKLOG_LINES).finish(io::stderr());
    tracing_subscriber::fmt().with_target(false).log_internal_errors(false).with_writer(writer).init();
    guard
}
