//! The `linattn` program, which shares the module's engine.

use std::{ffi::OsString, panic::catch_unwind};

use pyo3::prelude::*;

/// That of a Rust program that has panicked.
const PANIC_STATUS: u8 = 101;

/// Gives the exit status. The program takes over the process's signals, and may end the process itself.
#[pyfunction]
pub fn run_program(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| catch_unwind(|| linattn::__cli_main(arguments)).unwrap_or(PANIC_STATUS))
}
