//! Gated linear attention (Yang and others, 2023).

use linattn_kernels::Curve;

use super::flops_of;
use crate::{
    GatedAttention, Linear, Norm,
    exec::Exec,
    nn::{Pointwise, QkvConvolution, Sequences, Target, elementwise::log_decay, project::project_each},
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
    pub(super) fn forward(&self, exec: Exec, x: &[f32], sequences: &mut Sequences, y: Target<'_>) {
        let [q, k, v, gate, low_rank] = project_each(exec, x, self.inputs());
        let [mut q, mut k, v] = self.conv.forward(exec, [q, k, v], sequences);
        self.feature_map.apply(exec, &mut q);
        self.feature_map.apply(exec, &mut k);

        // decay = max(logsigmoid(up(down(x))) / 16, floor)
        let mut decay = self.decay_up.apply(exec, &low_rank);
        log_decay(exec, Curve::LogSigmoid, &self.decay_factors, self.decay_floor, &mut decay);

        // S ← exp(decay)·S + k ⊗ v;  out = Sᵀq / √K
        let operator = (GatedAttention::new(), self.layout);
        let mut out = sequences.gated_attention(exec, operator, [&q, &k, &v], Some(&decay), None);

        match self.g_proj {
            Some(_) => self.norm.apply_gated(exec, &mut out, Pointwise::SILU, &gate),
            None => self.norm.apply_in_place(exec, &mut out),
        }
        self.o_proj.write(exec, &out, y);
    }

    fn inputs(&self) -> [Option<&Linear>; 5] {
        [Some(&self.q_proj), Some(&self.k_proj), Some(&self.v_proj), self.g_proj.as_ref(), Some(&self.decay_down)]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let products = flops_of(self.inputs()) + self.decay_up.flops_per_row() + self.o_proj.flops_per_row();
        products + self.conv.flops_per_token() + self.layout.flops(1, 1)
    }
}
