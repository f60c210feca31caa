use linattn_kernels::Activation;

use crate::{
    exec::{Exec, Scratch},
    nn::{
        Linear, Pointwise, Target,
        project::{Job, project},
    },
};

/// A multi-layer perceptron with one hidden layer.
#[derive(Clone, Debug)]
pub(crate) enum Mlp {
    /// `down(activation(up(x)))`.
    Plain { up: Linear, activation: Activation, down: Linear },
    /// `down(relu(up(x))²)`.
    SquaredRelu { up: Linear, down: Linear },
    /// `down(silu(gate(x)) · up(x))`.
    SwiGlu { gate: Linear, up: Linear, down: Linear },
}

impl Mlp {
    pub fn down(&self) -> &Linear {
        let (Self::Plain { down, .. } | Self::SquaredRelu { down, .. } | Self::SwiGlu { down, .. }) = self;
        down
    }

    pub fn flops_per_token(&self) -> usize {
        self.down().flops_per_row() * if matches!(self, Self::SwiGlu { .. }) { 3 } else { 2 }
    }

    pub(super) fn forward(&self, exec: Exec, x: &[f32], y: Target<'_>) {
        let (job, down) = match self {
            Self::Plain { up, activation, down } => (Job::Write(up, *activation), down),
            Self::SquaredRelu { up, down } => (Job::Write(up, Activation::Identity), down),
            Self::SwiGlu { gate, up, down } => (Job::SwiGlu { gate, up }, down),
        };
        let mut hidden = Scratch::new(x.len() / down.outputs() * down.inputs());
        project(exec, x, [Some((job, &mut hidden))]);
        if matches!(self, Self::SquaredRelu { .. }) {
            Pointwise::SQUARED_RELU.apply(exec, &mut hidden);
        }
        down.write(exec, &hidden, y);
    }
}
