//! The native module of the Python package. It sees only NumPy arrays: `python/linattn` has the
//! public interface, and `_linattn.pyi` there describes this module.

mod arrays;
mod engine;
mod error;
mod model;
mod operators;

use pyo3::prelude::*;

// The GIL is what keeps a fork from finding the engine's lock held.
#[pymodule(gil_used = true)]
mod _linattn {
    #[pymodule_export]
    use crate::{
        engine::{backend, backends, get_num_threads, set_backend, set_num_threads},
        model::{Model, State},
        operators::{LinearStates, gated_attention, linear_attention, norm},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
