//! The yardsticks that benchmarks measure kernels against.

use std::hint::black_box;

use crate::{
    Kernels, PANEL,
    backend::{dispatch, dispatch_dot},
    matrix_unit,
    simd::{Dot, Simd, with_dot},
};

impl Kernels {
    /// Runs `rounds` rounds of multiply-adds that touch no memory, and returns the FLOPs done.
    pub fn saturate_fma(self, rounds: usize) -> usize {
        dispatch!(self, |s| saturate(s, rounds))
    }

    /// The same for the dot product of bytes, or for any matrix unit. Each product and each sum is an operation.
    pub fn saturate_dot(self, rounds: usize) -> usize {
        2 * match self.2 {
            Some(unit) => unit.configure(matrix_unit::ROWS, PANEL).saturate(rounds),
            None => dispatch_dot!(self, |d| with_dot!(d, saturate_dot(d, rounds))),
        }
    }

    /// Reads `data` as fast as the core can, and returns the sum of what it read: all but a short tail.
    pub fn saturate_reads(self, data: &[f32]) -> f32 {
        dispatch!(self, |s| read(s, data))
    }
}

/// More independent chains than x86 cores have FMAs in flight, and few enough for registers.
const CHAINS: usize = if cfg!(target_arch = "aarch64") { 24 } else { 12 };

/// Returns the multiply-adds done.
#[inline(always)]
fn saturate_dot<D: Dot>(d: D, rounds: usize) -> usize {
    let (inputs, mut chains) = black_box((d.splat(0), [d.splat(0); CHAINS]));
    for _ in 0..rounds {
        for chain in &mut chains {
            // With constant weights, a form of several instructions would multiply only once.
            *chain = if D::HAS_BLOCKS { d.dot_blocks(*chain, inputs, *chain) } else { d.dot(*chain, *chain, inputs) };
        }
    }
    black_box(chains);
    rounds * CHAINS * D::S::LANES * if D::HAS_BLOCKS { 8 } else { 4 }
}

#[inline(always)]
fn saturate<S: Simd>(s: S, rounds: usize) -> usize {
    let (factor, term) = black_box((s.zero(), s.splat(1.0)));
    let mut chains = black_box([term; CHAINS]);
    for _ in 0..rounds {
        for chain in &mut chains {
            // NEON overwrites the addend and SSE the first factor. Keeping either would cost a copy.
            *chain = s.mul_add(*chain, factor, if cfg!(target_arch = "aarch64") { *chain } else { term });
        }
    }
    black_box(chains);
    rounds * CHAINS * S::LANES * 2
}

#[inline(always)]
fn read<S: Simd>(s: S, data: &[f32]) -> f32 {
    // Several streams keep more lines in flight than one does.
    const STREAMS: usize = 8;

    let (mut sums, len) = ([s.zero(); STREAMS], data.len() / STREAMS / PANEL * PANEL);
    let streams: [_; STREAMS] = std::array::from_fn(|i| &data[i * len..][..len]);
    for line in (0..len).step_by(PANEL) {
        for (sum, stream) in sums.iter_mut().zip(streams) {
            for vector in stream[line..line + PANEL].chunks_exact(S::LANES) {
                *sum = s.add(*sum, s.load(vector));
            }
        }
    }
    let mut total = 0.0;
    for sum in sums {
        total += s.sum(sum);
    }
    total
}
