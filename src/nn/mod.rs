//! The parts that models are made of.

mod attention;
mod layer;
mod linear;
mod mlp;
mod norm;

pub(crate) use attention::{AttentionLayer, Pass};
pub use layer::Placement;
pub(crate) use layer::{Layer, Residual};
pub use linear::Linear;
pub(crate) use linear::WEIGHT_TRAFFIC_IN_ROWS;
pub(crate) use mlp::Mlp;
pub use norm::{Float, Norm};
