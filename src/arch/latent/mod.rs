//! The hybrids of Kimi's delta attention and latent attention, with experts. They share their tensors' names, and differ
//! in their configs.

mod attention;
pub(super) mod bailing_hybrid;
mod delta;
mod ffn;
pub(super) mod glm5_next;
mod hybrid;
mod indexer;
pub(super) mod kimi_linear;
