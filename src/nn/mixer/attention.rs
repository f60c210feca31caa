//! Softmax attention: the full layers of hybrids.

use super::flops_of;
use crate::{
    Linear, Norm,
    exec::Exec,
    nn::{
        Activations, Pointwise, Residual, Role, Rope, Sequences,
        project::{Projection, plain, project_each},
    },
    ops::SoftmaxAttention,
};

/// Llama's attention. Qwen adds the norms and the gate.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub operator: SoftmaxAttention,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The output gate, with a value for each column or for each head.
    pub gate_proj: Option<Linear>,
    /// Of q and of k, each as wide as one head or as all of them.
    pub qk_norms: Option<[Norm; 2]>,
    pub rope: Option<Rope>,
    pub o_proj: Linear,
}

impl Attention {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let (only_keys, [q, k, v, gate]) = (sequences.role == Role::Keys, self.inputs());
        let wanted = if only_keys { [None, k, v, None] } else { [q, k, v, gate] };
        let [mut q, mut k, v, gate] = project_each(exec, residual.input(), wanted);
        if let Some([q_norm, k_norm]) = &self.qk_norms {
            q_norm.apply_in_place(exec, &mut q);
            k_norm.apply_in_place(exec, &mut k);
        }

        if let Some(rope) = &self.rope {
            rope.apply(exec, sequences, self.operator.head_dim, [&mut q, &mut k]);
        }

        if only_keys {
            return sequences.cache_keys(exec, self.operator, [&k, &v]);
        }

        // out = softmax(q·kᵀ / √head_dim) · v, over the cached keys and values too
        let out = sequences.softmax_attention(exec, self.operator, [&q, &k, &v]);

        // out = out · sigmoid(gate)
        let out = Activations::new(out, self.operator.query_width(), self.o_proj.rounding(exec)).finish(exec, &|out| {
            match self.gate_proj.as_ref().map(Linear::outputs) {
                Some(heads) if heads < self.operator.query_width() => {
                    for (row, gates) in gate[out.rows().start * heads..out.rows().end * heads].chunks(heads).enumerate()
                    {
                        let heads = out.values.row(row).chunks_mut(self.operator.head_dim).zip(gates);
                        heads.for_each(|(head, gate)| head.iter_mut().for_each(|value| *value *= gate));
                    }
                }
                Some(_) => {
                    let gate = out.of(&gate);
                    exec.kernels.multiply(out.values.reborrow(), gate);
                }
                None => {}
            }
        });
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 4] {
        let gate = self.gate_proj.as_ref().map(|gate| Projection::Through(gate, Pointwise::SIGMOID));
        [plain(&self.q_proj), plain(&self.k_proj), plain(&self.v_proj), gate]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        flops_of(self.inputs()) + self.o_proj.flops_per_row()
    }
}
