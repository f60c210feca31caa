//! `linattn tune`: searches one size at a time, and keeps a default unless another clearly wins.

use std::{
    io::Write,
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::Args;
use indicatif::ProgressBar;

use super::{
    progress,
    shape::{Kind, Shape},
    timing::Times,
    workload::Workload,
};
use crate::{
    Engine, Result, Tuning,
    cli::{any_model::AnyModel, args::EngineArgs, model_args::ModelArgs, outputs, table},
    exec::Sizes,
};

const CHUNK_SIZES: [usize; 6] = [8, 16, 24, 32, 48, 64];
const BLOCK_SIZES: [usize; 6] = [48, 96, 144, 192, 288, 384];
const CROSSOVERS: [usize; 7] = [2, 3, 4, 6, 8, 12, 16];
const ROUNDS: usize = 9;

/// For each of the two searches. The crossover takes three more seconds.
const TIME_PER_SEARCH: Duration = Duration::from_secs(22);

/// How much faster than the default a size must be, to be more than noise.
const CLEAR_GAIN: f64 = 1.02;

/// After two rounds, a size that is this much slower than the best is dropped.
const HOPELESS: f64 = 1.15;

/// The FLOPs of one run of a model: about half a second.
const MODEL_FLOPS: usize = 100_000_000_000;

#[derive(Args)]
pub(in crate::cli) struct TuneArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// A shape to tune for, as in `bench`, if there is no model
    #[arg(long, value_name = "SHAPE", default_value = "layer:8x1024x8x64", conflicts_with = "model")]
    shape: Shape,
    /// The tuning file. Its entries for other CPUs, back ends and builds are kept
    #[arg(long, value_name = "FILE", default_value = "linattn-tuning.json")]
    output: PathBuf,
    #[command(flatten)]
    engine: EngineArgs,
}

struct Search<'a> {
    engine: &'a Engine,
    sizes: Sizes,
    progress: ProgressBar,
}

impl Search<'_> {
    /// Sets one of the sizes, and returns how many times faster that made `workload`.
    fn improve(
        &mut self,
        workload: &mut Workload<'_>,
        size: fn(&mut Sizes) -> &mut usize,
        values: &[usize],
    ) -> Result<f64> {
        let (started, default) = (Instant::now(), *size(&mut self.sizes));
        let others = values.iter().copied().filter(|&value| value != default);
        let mut contenders: Vec<_> =
            [default].into_iter().chain(others).map(|value| (value, Times::default())).collect();
        for round in 0..ROUNDS {
            for (value, times) in contenders.iter_mut().take_while(|_| started.elapsed() < TIME_PER_SEARCH) {
                *size(&mut self.sizes) = *value;
                times.take_turn(&self.engine.with_sizes(self.sizes), workload)?;
            }
            let best = contenders.iter().map(|(_, times)| times.best()).fold(f64::INFINITY, f64::min);
            contenders.retain(|(value, times)| round == 0 || *value == default || times.best() <= best * HOPELESS);
            self.progress.inc(1);
        }
        let gain = |times: &Times| contenders[0].1.median() / times.median();
        let gains =
            contenders.iter().map(|(value, times)| (*value, gain(times))).filter(|&(_, gain)| gain >= CLEAR_GAIN);
        let gain;
        (*size(&mut self.sizes), gain) = gains.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((default, 1.0));
        Ok(gain)
    }

    /// Sets the crossover to the fewest tokens at which the chunked form wins.
    fn find_crossover(&mut self, kind: Kind, head_size: usize) -> Result<()> {
        for tokens in CROSSOVERS {
            let mut workload = Workload::of_shape(&Shape { kind, sizes: vec![1, tokens, 4, head_size] })?;
            let mut forms = [tokens, tokens + 1].map(|crossover| (Sizes { crossover, ..self.sizes }, Times::default()));
            for _ in 0..3 {
                for (sizes, times) in &mut forms {
                    times.take_turn(&self.engine.with_sizes(*sizes), &mut workload)?;
                }
            }
            self.progress.inc(1);
            self.sizes.crossover = tokens;
            if forms[0].1.median() <= forms[1].1.median() || tokens >= self.sizes.chunk_size {
                break;
            }
        }
        Ok(())
    }
}

pub(in crate::cli) fn tune(args: &TuneArgs) -> Result<String> {
    let (engine, model) = (args.engine.build()?, AnyModel::from_args(&args.model)?);
    outputs::clean_up_on_interrupt();
    let mut file = outputs::create(&args.output, [])?;
    let replaces_a_file = file.pending().is_some() && args.output.is_file();
    let earlier = replaces_a_file.then(|| Tuning::load(&args.output)).transpose()?;

    let (mut workload, head_size) = match &model {
        Some(model) => {
            let tokens = (MODEL_FLOPS / model.flops_per_token()).clamp(64, 1024);
            (
                Workload::of_model(model, engine.threads().min(2), tokens)?,
                model.stack().blocks[0].mixer.layout().shape.key_dim,
            )
        }
        None => (Workload::of_shape(&args.shape)?, args.shape.sizes.get(3).copied().unwrap_or(64)),
    };
    let before =
        Sizes { chunk_size: engine.chunk_size(), block_size: engine.block_size(), crossover: engine.crossover() };
    let mut search = Search { engine: &engine, sizes: before, progress: progress(2 * ROUNDS + CROSSOVERS.len()) };
    search.progress.set_message("block size");
    let mut gain = search.improve(&mut workload, |sizes| &mut sizes.block_size, &BLOCK_SIZES)?;
    search.progress.set_message("chunk size");
    gain *= search.improve(&mut workload, |sizes| &mut sizes.chunk_size, &CHUNK_SIZES)?;
    search.progress.set_message("crossover");
    search.find_crossover(if args.shape.kind == Kind::Gated { Kind::Gated } else { Kind::GatedDelta }, head_size)?;

    let after = search.sizes;
    file.write(|writer| Ok(writer.write_all(Tuning::extended_json(earlier, engine.backend(), after).as_bytes())?))?;
    outputs::commit(vec![file])?;
    let change = |size: fn(Sizes) -> usize| format!("{} tokens, was {}", size(after), size(before));
    Ok(table(&[
        ("workload", workload.name),
        ("block", change(|sizes| sizes.block_size)),
        ("chunk", change(|sizes| sizes.chunk_size)),
        ("crossover", change(|sizes| sizes.crossover)),
        ("gain", format!("{:.0}%", (gain - 1.0) * 100.0)),
        ("use with", format!("--tuning {}", args.output.display())),
    ]))
}
