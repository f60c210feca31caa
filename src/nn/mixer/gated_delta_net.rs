//! Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): the linear layer of Qwen3.5 and Qwen3-Next.

use linattn_kernels::Curve;

use super::{flops_of, gated_norm};
use crate::{
    GatedAttention, Linear, Norm,
    exec::Exec,
    nn::{
        Pointwise, QkvConvolution, Residual, Sequences,
        project::{Projection, plain, project_each},
        sequences::Gated,
    },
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

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let [q, k, v, z, beta, decay] = project_each(exec, residual.input(), self.inputs());

        // q, k, v = silu(conv1d(q, k, v))
        let [q, k, v] = self.conv.forward(exec, [q, k, v], sequences);

        // With q and k of unit length: S ← exp(decay)·S;  S ← S + k ⊗ beta·(v − Sᵀk);  out = Sᵀq / √K
        let inputs =
            Gated { decay: Some(&decay), beta: Some(&beta), ..Gated::new(Self::operator(), self.layout, [&q, &k, &v]) };

        // out = rms_norm(out) · silu(z), head by head
        let finish = gated_norm(exec, &self.norm, self.gate_activation, &z);
        let out = sequences.gated_attention(exec, inputs, Some(&self.o_proj), &finish);
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 6] {
        // beta = sigmoid(b)
        let beta = Projection::Through(&self.b_proj, Pointwise::Curve(Curve::Sigmoid, self.largest_beta));

        // decay = −exp(A_log) · softplus(a + dt_bias)
        let (linear, factors) = (&self.a_proj, &self.decay_rates);
        let decay = Projection::LogDecay { linear, curve: Curve::Softplus, factors, floor: f32::MIN };

        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(plain);
        [q, k, v, plain(&self.z_proj), Some(beta), Some(decay)]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        // The delta rule also queries the state with the key.
        flops_of(self.inputs()) + self.conv.flops_per_token() + self.layout.flops(1, 2) + self.o_proj.flops_per_row()
    }
}
