use linattn_kernels::{Activation, MatMut, MatRef};

use super::{Linear, write_together};
use crate::exec::{Exec, Scratch};

/// The feed-forward branch of a block.
#[derive(Clone, Debug)]
pub(crate) enum Mlp {
    /// `down(activation(up(x)))`.
    Plain { up: Linear, activation: Activation, down: Linear },
    /// `down(silu(gate(x)) · up(x))`.
    SwiGlu { gate: Linear, up: Linear, down: Linear },
}

impl Mlp {
    pub fn down(&self) -> &Linear {
        let (Self::Plain { down, .. } | Self::SwiGlu { down, .. }) = self;
        down
    }

    pub fn flops_per_row(&self) -> usize {
        self.down().flops_per_row() * if matches!(self, Self::SwiGlu { .. }) { 3 } else { 2 }
    }

    /// What [`down`](Self::down) takes, for one block of rows.
    pub fn hidden(&self, exec: Exec, x: &[f32]) -> Scratch {
        let width = self.down().inputs();
        let mut hidden = Scratch::new(x.len() / self.down().outputs() * width);
        match self {
            Self::Plain { up, activation, .. } => up.apply(exec, x, false, *activation, &mut hidden),
            Self::SwiGlu { gate, up, .. } => {
                let mut factors = Scratch::new(hidden.len());
                let jobs = [Some((gate, &mut hidden[..])), Some((up, &mut factors[..]))];
                write_together(exec, MatRef::new(x, gate.inputs()), jobs);
                exec.kernels.swiglu(MatMut::new(&mut hidden, width), MatRef::new(&factors, width));
            }
        }
        hidden
    }
}
