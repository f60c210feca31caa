//! The operators on q, k and v: plain and gated linear attention, and softmax attention for hybrids.

mod gated;
mod gates;
mod head;
mod inputs;
mod kv_cache;
mod linear;
mod patch;
mod schedule;
mod softmax;
mod sparse;
mod state;
mod tensor;
mod values;

pub use gated::GatedAttention;
pub(crate) use gates::GateRows;
pub use gates::Gates;
pub use inputs::Qkv;
pub(crate) use inputs::{HeadLayout, Offsets, Operands};
pub(crate) use kv_cache::{CacheLayout, KvCache};
pub use linear::{FeatureMap, LinearAttention, Mode};
pub(crate) use patch::{Finish, Patch};
pub(crate) use schedule::{Divide, Plan};
pub(crate) use softmax::SoftmaxAttention;
pub(crate) use sparse::{IndexQueries, Selection, Sparsity};
pub use state::AttentionState;
pub use tensor::Heads;
pub(crate) use tensor::Rows;
pub use values::Float;
