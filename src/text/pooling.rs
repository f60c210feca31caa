//! How a text's hidden states become one vector.

use std::str::FromStr;

use crate::{Error, Result};

/// How a text's hidden states, after the final norm, become one vector. A start token counts as part of the text, and
/// so does an end token that the tokenizer appends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// What an embedding model's files declare, and for any other model the mean.
    #[default]
    Auto,
    /// Their mean.
    Mean,
    /// The first token's.
    First,
    /// The last token's, which alone has seen the whole text.
    Last,
    /// The largest value of each column.
    Max,
}

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [
            ("auto", Self::Auto),
            ("mean", Self::Mean),
            ("first", Self::First),
            ("last", Self::Last),
            ("max", Self::Max),
        ];
        let found = known.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let unknown = || Error::invalid(format!("pooling {name:?} is not one of: auto, mean, first, last, max"));
        found.map(|(_, pooling)| pooling).ok_or_else(unknown)
    }
}

impl Pooling {
    /// Takes more `rows` into `pooled`, which is empty at first. A mean is still to be divided.
    pub(super) fn add(self, pooled: &mut Vec<f64>, rows: &[f32], width: usize) {
        for row in rows.chunks(width).map(|row| row.iter().map(|&value| f64::from(value))) {
            if pooled.is_empty() {
                pooled.extend(row);
                continue;
            }
            for (pooled, value) in pooled.iter_mut().zip(row) {
                *pooled = match self {
                    Self::Auto | Self::Mean => *pooled + value,
                    Self::First => *pooled,
                    Self::Last => value,
                    Self::Max => pooled.max(value),
                };
            }
        }
    }
}
