//! Kimi's delta attention (Kimi Team, 2025): the delta rule, with a decay for each key channel.

use linattn_kernels::Curve;

use super::{GatedDeltaNet, flops_of};
use crate::{
    Linear, Norm,
    exec::Exec,
    nn::{LowRank, Pointwise, QkvConvolution, Sequences, Target, elementwise::log_decay, project::project_each},
    ops::HeadLayout,
};

#[derive(Clone, Debug)]
pub(crate) struct Kda {
    pub layout: HeadLayout,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub b_proj: Linear,
    /// The decay. Its bias is `dt_bias`.
    pub f_proj: LowRank,
    /// The output gate.
    pub g_proj: LowRank,
    pub conv: QkvConvolution,
    /// `−exp(A_log)`, for each key channel of each value head.
    pub decay_rates: Vec<f32>,
    /// If there is one, the decay takes another form, which never passes it.
    pub lowest_decay: Option<f32>,
    /// 2 lets the transition have negative eigenvalues. Otherwise 1.
    pub largest_beta: f32,
    /// As wide as one head.
    pub norm: Norm,
    pub o_proj: Linear,
}

impl Kda {
    pub(super) fn forward(&self, exec: Exec, x: &[f32], sequences: &mut Sequences, y: Target<'_>) {
        let [q, k, v, mut beta] = project_each(exec, x, self.inputs());
        let [q, k, v] = self.conv.forward(exec, [q, k, v], sequences);
        Pointwise::Curve(Curve::Sigmoid, self.largest_beta).apply(exec, &mut beta);

        let mut decay = self.f_proj.apply(exec, x);
        match self.lowest_decay {
            // decay = −exp(A_log) · softplus(f)
            None => log_decay(exec, Curve::Softplus, &self.decay_rates, f32::MIN, &mut decay),
            // decay = lowest · sigmoid(exp(A_log) · f)
            Some(lowest) => {
                for row in decay.chunks_mut(self.decay_rates.len()) {
                    row.iter_mut().zip(&self.decay_rates).for_each(|(f, rate)| *f *= -rate);
                }
                Pointwise::Curve(Curve::Sigmoid, lowest).apply(exec, &mut decay);
            }
        }

        // With q and k of unit length: S ← exp(decay)·S;  S ← S + k ⊗ beta·(v − Sᵀk);  out = Sᵀq / √K
        let operator = (GatedDeltaNet::operator(), self.layout);
        let mut out = sequences.gated_attention(exec, operator, [&q, &k, &v], Some(&decay), Some(&beta));

        // out = rms_norm(out) · sigmoid(g), head by head
        self.norm.apply_gated(exec, &mut out, Pointwise::SIGMOID, &self.g_proj.apply(exec, x));
        self.o_proj.write(exec, &out, y);
    }

    fn inputs(&self) -> [Option<&Linear>; 4] {
        [&self.q_proj, &self.k_proj, &self.v_proj, &self.b_proj].map(Some)
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let gates = self.f_proj.flops_per_row() + self.g_proj.flops_per_row();
        let products = flops_of(self.inputs()) + gates + self.o_proj.flops_per_row();
        products + self.conv.flops_per_token() + self.layout.flops(1, 2)
    }
}
