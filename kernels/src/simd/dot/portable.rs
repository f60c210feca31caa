use super::Dot;
use crate::simd::{Portable, Scalar};

impl Dot for Scalar {
    type S = Self;
    const TUNED: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

impl Dot for Portable {
    type S = Self;
    const TUNED: bool = cfg!(feature = "sixteen-lanes");
    const TILE_ROWS: usize = if Self::TUNED { 6 } else { 2 };

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[cfg(not(feature = "sixteen-lanes"))]
    #[inline(always)]
    fn dot(self, sums: wide::f32x4, weights: wide::f32x4, inputs: wide::f32x4) -> wide::f32x4 {
        use bytemuck::cast;
        use wide::{i16x8, i32x4};

        let [weights, inputs]: [i16x8; 2] = cast([weights, inputs]);
        let (even, odd) = (|bytes: i16x8| -> i16x8 { (bytes << 8) >> 8 }, |bytes: i16x8| -> i16x8 { bytes >> 8 });
        cast(cast::<_, i32x4>(sums) + even(weights).dot(even(inputs)) + odd(weights).dot(odd(inputs)))
    }
}
