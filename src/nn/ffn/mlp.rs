use linattn_kernels::Activation;

use crate::{
    exec::{Exec, Scratch},
    nn::{
        Activations, Input, Linear, Pointwise, SwiGluLimits, Target,
        project::{Projection, project},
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
    SwiGlu { gate: Linear, up: Linear, down: Linear, limits: Option<SwiGluLimits> },
}

impl Mlp {
    /// Gives a SwiGLU layer these limits.
    pub fn limited(mut self, to: Option<SwiGluLimits>) -> Self {
        if let Self::SwiGlu { limits, .. } = &mut self {
            *limits = to;
        }
        self
    }

    pub fn down(&self) -> &Linear {
        let (Self::Plain { down, .. } | Self::SquaredRelu { down, .. } | Self::SwiGlu { down, .. }) = self;
        down
    }

    pub fn flops_per_token(&self) -> usize {
        self.down().flops_per_row() * if matches!(self, Self::SwiGlu { .. }) { 3 } else { 2 }
    }

    /// The layer that reads its input.
    pub(super) fn up(&self) -> &Linear {
        let (Self::Plain { up, .. } | Self::SquaredRelu { up, .. } | Self::SwiGlu { up, .. }) = self;
        up
    }

    /// Has the system fetch the weights, if they are paged.
    pub(super) fn read_ahead(&self) {
        self.widening().linears().chain([self.down()]).for_each(|layer| layer.weights.read_ahead());
    }

    /// How the hidden layer comes from its input.
    pub(super) fn widening(&self) -> Projection<'_> {
        match self {
            Self::Plain { up, activation, .. } => Projection::Through(up, Pointwise::Activation(*activation)),
            Self::SquaredRelu { up, .. } => Projection::Through(up, Pointwise::SQUARED_RELU),
            Self::SwiGlu { gate, up, limits, .. } => Projection::SwiGlu { gate, up, limits: *limits },
        }
    }

    /// The hidden layer, for [`down`](Self::down).
    pub(super) fn hidden(&self, exec: Exec, x: Input<'_>) -> Activations {
        let (rows, width) = (x.values.len() / self.up().inputs(), self.up().outputs());
        // A lone row is left for its reader to round, if the threads could not otherwise each have some of its columns.
        let rounding = self.down().rounding(exec).filter(|own| rows > 1 || width / own.granule() >= 2 * exec.threads);
        let mut hidden = Activations::new(Scratch::new(rows * width), width, rounding);
        project(exec, x, [Some((self.widening(), hidden.patch()))]);
        hidden
    }

    pub(super) fn forward(&self, exec: Exec, x: Input<'_>, y: Target<'_>) {
        self.down().write(exec, &self.hidden(exec, x), y);
    }
}
