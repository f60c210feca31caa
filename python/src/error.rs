//! The library's errors as Python's.

use std::io;

use linattn::Error;
use pyo3::{exceptions::PyValueError, prelude::*};
use serde::de::{DeserializeOwned, value};

/// An `OSError` of the fitting subclass, or else a `ValueError`, with the library's message.
pub fn raise(error: Error) -> PyErr {
    match error.root() {
        Error::Io(cause) => io::Error::new(cause.kind(), error.to_string()).into(),
        _ => invalid(error.to_string()),
    }
}

pub fn invalid(reason: impl Into<String>) -> PyErr {
    PyValueError::new_err(reason.into())
}

/// For a borrow that failed.
pub fn state_in_use<E>(_: E) -> PyErr {
    invalid("the state is in use by a call that changes it in place")
}

pub fn check_shape(what: &str, found: &[usize], expected: &[usize]) -> PyResult<()> {
    if found != expected {
        return Err(invalid(format!("{what}: expected shape {expected:?}, found {found:?}")));
    }
    Ok(())
}

/// The variant of an enum that `config.json` calls `name`.
pub fn variant<T: DeserializeOwned>(what: &str, name: &str) -> PyResult<T> {
    T::deserialize(value::StrDeserializer::<value::Error>::new(name))
        .map_err(|error| invalid(format!("{what}: {error}")))
}
