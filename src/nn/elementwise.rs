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
            exec.map_rows(x, 1, |at, x| self.apply_to(exec, MatMut::new(x, at.len())));
        }
    }

    /// [`apply`](Self::apply) on the calling thread.
    pub(super) fn apply_to(self, exec: Exec, mut x: MatMut<'_>) {
        const RUN: usize = 256;
        match self {
            Self::Activation(activation) => exec.kernels.activate(activation, x),
            Self::Curve(curve, factor) => {
                let (factors, cols) = ([factor; RUN], x.cols());
                for run in (0..cols).step_by(RUN).map(|start| start..cols.min(start + RUN)) {
                    exec.kernels.gate(curve, &factors[..run.len()], f32::NEG_INFINITY, x.reborrow().slice_cols(run));
                }
            }
        }
    }

    /// `x = x · self(gate)`, on the calling thread.
    pub(super) fn gate(self, exec: Exec, x: MatMut<'_>, gate: MatRef<'_>) {
        let mut factors = Scratch::new(gate.rows() * gate.cols());
        let mut factors = MatMut::new(&mut factors, gate.cols());
        factors.copy_from(gate);
        self.apply_to(exec, factors.reborrow());
        exec.kernels.multiply(x, factors.as_ref());
    }
}

/// `y += factor · x`, over the shorter of the two.
pub(super) fn add_scaled(y: &mut [f32], factor: f32, x: &[f32]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y += factor * x);
}
