//! The `linattn` program.

mod any_model;
mod args;
mod caches;
mod info;
mod input;
mod npy;
mod outputs;
mod run;
mod verify;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use args::Command;
use clap::Parser;

use crate::Error;

/// Exits with 0 on success, 1 on an error, 2 on bad usage and 130 when interrupted.
pub fn main() -> ExitCode {
    let (report, to): (_, &mut dyn Write) = match Command::parse() {
        Command::Run(args) if args.writes_to_stdout() => (run::run(&args), &mut io::stderr()),
        Command::Run(args) => (run::run(&args), &mut io::stdout()),
        Command::Info(args) => (info::info(&args), &mut io::stdout()),
    };
    match report.and_then(|report| Ok(writeln!(to, "{report}")?)) {
        Ok(()) => ExitCode::SUCCESS,
        // The work is done, and whoever read the report has seen enough of it.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(io::stderr(), "error: {error}").ok();
            ExitCode::FAILURE
        }
    }
}

/// Lays out a report of one labelled fact a line.
fn table(rows: &[(&str, String)]) -> String {
    rows.iter().map(|(label, fact)| format!("{label:<10} {fact}")).collect::<Vec<_>>().join("\n")
}
