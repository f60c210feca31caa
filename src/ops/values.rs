//! The float types that operators read.

use std::ops::Range;

use half::{bf16, f16, slice::HalfFloatSliceExt};

/// `f32`, [`f16`](crate::f16) or [`bf16`]: the types that operators read. Arithmetic is always `f32`.
pub trait Float: Sealed {}

pub trait Sealed: Sized + Sync {
    fn values(data: &[Self]) -> Values<'_>;
}

/// A slice of any [`Float`].
#[derive(Clone, Copy, Debug)]
pub enum Values<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

macro_rules! floats {
    ($($float:ty => $variant:ident),*) => {$(
        impl Float for $float {}

        impl Sealed for $float {
            fn values(data: &[Self]) -> Values<'_> {
                Values::$variant(data)
            }
        }
    )*};
}
floats!(f32 => F32, f16 => F16, bf16 => Bf16);

impl<'a> Values<'a> {
    /// The values in `range` themselves if they are `f32`. Otherwise fills `to` with them.
    pub(crate) fn widen(self, range: Range<usize>, to: &mut [f32]) -> Option<&'a [f32]> {
        match self {
            Self::F32(values) => return Some(&values[range]),
            Self::F16(values) => values[range].convert_to_f32_slice(to),
            // Unlike the crate's own conversion, which treats NaNs apart, this vectorises.
            Self::Bf16(values) => {
                to.iter_mut()
                    .zip(&values[range])
                    .for_each(|(to, x)| *to = f32::from_bits(u32::from(x.to_bits()) << 16));
            }
        }
        None
    }
}
