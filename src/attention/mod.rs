//! The operators on q, k and v: plain and gated linear attention.

mod gated;
mod head;
mod inputs;
mod linear;
mod schedule;
mod state;
mod tensor;
mod values;

pub(crate) use gated::GateRows;
pub use gated::{GatedAttention, Gates};
pub use inputs::Qkv;
pub(crate) use inputs::{HeadLayout, Offsets, Operands};
pub use linear::{FeatureMap, LinearAttention, Mode};
pub use state::AttentionState;
pub use tensor::Heads;
pub(crate) use tensor::Rows;
pub use values::Float;
