//! The hub's errors are I/O errors, whose kind tells a program what went wrong.

use std::io;

use crate::Error;

pub(super) fn failure(kind: io::ErrorKind, reason: impl Into<String>) -> Error {
    io::Error::new(kind, reason.into()).into()
}

pub(super) fn not_found(reason: impl Into<String>) -> Error {
    failure(io::ErrorKind::NotFound, reason)
}

pub(super) fn is_not_found(error: &Error) -> bool {
    matches!(error.root(), Error::Io(error) if error.kind() == io::ErrorKind::NotFound)
}
