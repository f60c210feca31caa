//! `linattn bench`: places workloads against what the cores can compute and read.

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::{progress, scaling::scaling, search::Size, shape::Shape, sweep::sweep, timing::Times, workload::Workload};
use crate::{
    Engine, Precision, Result,
    cli::{
        any_model::AnyModel,
        args::{EngineArgs, up_to},
        model_args::ModelArgs,
        table,
    },
    exec::cpu_name,
    limits,
};

const USUAL_SHAPES: [&str; 11] = [
    "projection:8192x512x1536",
    "layer:32x256x4x32",
    "layer:8x1024x8x64",
    "layer:1x16384x4x64",
    "layer:1x1x8x64",
    "layer:64x1x8x64",
    "causal:4x2048x8x64",
    "bidirectional:2x4800x8x32",
    "gated:1x2048x8x128",
    "gated_delta:1x2048x16x128",
    "gated_delta:8x1x16x128",
];

/// More than any cache holds.
const MEMORY_BYTES: usize = 1 << 29;

#[derive(Args)]
pub(in crate::cli) struct BenchArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// KIND:BATCHxTOKENSxHEADSxHEAD_SIZE, for layer, causal, bidirectional, gated or gated_delta; or
    /// projection:ROWSxINPUTSxOUTPUTS. May be repeated [default: a usual set, unless there is a model]
    #[arg(long, value_name = "SHAPE")]
    shape: Vec<Shape>,
    /// The length of the sequence that a model reads [default: 1024, or the model's context length if that is less]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..))]
    tokens: Option<u16>,
    /// The number of such sequences
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// Time each usual value of this size, and say which to use
    #[arg(long, value_name = "SIZE")]
    sweep: Option<Size>,
    /// Estimate the speed-up on these numbers of cores, such as 8,32,64
    #[arg(long, value_name = "THREADS", value_delimiter = ',', conflicts_with = "sweep")]
    #[arg(value_parser = up_to(limits::MAX_THREADS))]
    estimate: Vec<usize>,
    /// Turns of at least 50 ms that each measurement gets
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

/// Rates and shares are those of the best turns.
#[derive(Serialize)]
struct Row {
    name: String,
    best_seconds: f64,
    median_seconds: f64,
    gflops: f64,
    fma_peak_gflops: f64,
    share_of_peak: f64,
    gb_per_second: f64,
    /// For as many bytes as the workload touches.
    read_gb_per_second: f64,
    share_of_read_rate: f64,
}

fn measure(engine: &Engine, workload: Workload<'_>, rounds: u16) -> Result<Row> {
    let reading = Workload::reading(workload.bytes.min(MEMORY_BYTES))?;
    let mut contenders = [workload, Workload::fma_peak(engine), reading].map(|workload| (workload, Times::default()));
    for _ in 0..rounds {
        contenders.iter_mut().try_for_each(|(workload, times)| times.take_turn(engine, workload))?;
    }
    let [gflops, fma_peak_gflops, _] =
        contenders.each_ref().map(|(work, times)| work.flops as f64 / times.best() / 1e9);
    let [gb_per_second, _, read_gb_per_second] =
        contenders.each_ref().map(|(work, times)| work.bytes as f64 / times.best() / 1e9);
    let [(Workload { name, .. }, times), ..] = contenders;
    Ok(Row {
        name,
        best_seconds: times.best(),
        median_seconds: times.median(),
        gflops,
        fma_peak_gflops,
        share_of_peak: gflops / fma_peak_gflops,
        gb_per_second,
        read_gb_per_second,
        share_of_read_rate: gb_per_second / read_gb_per_second,
    })
}

