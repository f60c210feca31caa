//! Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): the linear layer of Qwen3.5 and Qwen3-Next.

use linattn_kernels::Curve;

use super::flops_of;
use crate::{
    GatedAttention, Linear, Norm,
    exec::Exec,
    nn::{Pointwise, QkvConvolution, Sequences, Target, elementwise::log_decay, project::project_each},
    ops::HeadLayout,
};

/// The delta rule, with a decay for each value head.
#[derive(Clone, Debug)]
pub(crate) struct GatedDeltaNet {
    pub layout: HeadLayout,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The output gate.
    pub z_proj: Option<Linear>,
    pub b_proj: Linear,
    /// Its bias is `dt_bias`.
    pub a_proj: Linear,
    pub conv: QkvConvolution,
    /// `−exp(A_log)`, for each value head.
    pub decay_rates: Vec<f32>,
    /// 2 lets the transition have negative eigenvalues. Otherwise 1.
    pub largest_beta: f32,
    /// As wide as one head.
    pub norm: Norm,
    pub gate_activation: Pointwise,
    pub o_proj: Linear,
}

impl GatedDeltaNet {
    pub fn operator() -> GatedAttention {
        GatedAttention::new().with_qk_l2norm(true)
    }

    pub(super) fn forward(&self, exec: Exec, x: &[f32], sequences: &mut Sequences, y: Target<'_>) {
        let [q, k, v, z, mut beta, mut decay] = project_each(exec, x, self.inputs());

        // q, k, v = silu(conv1d(q, k, v))
        let [q, k, v] = self.conv.forward(exec, [q, k, v], sequences);

        // beta = sigmoid(b)
        Pointwise::Curve(Curve::Sigmoid, self.largest_beta).apply(exec, &mut beta);

        // decay = −exp(A_log) · softplus(a + dt_bias)
        log_decay(exec, Curve::Softplus, &self.decay_rates, f32::MIN, &mut decay);

        // With q and k of unit length: S ← exp(decay)·S;  S ← S + k ⊗ beta·(v − Sᵀk);  out = Sᵀq / √K
        let operator = (Self::operator(), self.layout);
        let mut out = sequences.gated_attention(exec, operator, [&q, &k, &v], Some(&decay), Some(&beta));

        // out = rms_norm(out) · silu(z), head by head
        match self.z_proj {
            Some(_) => self.norm.apply_gated(exec, &mut out, self.gate_activation, &z),
            None => self.norm.apply_in_place(exec, &mut out),
        }
        self.o_proj.write(exec, &out, y);
    }

    fn inputs(&self) -> [Option<&Linear>; 6] {
        let Self { q_proj, k_proj, v_proj, z_proj, b_proj, a_proj, .. } = self;
        [Some(q_proj), Some(k_proj), Some(v_proj), z_proj.as_ref(), Some(b_proj), Some(a_proj)]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        // The delta rule also queries the state with the key.
        flops_of(self.inputs()) + self.conv.flops_per_token() + self.layout.flops(1, 2) + self.o_proj.flops_per_row()
    }
}
