//! DeltaNet (Schlag, Irie and Schmidhuber, 2021; Yang and others, 2024).

use linattn_kernels::{Curve, Divisor, MatMut};

use super::flops_of;
use crate::{
    GatedAttention, Linear, Norm,
    exec::{Exec, Scratch},
    nn::{Pointwise, QkvConvolution, Sequences, Target, project::project_each},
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

    pub(super) fn forward(&self, exec: Exec, x: &[f32], sequences: &mut Sequences, y: Target<'_>) {
        let [q, k, v, gate, mut beta] = project_each(exec, x, self.inputs());
        let [mut q, mut k, v] = self.conv.forward(exec, [q, k, v], sequences);
        if let Some(divisor) = self.qk_divisor {
            let width = self.layout.shape.key_dim;
            for x in [&mut q, &mut k] {
                exec.map_rows(x, width, |_, heads| exec.kernels.divide_rows(divisor, MatMut::new(heads, width)));
            }
        }
        if self.beta.b_proj.is_some() {
            Pointwise::Curve(Curve::Sigmoid, self.beta.largest).apply(exec, &mut beta);
        } else {
            beta = Scratch::new(sequences.rows() * self.layout.value_heads);
            beta.fill(self.beta.largest);
        }

        // S ← S + k ⊗ beta·(v − Sᵀk);  out = Sᵀq / √K
        let mut out = sequences.gated_attention(exec, (self.operator(), self.layout), [&q, &k, &v], None, Some(&beta));

        match self.g_proj {
            Some(_) => self.norm.apply_gated(exec, &mut out, Pointwise::SILU, &gate),
            None => self.norm.apply_in_place(exec, &mut out),
        }
        self.o_proj.write(exec, &out, y);
    }

    fn inputs(&self) -> [Option<&Linear>; 5] {
        [Some(&self.q_proj), Some(&self.k_proj), Some(&self.v_proj), self.g_proj.as_ref(), self.beta.b_proj.as_ref()]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        // The delta rule also queries the state with the key.
        flops_of(self.inputs()) + self.conv.flops_per_token() + self.layout.flops(1, 2) + self.o_proj.flops_per_row()
    }
}
