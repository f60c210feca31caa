//! DeltaNet (Schlag, Irie and Schmidhuber, 2021; Yang and others, 2024).

use linattn_kernels::{Curve, Divisor, MatMut};

use super::{flops_of, gated_norm};
use crate::{
    GatedAttention, Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Pointwise, QkvConvolution, Residual, Sequences,
        project::{Projection, plain, project_each},
        sequences::Gated,
    },
    ops::HeadLayout,
};

/// The delta rule, without decay.
#[derive(Clone, Debug)]
pub(crate) struct DeltaNet {
    pub layout: HeadLayout,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The output gate.
    pub g_proj: Option<Linear>,
    pub conv: QkvConvolution,
    /// What each head of q and k is divided by, if not its length.
    pub qk_divisor: Option<Divisor>,
    pub beta: Beta,
    /// As wide as one head.
    pub norm: Norm,
    pub o_proj: Linear,
}

/// How strongly a token writes: `largest · sigmoid(b_proj(x))`, or just `largest`.
#[derive(Clone, Debug)]
pub(crate) struct Beta {
    pub b_proj: Option<Linear>,
    pub largest: f32,
}

impl DeltaNet {
    pub fn operator(&self) -> GatedAttention {
        GatedAttention::new().with_qk_l2norm(self.qk_divisor.is_none())
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let [q, k, v, gate, mut beta] = project_each(exec, residual.input(), self.inputs());
        let [mut q, mut k, v] = self.conv.forward(exec, [q, k, v], sequences);
        if let Some(divisor) = self.qk_divisor {
            let width = self.layout.shape.key_dim;
            for x in [&mut q, &mut k] {
                exec.map_rows(x, width, |_, heads| exec.kernels.divide_rows(divisor, MatMut::new(heads, width)));
            }
        }
        if self.beta.b_proj.is_none() {
            beta = Scratch::new(sequences.rows() * self.layout.value_heads);
            beta.fill(self.beta.largest);
        }

        // S ← S + k ⊗ beta·(v − Sᵀk);  out = Sᵀq / √K
        let inputs = Gated { beta: Some(&beta), ..Gated::new(self.operator(), self.layout, [&q, &k, &v]) };
        let finish = gated_norm(exec, &self.norm, Pointwise::SILU, &gate);
        let out = sequences.gated_attention(exec, inputs, Some(&self.o_proj), &finish);
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 5] {
        let sigmoid = Pointwise::Curve(Curve::Sigmoid, self.beta.largest);
        let beta = self.beta.b_proj.as_ref().map(|b_proj| Projection::Through(b_proj, sigmoid));
        [plain(&self.q_proj), plain(&self.k_proj), plain(&self.v_proj), plain(&self.g_proj), beta]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        // The delta rule also queries the state with the key.
        flops_of(self.inputs()) + self.conv.flops_per_token() + self.layout.flops(1, 2) + self.o_proj.flops_per_row()
    }
}
