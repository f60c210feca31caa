//! The limits that some models put on the two halves of SwiGLU.

use linattn_kernels::MatMut;

/// `gate(x)` is kept at or below the first, and `up(x)` within the second on both sides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SwiGluLimits {
    pub gate: f32,
    pub up: f32,
}

impl SwiGluLimits {
    pub fn before_activation(limit: f32) -> Self {
        Self { gate: limit, up: limit }
    }

    /// For a positive limit on `silu(gate(x))`. SiLU rises wherever it is positive, so that is a limit on `gate(x)` too.
    pub fn after_activation(limit: f32) -> Self {
        // It solves x / (1 + exp(−x)) = limit. Each step leaves at most 37% of the error.
        let solution = (0..40).fold(f64::from(limit), |x, _| f64::from(limit) * (1.0 + (-x).exp()));
        Self { gate: solution as f32, up: limit }
    }

    pub(super) fn apply(self, mut gate: MatMut<'_>, up: &mut [f32]) {
        for row in 0..gate.rows() {
            gate.row(row).iter_mut().for_each(|gate| *gate = gate.clamp(f32::NEG_INFINITY, self.gate));
        }
        up.iter_mut().for_each(|up| *up = up.clamp(-self.up, self.up));
    }
}
