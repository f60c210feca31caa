//! Single-threaded SIMD kernels behind `linattn`.
//!
//! This crate is internal: its interface changes with `linattn`, which pins its version.
//!
//! # Contract
//!
//! Every kernel is a method of [`Kernels`], is written once over a vector trait, and
//!
//! - takes any size, stride and alignment, and touches nothing outside its operands;
//! - allocates nothing, and ignores what its scratch buffer holds on entry;
//! - panics if shapes disagree, so callers validate what users give them;
//! - gives each output the same bits however the caller splits rows or [`PANEL`]s of columns.

mod activation;
mod attention;
mod backend;
mod buffer;
mod convolution;
mod curve;
mod gemm;
mod handoff;
mod norm;
mod peak;
mod random;
pub mod reference;
mod rotate;
mod row_sums;
mod simd;
mod storage;
mod tile;
mod view;

pub use activation::{Activation, EXP_MAX_ULP};
pub use attention::{
    GatedInputs, GatedRule, Keys, PAGE_TOKENS, PageShape, RankOne, Rule, SharedScores, StateMut, StateRef, StateShape,
    dplr_scratch_len, gated_scratch_len, scratch_len,
};
pub use backend::{Backend, DotProduct, Kernels};
pub use buffer::{Arena, Buffer};
pub use convolution::Filters;
pub use curve::Curve;
pub use gemm::{DEPTH_BLOCK, Epilogue, Packed, Rounding, StripMut};
pub use handoff::Board;
pub use norm::NormParams;
pub use random::Random;
pub use row_sums::Divisor;
pub use storage::Storage;
pub use view::{HeadsMut, MatMut, MatRef};

/// Columns per panel: one 64-byte cache line, and a whole number of vectors on every back end.
///
/// Weights and states are stored as `[panel][row][PANEL]`, so one layout serves all back ends.
pub const PANEL: usize = 16;

/// `columns` rounded up to whole panels.
#[inline]
pub const fn padded(columns: usize) -> usize {
    columns.next_multiple_of(PANEL)
}
