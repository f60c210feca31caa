use std::{fmt, str::FromStr};

use linattn_kernels::Storage;

use crate::{Error, Result};

/// A type that a float model's matrices can be rounded to as it loads. Each is llama.cpp's type of that name:
/// blocks of 32 weights that share a scale and, in the `_1` types, an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight.
    Q8_0,
    /// 6 bits a weight.
    Q5_1,
    /// 5.5 bits a weight.
    Q5_0,
    /// 5 bits a weight.
    Q4_1,
    /// 4.5 bits a weight.
    Q4_0,
}

impl Quantization {
    const ALL: [Self; 5] = [Self::Q8_0, Self::Q5_1, Self::Q5_0, Self::Q4_1, Self::Q4_0];

    pub(super) fn storage(self) -> Storage {
        match self {
            Self::Q8_0 => Storage::Q8_0,
            Self::Q5_1 => Storage::Q5_1,
            Self::Q5_0 => Storage::Q5_0,
            Self::Q4_1 => Storage::Q4_1,
            Self::Q4_0 => Storage::Q4_0,
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.storage().name())
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|known| known.storage().name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = Self::ALL.map(|known| known.storage().name()).join(", ");
            Error::invalid(format!("cannot quantise to {name:?} while loading; the types are: {known}"))
        })
    }
}
