//! Takes the place of `portable` under the feature `sixteen-lanes`: AVX-512's width and tile in plain
//! arrays, so that any CPU can test the logic for 16 lanes. It is slow.

use std::array::from_fn;

use super::{HIGH_HALF, MANTISSA_BITS, Simd, vector_ops};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type Lanes = [f32; 16];

// Inlined, these loops would take the compiler many minutes.
#[inline(never)]
fn each(lane: &dyn Fn(usize) -> f32) -> Lanes {
    from_fn(lane)
}

impl Simd for Portable {
    type V = Lanes;
    const TILE_ROWS: usize = 6;
    const TILE_VECTORS: usize = 4;

    fn enable<T>(self, f: impl FnOnce() -> T) -> T {
        f()
    }

    vector_ops! {
        add(_, a, b) => each(&|i| a[i] + b[i]);
        sub(_, a, b) => each(&|i| a[i] - b[i]);
        mul(_, a, b) => each(&|i| a[i] * b[i]);
        div(_, a, b) => each(&|i| a[i] / b[i]);
        abs(_, a) => each(&|i| a[i].abs());
        mul_add(_, a, b, c) => each(&|i| a[i].mul_add(b[i], c[i]));
        select_lt(_, a, b, yes, no) => each(&|i| if a[i] < b[i] { yes[i] } else { no[i] });
        widen_low(_, a) => each(&|i| f32::from_bits(a[i].to_bits() << 16));
        widen_high(_, a) => each(&|i| f32::from_bits(a[i].to_bits() & HIGH_HALF));
        shift_to_exponent(_, a) => each(&|i| f32::from_bits(a[i].to_bits() << MANTISSA_BITS));
    }

    fn splat(self, x: f32) -> Lanes {
        [x; 16]
    }

    fn sum(self, a: Lanes) -> f32 {
        a.iter().sum()
    }

    fn interleave(self, a: Lanes, b: Lanes) -> [Lanes; 2] {
        [0, 8].map(|first| from_fn(|i| [a, b][i % 2][first + i / 2]))
    }
}
