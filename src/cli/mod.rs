//! The `linattn` program.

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
    let report = match Command::parse() {
        Command::Run(args) => run::run(&args),
        Command::Info(args) => info::info(&args),
    };
    match report.and_then(|report| Ok(writeln!(io::stdout(), "{report}")?)) {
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
