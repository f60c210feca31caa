//! The `linattn` program.

mod args;
mod bench;
mod info;
mod model_args;
mod process;
mod run;
#[cfg(feature = "serve")]
mod serve;
#[cfg(feature = "text")]
mod text;
mod tune;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Error, files::outputs};

/// Fast linear attention on the CPU.
#[derive(Parser)]
#[command(name = "linattn", version)]
enum Command {
    /// Run a batch through a model.
    Run(run::RunArgs),
    /// Show the back ends, caches, threads and build, and optionally a model.
    Info(info::InfoArgs),
    /// Give each record of a file the likeliest of some labels.
    #[cfg(feature = "text")]
    Classify(text::ClassifyArgs),
    /// Give the log-likelihood and perplexity of each record of a file.
    #[cfg(feature = "text")]
    Score(text::ScoreArgs),
    /// Write a vector for each record of a file.
    #[cfg(feature = "text")]
    Embed(text::EmbedArgs),
    /// Continue a prompt, or each record of a file.
    #[cfg(feature = "text")]
    Generate(Box<text::GenerateArgs>),
    /// Answer a file of requests of OpenAI's Batch API.
    #[cfg(feature = "api")]
    Batch(text::BatchArgs),
    /// Talk with a model.
    #[cfg(feature = "text")]
    Chat(text::ChatArgs),
    /// Answer OpenAI's HTTP API.
    #[cfg(feature = "serve")]
    Serve(serve::ServeArgs),
    /// Measure the FMA peak and the memory's read rate, and place shapes or a model against them.
    Bench(bench::BenchArgs),
    /// Search the chunk size, the block size and the crossover, and write them to a tuning file.
    Tune(tune::TuneArgs),
}

/// The config, the weights and the tokenizer of the model that `score` and `generate` use by default.
type BuiltIn = (&'static str, &'static [u8], &'static str);

/// Exits with 0 on success, 1 on an error, 2 on bad usage and 130 when interrupted.
pub fn main(#[cfg_attr(not(feature = "text"), expect(unused_variables))] built_in: BuiltIn) -> ExitCode {
    outputs::survive_file_size_limit();
    process::fit_address_space();
    let print = |report: String| Ok(writeln!(outputs::report_writer(), "{report}")?);
    let result = match Command::parse() {
        Command::Run(args) => run::run(&args).and_then(print),
        Command::Info(args) => info::info(&args).and_then(print),
        #[cfg(feature = "text")]
        Command::Classify(args) => text::classify(&args, built_in),
        #[cfg(feature = "text")]
        Command::Score(args) => text::score(&args, built_in),
        #[cfg(feature = "text")]
        Command::Embed(args) => text::embed(&args, built_in),
        #[cfg(feature = "text")]
        Command::Generate(args) => text::generate(&args, built_in),
        #[cfg(feature = "api")]
        Command::Batch(args) => text::batch(&args, built_in),
        #[cfg(feature = "text")]
        Command::Chat(args) => text::chat(&args, built_in),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::serve(&args, built_in),
        Command::Bench(args) => bench::bench(&args).and_then(print),
        Command::Tune(args) => tune::tune(&args).and_then(print),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            writeln!(io::stderr(), "error: the output's pipe was closed before all of it was written").ok();
            ExitCode::FAILURE
        }
        Err(error) => {
            writeln!(io::stderr(), "error: {error}").ok();
            ExitCode::FAILURE
        }
    }
}

/// It is drawn on a terminal only, and is cleared when it is dropped.
fn progress_bar(template: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Lays out a report of one labelled fact a line.
fn table(rows: &[(&str, String)]) -> String {
    rows.iter().map(|(label, fact)| format!("{label:<10} {fact}")).collect::<Vec<_>>().join("\n")
}
