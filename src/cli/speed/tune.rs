//! `linattn tune`: searches one size at a time, and keeps the defaults unless fresh runs confirm a gain.

use std::{io::Write, path::PathBuf};

use clap::Args;

use super::{
    progress,
    search::Size,
    shape::{Kind, Shape},
    timing::{Gain, Times},
    workload::Workload,
};
use crate::{
    Engine, Result, Tuning,
    cli::{any_model::AnyModel, args::EngineArgs, info::describe, model_args::ModelArgs, table},
    exec::Sizes,
    files::outputs,
};

const CROSSOVERS: [usize; 7] = [2, 3, 4, 6, 8, 12, 16];
const ROUNDS: u16 = 9;

/// The FLOPs of one sequence through a model, unless its length is given.
const MODEL_FLOPS: usize = 50_000_000_000;

#[derive(Args)]
pub(in crate::cli) struct TuneArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// A shape to tune for, as in `bench`, if there is no model
    #[arg(long, value_name = "SHAPE", default_value = "layer:8x1024x8x64", conflicts_with = "model")]
    shape: Shape,
    /// The length of the model's sequences [default: 64 to 1024, by the size of the model]
    #[arg(long, value_name = "N", requires = "model", value_parser = clap::value_parser!(u16).range(1..))]
    tokens: Option<u16>,
    /// The number of the model's sequences [default: 2, or 1 with one thread]
    #[arg(long, value_name = "N", requires = "model", value_parser = clap::value_parser!(u16).range(1..))]
    batch: Option<u16>,
    /// The tuning file. Its entries for other models, CPUs, back ends and builds are kept
    #[arg(long, value_name = "FILE", default_value = "linattn-tuning.json")]
    output: PathBuf,
    #[command(flatten)]
    engine: EngineArgs,
}

/// The fewest tokens at which the chunked form wins, if that is confirmed to beat the engine's own crossover.
fn find_crossover(engine: &Engine, kind: Kind, head_size: usize) -> Result<usize> {
    let with = |crossover| engine.with_sizes(Sizes { crossover, ..engine.sizes() });
    let workload = |tokens| Workload::of_shape(&Shape { kind, sizes: vec![1, tokens, 4, head_size] });
    let mut found = engine.crossover();
    for tokens in CROSSOVERS {
        let (mut workload, mut forms) =
            (workload(tokens)?, [tokens, tokens + 1].map(|at| (with(at), Times::default())));
        for _ in 0..3 {
            forms.iter_mut().try_for_each(|(engine, times)| times.take_turn(engine, &mut workload))?;
        }
        found = tokens;
        if forms[0].1.median() <= forms[1].1.median() || tokens >= engine.chunk_size() {
            break;
        }
    }
    // The two take different forms at this length.
    let tokens = found.min(engine.crossover()).max(2);
    let wins = found != engine.crossover() && Gain::measure(&mut workload(tokens)?, [engine, &with(found)])?.is_real();
    Ok(if wins { found } else { engine.crossover() })
}

pub(in crate::cli) fn tune(args: &TuneArgs) -> Result<String> {
    let (engine, model) = (args.engine.build()?, AnyModel::from_args(&args.model)?);
    outputs::clean_up_on_interrupt();
    let mut file = outputs::create(&args.output, [])?;
    let replaces_a_file = file.pending().is_some() && args.output.is_file();
    let earlier = replaces_a_file.then(|| Tuning::load(&args.output)).transpose()?;

    let (mut workload, head_size) = match &model {
        Some(model) => {
            let usual = (MODEL_FLOPS / model.flops_per_token()).clamp(64, 1024) as u64;
            let usual = usual.min(model.stack().context_length.unwrap_or(u64::MAX)) as usize;
            let batch = args.batch.map_or(engine.threads().min(2), usize::from);
            let mut workload = Workload::of_model(model, batch, args.tokens.map_or(usual, usize::from))?;
            workload.name = format!("{} of {}", workload.name, describe(model));
            (workload, model.stack().first_mixer().layout().shape.key_dim)
        }
        None => (Workload::of_shape(&args.shape)?, args.shape.sizes.get(3).copied().unwrap_or(64)),
    };
    let before = engine.tuned_for(workload.key).sizes();
    let (engine, progress, mut found) = (engine.with_sizes(before), progress(4), before);
    for size in [Size::BlockSize, Size::ChunkSize] {
        progress.set_message(size.flag());
        found = size.set(found, size.sweep(&engine.with_sizes(found), &mut workload, ROUNDS)?.fastest());
        progress.inc(1);
    }
    progress.set_message("confirming");
    let rival = engine.with_sizes(found);
    let gain = (found != before).then(|| Gain::measure(&mut workload, [&engine, &rival])).transpose()?;
    let winner = if gain.is_some_and(Gain::is_real) { &rival } else { &engine };
    progress.inc(1);
    progress.set_message("crossover");
    let kind = if args.shape.kind == Kind::Gated { Kind::Gated } else { Kind::GatedDelta };
    let after = Sizes { crossover: find_crossover(winner, kind, head_size)?, ..winner.sizes() };

    let text = Tuning::extended_json(earlier, engine.backend(), (&workload.name, workload.key), after);
    file.write(|writer| Ok(writer.write_all(text.as_bytes())?))?;
    outputs::commit(vec![file])?;
    let change = |size: fn(Sizes) -> usize| format!("{} tokens, was {}", size(after), size(before));
    let gain = match gain {
        Some(gain) if gain.is_real() => gain.to_string(),
        Some(gain) => format!("no gain: the best other sizes gave {gain}"),
        None => "no gain: these sizes were already the fastest".into(),
    };
    Ok(table(&[
        ("workload", workload.name),
        ("block", change(|sizes| sizes.block_size)),
        ("chunk", change(|sizes| sizes.chunk_size)),
        ("crossover", change(|sizes| sizes.crossover)),
        ("gain", gain),
        ("use with", format!("--tuning {}", args.output.display())),
    ]))
}
