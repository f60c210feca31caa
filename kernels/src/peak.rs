//! The yardstick that benchmarks measure kernels against.

use std::hint::black_box;

use crate::{Kernels, backend::dispatch, simd::Simd};

impl Kernels {
    /// Runs `rounds` rounds of multiply-adds that touch no memory, and returns the FLOPs done.
    pub fn saturate_fma(self, rounds: usize) -> usize {
        dispatch!(self, |s| saturate(s, rounds))
    }
}

#[inline(always)]
fn saturate<S: Simd>(s: S, rounds: usize) -> usize {
    // More independent chains than x86 cores have FMAs in flight, and few enough for registers.
    const CHAINS: usize = if cfg!(target_arch = "aarch64") { 24 } else { 12 };

    let (factor, term) = black_box((s.splat(0.5), s.splat(1.0)));
    let mut chains = black_box([term; CHAINS]);
    for _ in 0..rounds {
        for chain in &mut chains {
            *chain = s.mul_add(*chain, factor, term);
        }
    }
    black_box(chains);
    rounds * CHAINS * S::LANES * 2
}
