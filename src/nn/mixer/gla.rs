//! Gated linear attention (Yang and others, 2023).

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

/// Additive writes, with a decay for each key channel.
#[derive(Clone, Debug)]
pub(crate) struct Gla {
    pub layout: HeadLayout,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The output gate.
    pub g_proj: Option<Linear>,
    pub conv: QkvConvolution,
    pub feature_map: Pointwise,
    /// The two factors of the decay's low-rank projection.
    pub decay_down: Linear,
    pub decay_up: Linear,
    /// For each key channel.
    pub decay_factors: Vec<f32>,
    pub decay_floor: f32,
    /// As wide as one head.
    pub norm: Norm,
    pub o_proj: Linear,
}

impl Gla {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let [q, k, v, gate, low_rank] = project_each(exec, residual.input(), self.inputs());
        let [mut q, mut k, v] = self.conv.forward(exec, [q, k, v], sequences);
        self.feature_map.apply(exec, &mut q);
        self.feature_map.apply(exec, &mut k);

        // decay = max(logsigmoid(up(down(x))) / 16, floor)
        let (linear, factors, floor) = (&self.decay_up, &self.decay_factors, self.decay_floor);
        let decay = Projection::LogDecay { linear, curve: Curve::LogSigmoid, factors, floor };
        let [decay] = project_each(exec, (&low_rank).into(), [Some(decay)]);

        // S ← exp(decay)·S + k ⊗ v;  out = Sᵀq / √K
        let inputs = Gated { decay: Some(&decay), ..Gated::new(GatedAttention::new(), self.layout, [&q, &k, &v]) };
        let finish = gated_norm(exec, &self.norm, Pointwise::SILU, &gate);
        let out = sequences.gated_attention(exec, inputs, Some(&self.o_proj), &finish);
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 5] {
        [plain(&self.q_proj), plain(&self.k_proj), plain(&self.v_proj), plain(&self.g_proj), plain(&self.decay_down)]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let products = flops_of(self.inputs()) + self.decay_up.flops_per_row() + self.o_proj.flops_per_row();
        products + self.conv.flops_per_token() + self.layout.flops(1, 1)
    }
}
