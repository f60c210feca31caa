//! Named tensors from safetensors and GGUF files, and the layers' parts that are made from them. It knows no architecture.

pub(crate) mod adapter;
mod checkpoint;
mod fingerprint;
pub(crate) mod folder;
mod fp8;
pub(crate) mod gguf;
mod matrix;
#[cfg(any(feature = "text", feature = "hub"))]
pub(crate) mod modules;
mod names;
mod pack;
mod quantization;
pub(crate) mod room;
mod safetensors;
mod shards;
mod tensor;
mod tensors;
pub(crate) mod threads;

pub(crate) use self::{
    checkpoint::{LoadOptions, Summary, Weights},
    fingerprint::Fingerprint,
    matrix::Matrix,
    names::unnested,
    safetensors::SafetensorsFile,
    shards::shard_names,
    tensor::Tensor,
};
pub use self::{quantization::Quantization, tensors::Tensors};
#[cfg(feature = "cli")]
pub(crate) use checkpoint::Progress;
