//! The parts that models are made of.

mod attention;
mod branch;
mod branches;
mod convolution;
mod layer;
mod linear;
mod mlp;
mod norm;
mod state;
mod together;

pub(crate) use attention::{AttentionLayer, Operator, Pass};
pub(crate) use branch::{Branch, Mix, Step};
pub(crate) use convolution::Convolution;
pub use layer::Placement;
pub(crate) use layer::{Layer, Residual};
pub use linear::Linear;
pub(crate) use linear::WEIGHT_TRAFFIC_IN_ROWS;
pub(crate) use mlp::Mlp;
pub use norm::Norm;
pub(crate) use state::{LayerState, Memory};
use together::write_together;