pub(in crate::cli) fn bench(args: &BenchArgs) -> Result<String> {
    let (engine, model) = (args.engine.build()?, AnyModel::from_args(&args.model)?);
    let usual = if args.sweep.is_some() { &USUAL_SHAPES[2..3] } else { &USUAL_SHAPES };
    let usual: Vec<_> = usual.iter().map(|shape| shape.parse().expect("a valid shape")).collect();
    let shapes = if args.shape.is_empty() && model.is_none() { &usual } else { &args.shape };
    let tokens = |model: &AnyModel| {
        args.tokens.map_or(model.stack().context_length.unwrap_or(1024).min(1024) as usize, usize::from)
    };
    let mut batches: Vec<_> = model.iter().map(|model| (model, args.batch.into(), tokens(model))).collect();
    if let Some(model) = model.as_ref().filter(|model| !model.stack().is_bidirectional() && args.sweep.is_none()) {
        batches.extend([(model, 1, 1), (model, 64, 1)]);
    }

    let (progress, mut rows, mut sections) = (progress(batches.len() + shapes.len() + 1), Vec::new(), Vec::new());
    let of_model = batches.into_iter().map(|(model, sequences, tokens)| Workload::of_model(model, sequences, tokens));
    for workload in of_model.chain(shapes.iter().map(Workload::of_shape)) {
        let mut workload = workload?;
        progress.set_message(workload.name.clone());
        match args.sweep {
            Some(size) => sections.push(sweep(&engine, &mut workload, size, args.rounds)?),
            None if args.estimate.is_empty() => rows.push(measure(&engine, workload, args.rounds)?),
            None => sections.push(scaling(&engine, &mut workload, &args.estimate, args.rounds)?),
        }
        progress.inc(1);
    }
    if rows.is_empty() {
        let (texts, workloads): (Vec<_>, Vec<_>) = sections.into_iter().map(|own| (own.text, own.json)).unzip();
        return Ok(if args.json { format!("{:#}", json!({"workloads": workloads})) } else { texts.join("\n\n") });
    }
    progress.set_message("memory");
    let (mut reading, mut times) = (Workload::reading(MEMORY_BYTES)?, Times::default());
    (0..args.rounds).try_for_each(|_| times.take_turn(&engine, &mut reading))?;
    let memory = MEMORY_BYTES as f64 / times.best() / 1e9;
    // The hardware's limit is the best that it did at any time, not what it did in a slow spell.
    let peak = rows.iter().map(|row| row.fma_peak_gflops).fold(0.0, f64::max);
    rows.iter_mut().for_each(|row| (row.fma_peak_gflops, row.share_of_peak) = (peak, row.gflops / peak));

    if args.json {
        let report = json!({
            "cpu": cpu_name(),
            "backend": engine.backend().name(),
            "threads": engine.threads(),
            "fma_peak_gflops": peak,
            "memory_gb_per_second": memory,
            "workloads": rows,
        });
        return Ok(format!("{report:#}"));
    }
    let machine = table(&[
        ("cpu", cpu_name()),
        ("back end", engine.backend().to_string()),
        ("threads", engine.threads().to_string()),
        ("FMA peak", format!("{peak:.0} GFLOP/s")),
        ("memory", format!("{memory:.1} GB/s, reading")),
    ]);
    let header = format!("{:<28}   best ms median ms GFLOP/s of peak    GB/s of read rate", "workload");
    let lines = rows.iter().map(|row| {
        let [best, median] = [row.best_seconds, row.median_seconds].map(|seconds| seconds * 1e3);
        let [of_peak, of_reads] = [row.share_of_peak, row.share_of_read_rate].map(|share| share * 100.0);
        let Row { name, gflops, gb_per_second, .. } = row;
        format!("{name:<28}{best:10.3}{median:10.3}{gflops:8.1}{of_peak:7.0}%{gb_per_second:8.1}{of_reads:12.0}%")
    });
    let is_fast = model.is_some_and(|model| model.stack().weights.precision == Precision::Fast);
    let note = is_fast.then(|| "\nThe peak is that of f32, which this model's rounded products can pass.".into());
    Ok([machine, String::new(), header].into_iter().chain(lines).chain(note).collect::<Vec<_>>().join("\n"))
}
