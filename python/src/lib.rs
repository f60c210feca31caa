//! The native module of the Python package. It sees only NumPy arrays: `python/linattn` has the
//! public interface, and `_linattn.pyi` there describes this module.

mod abandon;
mod arrays;
mod chat;
mod engine;
mod error;
mod jobs;
mod model;
mod operators;
mod outputs;
mod program;
mod text;

use pyo3::prelude::*;

// The GIL is what keeps a fork from finding the engine's lock held.
#[pymodule(gil_used = true)]
mod _linattn {
    #[pymodule_export]
    use crate::{
        chat::chat,
        engine::{backend, backends, get_num_threads, set_backend, set_num_threads, set_tuning},
        jobs::Job,
        model::{Model, State},
        operators::{LinearStates, gated_attention, linear_attention, norm},
        program::run_program,
        text::{Generation, TextModel, locate, pin},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
