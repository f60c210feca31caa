//! Named tensors from safetensors and GGUF files, and the layers' parts that are made from them. It knows no architecture.

pub(crate) mod adapter;
pub(crate) mod cache;
mod checkpoint;
mod fingerprint;
pub(crate) mod folder;
mod fp8;
pub(crate) mod gguf;
mod matrix;
#[cfg(any(feature = "text", feature = "hub"))]
pub(crate) mod modules;
mod names;
mod options;
mod pack;
mod quantization;
pub(crate) mod room;
mod safetensors;
mod shards;
mod store;
mod summary;
mod tensor;
mod tensors;
pub(crate) mod threads;

#[cfg(feature = "hub")]
pub(crate) use self::shards::shard_names;
pub(crate) use self::{
    checkpoint::Weights,
    fingerprint::Fingerprint,
    matrix::{Matrix, transposed},
    names::unnested,
    options::LoadOptions,
    safetensors::SafetensorsFile,
    summary::Summary,
    tensor::Tensor,
};
pub use self::{quantization::Quantization, tensors::Tensors};
#[cfg(feature = "cli")]
pub(crate) use options::Progress;
