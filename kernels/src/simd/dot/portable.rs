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

#[cfg(not(feature = "sixteen-lanes"))]
impl Dot for Portable {
    type S = Self;
    const TUNED: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn dot(self, sums: wide::f32x4, weights: wide::f32x4, inputs: wide::f32x4) -> wide::f32x4 {
        use bytemuck::cast;
        use wide::{i16x8, i32x4};

        let [weights, inputs]: [i16x8; 2] = cast([weights, inputs]);
        let (even, odd) = (|bytes: i16x8| -> i16x8 { (bytes << 8) >> 8 }, |bytes: i16x8| -> i16x8 { bytes >> 8 });
        cast(cast::<_, i32x4>(sums) + even(weights).dot(even(inputs)) + odd(weights).dot(odd(inputs)))
    }
}

/// A model of AVX-512 VNNI.
#[cfg(feature = "sixteen-lanes")]
impl Dot for Portable {
    type S = Self;
    const BIASED: bool = true;
    const TILE_ROWS: usize = 6;

    fn simd(self) -> Self {
        self
    }

    fn dot(self, sums: [f32; 16], weights: [f32; 16], inputs: [f32; 16]) -> [f32; 16] {
        let products = super::each_lane(weights, inputs, |weights, inputs| {
            let pairs = weights.to_le_bytes().into_iter().zip(inputs.to_le_bytes());
            pairs.map(|(weight, input)| i32::from(weight) * i32::from(input.cast_signed())).sum::<i32>() as u32
        });
        self.add(sums, products)
    }

    fn times_short(self, sums: [f32; 16], multiplier: [f32; 16]) -> [f32; 16] {
        let product = |a: u32, b: u32| i32::from(a as i16) * i32::from(b as i16);
        super::each_lane(sums, multiplier, |a, b| (product(a, b) + product(a >> 16, b >> 16)) as u32)
    }
}
