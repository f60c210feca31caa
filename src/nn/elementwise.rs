//! Functions that treat each value by itself.

use linattn_kernels::{Activation, Curve, MatMut, MatRef};

use crate::exec::{Exec, Scratch};

/// Any function of one value that the kernels have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pointwise {
    Activation(Activation),
    /// A curve, times a factor.
    Curve(Curve, f32),
}

impl Pointwise {
    pub const IDENTITY: Self = Self::Activation(Activation::Identity);
    pub const SILU: Self = Self::Activation(Activation::Silu);
    pub const SIGMOID: Self = Self::Curve(Curve::Sigmoid, 1.0);
    pub const SQUARED_RELU: Self = Self::Curve(Curve::SquaredRelu, 1.0);
    pub const TANH: Self = Self::Curve(Curve::Tanh, 1.0);

    /// `x = self(x)`.
    pub fn apply(self, exec: Exec, x: &mut [f32]) {
        if self != Self::IDENTITY {
            exec.map_rows(x, 1, |_, x| self.apply_here(exec, x));
        }
    }

    /// `x = x · self(gate)`.
    pub fn gate(self, exec: Exec, x: &mut [f32], gate: &[f32]) {
        exec.map_rows(x, 1, |at, x| self.gate_here(exec, x, &gate[at]));
    }

    /// [`apply`](Self::apply) on the calling thread.
    pub(super) fn apply_here(self, exec: Exec, x: &mut [f32]) {
        const RUN: usize = 256;
        match self {
            Self::Activation(activation) => exec.kernels.activate(activation, MatMut::new(x, x.len())),
            Self::Curve(curve, factor) => {
                let factors = [factor; RUN];
                for x in x.chunks_mut(RUN) {
                    exec.kernels.gate(curve, &factors[..x.len()], f32::NEG_INFINITY, MatMut::new(x, x.len()));
                }
            }
        }
    }

    /// [`gate`](Self::gate) on the calling thread.
    pub(super) fn gate_here(self, exec: Exec, x: &mut [f32], gate: &[f32]) {
        let mut factors = Scratch::copy_of(gate);
        self.apply_here(exec, &mut factors);
        exec.kernels.multiply(MatMut::new(x, gate.len()), MatRef::new(&factors, gate.len()));
    }
}

/// `x = max(curve(x) · factors, floor)`, with one factor per column: the form of every learned decay.
pub(super) fn log_decay(exec: Exec, curve: Curve, factors: &[f32], floor: f32, x: &mut [f32]) {
    exec.map_rows(x, factors.len(), |_, x| exec.kernels.gate(curve, factors, floor, MatMut::new(x, factors.len())));
}

/// `y += factor · x`, over the shorter of the two.
pub(super) fn add_scaled(y: &mut [f32], factor: f32, x: &[f32]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y += factor * x);
}
