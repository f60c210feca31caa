//! Kimi's delta attention (Kimi Team, 2025): the delta rule, with a decay for each key channel.

use linattn_kernels::{Curve, MatMut};

use super::{GatedDeltaNet, flops_of, gated_norm};
use crate::{
    Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Factored, Pointwise, QkvConvolution, Residual, Sequences,
        project::{Projection, plain, project_each},
        sequences::Gated,
    },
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
    pub f_proj: Factored,
    /// The output gate.
    pub g_proj: Factored,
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
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let [q, k, v, beta, f, g] = project_each(exec, residual.input(), self.inputs());
        let [q, k, v] = self.conv.forward(exec, [q, k, v], sequences);
        let decay = self.decay(exec, f);

        // With q and k of unit length: S ← exp(decay)·S;  S ← S + k ⊗ beta·(v − Sᵀk);  out = Sᵀq / √K
        let inputs = Gated::new(GatedDeltaNet::operator(), self.layout, [&q, &k, &v]);
        let inputs = Gated { decay: Some(&decay), beta: Some(&beta), ..inputs };

        // out = rms_norm(out) · sigmoid(g), head by head
        let gate = self.g_proj.finish(exec, g, self.gate_projection());
        let finish = gated_norm(exec, &self.norm, Pointwise::SIGMOID, &gate);
        let out = sequences.gated_attention(exec, inputs, Some(&self.o_proj), &finish);
        self.o_proj.write(exec, &out, residual.output());
    }

    fn gate_projection(&self) -> Projection<'_> {
        Projection::Through(&self.g_proj.up, Pointwise::IDENTITY)
    }

    fn decay_projection(&self) -> Projection<'_> {
        let (linear, factors) = (&self.f_proj.up, &self.decay_rates);
        match self.lowest_decay {
            // decay = −exp(A_log) · softplus(f)
            None => Projection::LogDecay { linear, curve: Curve::Softplus, factors, floor: f32::MIN },
            Some(_) => Projection::Through(linear, Pointwise::IDENTITY),
        }
    }

    fn decay(&self, exec: Exec, f: Scratch) -> Scratch {
        let (mut decay, factors) = (self.f_proj.finish(exec, f, self.decay_projection()), &self.decay_rates);
        let Some(lowest) = self.lowest_decay else { return decay };
        // decay = lowest · sigmoid(exp(A_log) · f)
        exec.map_rows(&mut decay, factors.len(), |_, rows| {
            for row in rows.chunks_mut(factors.len()) {
                row.iter_mut().zip(factors).for_each(|(f, rate)| *f *= -rate);
            }
            Pointwise::Curve(Curve::Sigmoid, lowest).apply_to(exec, MatMut::new(rows, factors.len()));
        });
        decay
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 6] {
        let beta = Projection::Through(&self.b_proj, Pointwise::Curve(Curve::Sigmoid, self.largest_beta));
        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(plain);
        [q, k, v, Some(beta), self.f_proj.first(self.decay_projection()), self.g_proj.first(self.gate_projection())]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let products = flops_of([&self.q_proj, &self.k_proj, &self.v_proj, &self.b_proj, &self.o_proj].map(plain));
        let gates = self.f_proj.flops_per_row() + self.g_proj.flops_per_row();
        products + gates + self.conv.flops_per_token() + self.layout.flops(1, 2)
    }
}
