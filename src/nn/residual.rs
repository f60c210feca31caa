//! Where a layer reads, and where its result goes.

use super::{Input, Norm};

/// Where a result goes.
pub(crate) enum Target<'a> {
    Overwrite(&'a mut [f32]),
    /// As in a residual connection.
    Add(&'a mut [f32]),
}

/// A layer's view of the residual stream. It reads its input first, and then gives this up for its output, which may
/// be the same memory.
pub(super) enum Residual<'a> {
    /// `x += layer(norm(x))`.
    InPlace { x: &'a mut [f32], norm: Option<&'a Norm> },
    /// `layer(x)` goes to `y`.
    Apart { x: Input<'a>, y: Target<'a> },
}

impl<'a> Residual<'a> {
    pub fn input(&self) -> Input<'_> {
        match self {
            Self::InPlace { x, norm } => Input::normed(x, *norm),
            Self::Apart { x, .. } => *x,
        }
    }

    pub fn output(self) -> Target<'a> {
        match self {
            Self::InPlace { x, .. } => Target::Add(x),
            Self::Apart { y, .. } => y,
        }
    }
}

impl<'a> Target<'a> {
    /// For a result that is added up from parts.
    pub(super) fn into_sum(self) -> &'a mut [f32] {
        match self {
            Self::Add(y) => y,
            Self::Overwrite(y) => {
                y.fill(0.0);
                y
            }
        }
    }
}
