//! The error type, and the checks that many modules share.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use crate::Backend;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that fails changes no state, buffer or file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A back end that does not exist, or that this CPU lacks.
    #[error("back end {name:?} is not available on this CPU, which has: {}", available_backends())]
    #[non_exhaustive]
    Backend { name: String },

    /// A setting or argument that makes no sense.
    #[error("{}", Printable(reason))]
    #[non_exhaustive]
    Invalid { reason: String },

    /// A tensor or buffer of the wrong shape.
    #[error("{what}: expected shape {expected:?}, found {found:?}")]
    #[non_exhaustive]
    Shape { what: String, expected: Vec<usize>, found: Vec<usize> },

    /// A size past one of the [`limits`](crate::limits).
    #[error("{what} is {value}, above the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, value: u64, limit: u64 },

    /// A tensor that is needed but absent.
    #[error("tensor {name:?} of shape {expected:?} is missing; {}", Printable(found))]
    #[non_exhaustive]
    MissingTensor { name: String, expected: Vec<usize>, found: String },

    /// Tensors that the config has no use for, so it probably describes another model.
    #[error("the config has no use for {}", list(names))]
    #[non_exhaustive]
    UnusedTensors { names: Vec<String> },

    /// A NaN or an infinity, or a value too large for `f32`.
    #[error("{what} has {value} at position {position:?}; values must be finite as f32")]
    #[non_exhaustive]
    NotFinite { what: String, value: f32, position: Vec<usize> },

    /// A token id that the model lacks. In a batch, its position is `[sequence, token]`.
    #[error("token id {id} at position {position:?} is outside the vocabulary, which has {vocab_size} ids from 0")]
    #[non_exhaustive]
    TokenId { id: i128, position: Vec<usize>, vocab_size: usize },

    /// A stream that would grow past what the model's softmax layers were made for.
    #[error("sequence {sequence} would reach {tokens} tokens, past the model's context length of {limit}")]
    #[non_exhaustive]
    ContextLength { sequence: usize, tokens: u64, limit: u64 },

    /// A state that another model made.
    #[error("the state belongs to a different model: its weights or config differ")]
    #[non_exhaustive]
    ForeignState,

    /// Content that breaks its file format, or has a version that is too new.
    #[error("{}", Printable(reason))]
    #[non_exhaustive]
    Format { reason: String },

    /// A call that was stopped by the engine's [interrupt](crate::EngineBuilder::interrupt).
    #[error("interrupted")]
    Interrupted,

    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] io::Error),

    /// One of the others, in a file. See [`Error::root`].
    #[error("{}: {error}", Printable(&path.to_string_lossy()))]
    #[non_exhaustive]
    File { path: PathBuf, error: Box<Error> },
}

impl Error {
    /// The error without the [`Error::File`] around it.
    pub fn root(&self) -> &Self {
        match self {
            Self::File { error, .. } => error.root(),
            other => other,
        }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid { reason: reason.into() }
    }

    pub(crate) fn format(reason: impl Into<String>) -> Self {
        Self::Format { reason: reason.into() }
    }

    pub(crate) fn shape(what: impl Into<String>, expected: &[usize], found: &[usize]) -> Self {
        Self::Shape { what: what.into(), expected: expected.to_vec(), found: found.to_vec() }
    }
}

/// Text from a file or a name, with the control characters that a terminal would obey escaped.
pub(crate) struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| if c.is_control() { c.escape_debug().fmt(f) } else { c.fmt(f) })
    }
}

fn available_backends() -> String {
    Backend::available().map(Backend::name).collect::<Vec<_>>().join(", ")
}

/// The first few names, quoted.
pub(crate) fn list(names: &[String]) -> String {
    const SHOWN: usize = 4;
    let shown = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
    match names.len() {
        0 => "no tensors".into(),
        1..=SHOWN => shown,
        count => format!("{shown} and {} more", count - SHOWN),
    }
}

/// Runs `work`, and names `path` in any error that does not yet name a file.
pub(crate) fn in_file<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| match error {
        Error::File { .. } => error,
        _ => Error::File { path: path.into(), error: Box::new(error) },
    })
}

/// [`in_file`], if there is a file.
pub(crate) fn in_any_file<T>(path: Option<&Path>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match path {
        Some(path) => in_file(path, work),
        None => work(),
    }
}

/// The number of values in a tensor, unless that overflows.
pub(crate) fn volume(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size))
}

/// Checks that a flat buffer of `len` values holds a tensor of `shape`.
pub(crate) fn check_len(what: &str, len: usize, shape: &[usize]) -> Result<()> {
    if volume(shape) == Some(len) { Ok(()) } else { Err(Error::shape(what, shape, &[len])) }
}

/// The number of rows of `width` in a flat buffer of `len` values.
pub(crate) fn whole_rows(what: &str, len: usize, width: usize) -> Result<usize> {
    check_len(what, len, &[len.div_ceil(width), width]).map(|()| len / width)
}

pub(crate) fn check_eps(what: &str, eps: f32) -> Result<()> {
    if eps.is_finite() && eps >= 0.0 {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} must be finite and not negative, but is {eps}")))
}

/// Checks `values`, which start `offset` values into a tensor of `shape`.
pub(crate) fn check_finite(what: &str, values: &[f32], offset: usize, shape: &[usize]) -> Result<()> {
    // Unlike a search, a fold over everything vectorises.
    if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(());
    }
    let at = values.iter().take_while(|value| value.is_finite()).count();
    let (mut position, mut rest) = (shape.to_vec(), offset + at);
    for axis in position.iter_mut().rev() {
        (*axis, rest) = (rest % *axis, rest / *axis);
    }
    Err(Error::NotFinite { what: what.into(), value: values[at], position })
}

/// Makes `values` this long, or fails if the system has not that much memory.
#[cfg(any(feature = "cli", feature = "text"))]
pub(crate) fn try_resize<T: Clone + Default>(values: &mut Vec<T>, len: usize) -> Result<()> {
    values.try_reserve_exact(len.saturating_sub(values.len())).map_err(io::Error::from)?;
    values.resize(len, T::default());
    Ok(())
}

/// `len` zeros, or an error if the system has not that much memory.
pub(crate) fn try_zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| io::Error::from(io::ErrorKind::OutOfMemory).into())
}
