//! What a model's input is made of.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Tokens<'a> {
    /// `[tokens, width]`.
    Vectors(&'a [f32]),
    Ids(&'a [u32]),
}

const CHECKED: &str = "the kind of input is checked against the model before it is used";

impl<'a> Tokens<'a> {
    /// The number of floats or ids.
    pub fn len(self) -> usize {
        match self {
            Self::Vectors(values) => values.len(),
            Self::Ids(ids) => ids.len(),
        }
    }

    /// A run of tokens, which have `width` values each.
    pub fn rows(self, rows: Range<usize>, width: usize) -> Self {
        match self {
            Self::Vectors(values) => Self::Vectors(&values[rows.start * width..rows.end * width]),
            Self::Ids(ids) => Self::Ids(&ids[rows]),
        }
    }

    pub fn vectors(self) -> &'a [f32] {
        let Self::Vectors(values) = self else { unreachable!("{CHECKED}") };
        values
    }

    pub fn ids(self) -> &'a [u32] {
        let Self::Ids(ids) = self else { unreachable!("{CHECKED}") };
        ids
    }
}

/// [`Tokens`] that are owned.
pub(crate) enum TokenBuffer {
    Vectors(Vec<f32>),
    Ids(Vec<u32>),
}

impl TokenBuffer {
    /// Some runs of the tokens `x`, end to end.
    pub fn gather(x: Tokens<'_>, runs: impl Iterator<Item = Range<usize>>, width: usize) -> Self {
        let runs = runs.map(|rows| x.rows(rows, width));
        match x {
            Tokens::Vectors(_) => Self::Vectors(runs.map(Tokens::vectors).collect::<Vec<_>>().concat()),
            Tokens::Ids(_) => Self::Ids(runs.map(Tokens::ids).collect::<Vec<_>>().concat()),
        }
    }

    /// Makes it hold `len` floats or ids.
    #[cfg(feature = "cli")]
    pub fn resize(&mut self, len: usize) -> crate::Result<()> {
        match self {
            Self::Vectors(values) => crate::error::try_resize(values, len),
            Self::Ids(ids) => crate::error::try_resize(ids, len),
        }
    }

    pub fn tokens(&self) -> Tokens<'_> {
        match self {
            Self::Vectors(values) => Tokens::Vectors(values),
            Self::Ids(ids) => Tokens::Ids(ids),
        }
    }
}
