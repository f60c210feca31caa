//! RetNet's retention (Sun and others, 2023): additive writes, with rotary positions and a fixed decay for each head.

use super::{flops_of, gated_norm};
use crate::{
    GatedAttention, Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Pointwise, QkvConvolution, Residual, Rope, Sequences,
        project::{Projection, plain, project_each},
        sequences::Gated,
    },
    ops::HeadLayout,
};

#[derive(Clone, Debug)]
pub(crate) struct Retention {
    /// Heads that share keys and values still decay apart, so each has a state of its own.
    pub layout: HeadLayout,
    /// How many heads share each head of `k_proj` and `v_proj`.
    pub group: usize,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The output gate.
    pub g_proj: Option<Linear>,
    pub conv: QkvConvolution,
    pub feature_map: Pointwise,
    pub rope: Rope,
    /// In log space, for each head.
    pub decays: Vec<f32>,
    /// As wide as one head.
    pub norm: Norm,
    pub o_proj: Linear,
}

impl Retention {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let [q, k, v, gate] = project_each(exec, residual.input(), self.inputs());
        let [mut q, mut k, v] = self.conv.forward(exec, [q, k, v], sequences);
        self.feature_map.apply(exec, &mut q);
        self.feature_map.apply(exec, &mut k);
        self.rope.apply(exec, sequences, self.layout.shape.key_dim, [&mut q, &mut k]);

        // S ← exp(decay)·S + k ⊗ v;  out = Sᵀq / √K
        let (k, v) =
            (self.for_each_head(k, self.layout.shape.key_dim), self.for_each_head(v, self.layout.shape.value_dim));
        let decay = repeat_runs(&self.decays, self.decays.len(), sequences.rows());
        let inputs = Gated { decay: Some(&decay), ..Gated::new(GatedAttention::new(), self.layout, [&q, &k, &v]) };
        let finish = gated_norm(exec, &self.norm, Pointwise::SILU, &gate);
        let out = sequences.gated_attention(exec, inputs, Some(&self.o_proj), &finish);
        self.o_proj.write(exec, &out, residual.output());
    }

    fn for_each_head(&self, shared: Scratch, head_dim: usize) -> Scratch {
        if self.group == 1 { shared } else { repeat_runs(&shared, head_dim, self.group) }
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 4] {
        [plain(&self.q_proj), plain(&self.k_proj), plain(&self.v_proj), plain(&self.g_proj)]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        flops_of(self.inputs()) + self.conv.flops_per_token() + self.layout.flops(1, 1) + self.o_proj.flops_per_row()
    }
}

/// Each run of `len` values, `times` over.
fn repeat_runs(values: &[f32], len: usize, times: usize) -> Scratch {
    let mut repeated = Scratch::new(values.len() * times);
    for (index, run) in repeated.chunks_mut(len).enumerate() {
        run.copy_from_slice(&values[index / times * len..][..len]);
    }
    repeated
}
