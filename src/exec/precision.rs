use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// The arithmetic that a model runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `f32` throughout, on the exact values of the weights. It is the default for float weights.
    Exact,
    /// Matrix products may round their inputs to 8-bit blocks or bf16, and cached keys and values take 16 bits.
    /// Recurrent states stay `f32`. It is the default for quantised weights.
    Fast,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Exact { "exact" } else { "fast" })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Exact, Self::Fast].into_iter().find(|known| known.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| Error::invalid(format!("precision {name:?} is not one of: exact, fast")))
    }
}
