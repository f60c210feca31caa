//! The path from a layer's input to its queries, keys or values, or to one of its gates.

use linattn_kernels::{Activation, Curve, Divisor, MatMut, MatRef};

use super::{Convolution, Linear};
use crate::exec::{Exec, Scratch};

/// A projection, perhaps a mix, and then steps.
#[derive(Clone, Debug)]
pub(crate) struct Branch {
    pub linear: Linear,
    pub mix: Option<Mix>,
    pub steps: Vec<Step>,
}

/// What cannot be done in place.
#[derive(Clone, Debug)]
pub(crate) enum Mix {
    Convolution(Convolution),
    /// The second factor of a low-rank projection.
    Expansion(Linear),
}

/// What is done in place, to each token by itself.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Activate(Activation),
    /// `max(curve(x) · factors, floor)`, with one factor per column.
    Gate {
        curve: Curve,
        factors: Vec<f32>,
        floor: f32,
    },
    /// `a(head) · b(head)` for each head, with square matrices.
    Product([Linear; 2]),
    /// Divides each head of this width.
    Divide(Divisor, usize),
}

impl From<Linear> for Branch {
    fn from(linear: Linear) -> Self {
        Self { linear, mix: None, steps: Vec::new() }
    }
}

impl Branch {
    pub fn with_mix(self, mix: Mix) -> Self {
        Self { mix: Some(mix), ..self }
    }

    pub fn then(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.steps.extend(steps);
        self
    }

    /// Adds the step `curve(x) · factor`.
    pub fn then_curve(self, curve: Curve, factor: f32) -> Self {
        let factors = vec![factor; self.outputs()];
        self.then([Step::Gate { curve, factors, floor: f32::NEG_INFINITY }])
    }

    pub fn outputs(&self) -> usize {
        if let Some(Mix::Expansion(linear)) = &self.mix { linear } else { &self.linear }.outputs()
    }

    pub fn convolution(&self) -> Option<&Convolution> {
        if let Some(Mix::Convolution(convolution)) = &self.mix { Some(convolution) } else { None }
    }

    /// Whether the projection is all there is to it.
    pub fn is_plain(&self) -> bool {
        self.mix.is_none() && self.steps.is_empty()
    }

    /// Those of its matrix products and convolution.
    pub fn flops_per_row(&self) -> usize {
        let mix = match &self.mix {
            None => 0,
            Some(Mix::Convolution(convolution)) => 2 * convolution.taps.len(),
            Some(Mix::Expansion(linear)) => linear.flops_per_row(),
        };
        let step = |step: &Step| if let Step::Product([a, _]) = step { 4 * a.inputs() * self.outputs() } else { 0 };
        self.linear.flops_per_row() + mix + self.steps.iter().map(step).sum::<usize>()
    }

    /// Takes one block of rows through the steps.
    pub fn run_steps(&self, exec: Exec, y: &mut [f32]) {
        let width = self.outputs();
        for step in &self.steps {
            match step {
                Step::Activate(activation) => exec.kernels.activate(*activation, MatMut::new(y, width)),
                Step::Gate { curve, factors, floor } => {
                    exec.kernels.gate(*curve, factors, *floor, MatMut::new(y, width));
                }
                Step::Product([a, b]) => {
                    let mut scratch = Scratch::new(2 * y.len());
                    let (x, factors) = scratch.split_at_mut(y.len());
                    x.copy_from_slice(y);
                    a.write(exec, x, y);
                    b.write(exec, x, factors);
                    exec.kernels.multiply(MatMut::new(y, width), MatRef::new(factors, width));
                }
                Step::Divide(divisor, head) => exec.kernels.divide_rows(*divisor, MatMut::new(y, *head)),
            }
        }
    }
}
