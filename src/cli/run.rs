//! `linattn run`.

use std::{path::PathBuf, time::Instant};

use clap::Args;

use super::{
    args::{EngineArgs, LoadedModel},
    info::describe,
    model_args::ModelArgs,
    progress_bar, table,
};
use crate::{
    Config, Model, Result,
    arrays::{self, Settings},
};

#[derive(Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// Floats of shape [T, D] or [B, T, D], or token ids, [T] or [B, T] [default: a generated batch]
    #[arg(long, value_name = "X.npy")]
    input: Option<PathBuf>,
    /// Where to write the result, as f32: a row for each token or, if the model pools, for each sequence
    #[arg(long, value_name = "Y.npy")]
    output: Option<PathBuf>,
    /// The real length of each sequence; the rest is padding, and comes out as zeros
    #[arg(long, value_name = "L.npy")]
    lengths: Option<PathBuf>,
    /// Resume the streams in this file, one per sequence
    #[arg(long, value_name = "FILE")]
    state_in: Option<PathBuf>,
    /// Save the streams to this file
    #[arg(long, value_name = "FILE")]
    state_out: Option<PathBuf>,
    /// Name each sequence's stream, so that states are matched by id and not by order: one id a line, or an .npy file
    #[arg(long, value_name = "FILE")]
    stream_ids: Option<PathBuf>,
    /// Leave out of --state-out the saved streams that --stream-ids does not name [default: keep them as they are]
    #[arg(long, requires_all = ["stream_ids", "state_in", "state_out"])]
    drop_absent: bool,
    /// Compare every token with the slow f64 reference, and fail if they differ
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(super) fn run(args: &RunArgs) -> Result<String> {
    let (started, engine) = (Instant::now(), args.engine.build()?);
    let (network, origin) = match LoadedModel::load(&args.model)? {
        Some(model) => (model.network, ""),
        None => (Model::seeded(&Config::new(512, 8), 0)?.network, " (built in, with seeded weights)"),
    };
    let settings = Settings {
        input: args.input.clone(),
        output: args.output.clone(),
        lengths: args.lengths.clone(),
        state_in: args.state_in.clone(),
        state_out: args.state_out.clone(),
        stream_ids: args.stream_ids.clone(),
        drop_absent: args.drop_absent,
        verify: args.verify,
        protected: args.model.files()?.into_iter().chain(args.engine.tuning.clone()).collect(),
    };
    let bar = progress_bar("{wide_bar} {human_pos}/{human_len} tokens, {eta} left", 0);
    let report = arrays::run(&engine, &network, &settings, &|done, all| {
        bar.set_length(all);
        bar.set_position(done);
    })?;

    let (tokens, seconds) = (report.tokens, report.computing.as_secs_f64());
    let rate = if tokens == 0 { 0.0 } else { tokens as f64 / seconds };
    let mut rows = vec![
        ("model", format!("{}{origin}", describe(&network))),
        ("input", format!("{}: {:?}, {tokens} tokens", report.name.display(), report.shape)),
        ("back end", engine.backend().to_string()),
        ("threads", engine.threads().to_string()),
        ("speed", format!("{rate:.0} tokens/s, {:.1} GFLOP/s", rate * network.flops_per_token as f64 / 1e9)),
        (
            "time",
            format!("{:.1} ms in the model, {:.1} ms in all", seconds * 1e3, started.elapsed().as_secs_f64() * 1e3),
        ),
    ];
    rows.extend(report.streams.map(|line| ("streams", line)));
    rows.extend(report.verdict.map(|line| ("verified", line)));
    Ok(table(&rows))
}
