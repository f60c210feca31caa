//! Mamba-2 (Dao and Gu, 2024): gated attention with a decay for each head, in which many heads share their queries and
//! keys. The paper's C, B and x are q, k and v.

use linattn_kernels::Curve;

use super::flops_of;
use crate::{
    GatedAttention, Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Input, Pointwise, QkvConvolution, Residual, Sequences,
        elementwise::add_scaled,
        project::{Projection, plain, project_each},
        sequences::Gated,
    },
    ops::{HeadLayout, Patch},
};

#[derive(Clone, Debug)]
pub(crate) struct Mamba2 {
    pub layout: HeadLayout,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The output gate.
    pub z_proj: Linear,
    /// The time step of each value head. Its bias is `dt_bias`.
    pub dt_proj: Linear,
    pub conv: QkvConvolution,
    /// The shortest time step, and the longest.
    pub dt_limits: [f32; 2],
    /// `−exp(A_log)`, for each value head.
    pub decay_rates: Vec<f32>,
    /// D, for each value head.
    pub skip: Vec<f32>,
    /// In a group for each key head.
    pub norm: Option<(GateNorm, Norm)>,
    pub o_proj: Linear,
}

/// When the output is normalised: before or after its gate.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GateNorm {
    Before,
    After,
}

impl Mamba2 {
    pub fn operator() -> GatedAttention {
        GatedAttention::new().with_scale(1.0)
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let (heads, head_dim) = (self.layout.value_heads, self.layout.shape.value_dim);
        let [q, k, v, z, mut dt] = project_each(exec, residual.input(), self.inputs());

        // q, k, v = silu(conv1d(q, k, v))
        let [q, k, v] = self.conv.forward(exec, [q, k, v], sequences);

        // dt = clamp(softplus(dt + dt_bias));  decay = −exp(A_log) · dt
        let mut decay = Scratch::new(dt.len());
        for (dt, decay) in dt.chunks_mut(heads).zip(decay.chunks_mut(heads)) {
            for ((dt, decay), rate) in dt.iter_mut().zip(decay).zip(&self.decay_rates) {
                *dt = dt.clamp(self.dt_limits[0], self.dt_limits[1]);
                *decay = rate * *dt;
            }
        }

        // S ← exp(decay)·S + k ⊗ dt·v;  out = Sᵀq
        let mut written = Scratch::new(v.len());
        exec.map_rows(&mut written, head_dim, |heads, written| {
            let heads = v[heads.start * head_dim..].chunks(head_dim).zip(&dt[heads]);
            for (written, (v, dt)) in written.chunks_mut(head_dim).zip(heads) {
                written.iter_mut().zip(v).for_each(|(written, v)| *written = dt * v);
            }
        });
        let inputs = Gated { decay: Some(&decay), ..Gated::new(Self::operator(), self.layout, [&q, &k, &written]) };

        // out = rms_norm((out + D·v) · silu(z)), or rms_norm(out + D·v) · silu(z)
        let gate = |out: &mut Patch<'_>| {
            let z = out.of(&z);
            Pointwise::SILU.gate(exec, out.values.reborrow(), z);
        };
        let out = sequences.gated_attention(exec, inputs, None, &|out| {
            let (v, skip) = (out.of(&v), &self.skip[out.cols().start / head_dim..]);
            for row in 0..v.rows() {
                let heads = out.values.row(row).chunks_mut(head_dim).zip(v.row(row).chunks(head_dim));
                heads.zip(skip).for_each(|((out, v), &skip)| add_scaled(out, skip, v));
            }
            if !matches!(self.norm, Some((GateNorm::Before, _))) {
                gate(out);
            }
        });
        let normed = Input::normed(&out, self.norm.as_ref().map(|(_, norm)| norm));
        if let Some((GateNorm::Before, _)) = self.norm {
            let gated = normed.prepare(exec, heads * head_dim, None).finish(exec, &gate);
            return self.o_proj.write(exec, &gated, residual.output());
        }
        self.o_proj.write(exec, normed, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 5] {
        let [q, k, v, z] = [&self.q_proj, &self.k_proj, &self.v_proj, &self.z_proj].map(plain);
        [q, k, v, z, Some(Projection::Through(&self.dt_proj, Pointwise::Curve(Curve::Softplus, 1.0)))]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        flops_of(self.inputs()) + self.conv.flops_per_token() + self.layout.flops(1, 1) + self.o_proj.flops_per_row()
    }
}
