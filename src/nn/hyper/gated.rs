//! Qwen's gated residual: a gate for every value that is read, and a weight for every stream that is written.

use linattn_kernels::{Curve, MatMut, MatRef};

use super::{blend, run_apart};
use crate::{
    Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Input, Pointwise, Residual,
        elementwise::add_scaled,
        ends::scale,
        project::{Projection, plain, project_each},
    },
};

/// With `x = norm(streams)`: the mean over the streams of `sigmoid(up(silu(down(x) / count))) · x`.
#[derive(Clone, Debug)]
pub(crate) struct GatedRead {
    /// It has a group for each stream.
    pub norm: Norm,
    pub down: Linear,
    pub up: Linear,
}

/// `streams += 2 · sigmoid(inject(x) / count) · layer(read(streams))`.
#[derive(Clone, Debug)]
pub(crate) struct GatedConnection {
    pub read: GatedRead,
    pub inject: Linear,
}

impl GatedRead {
    pub fn count(&self) -> usize {
        self.norm.width() / self.norm.group
    }

    /// Fills `y`, and returns `inject(x) / count`.
    pub(super) fn forward(&self, exec: Exec, streams: &[f32], inject: Option<&Linear>, y: &mut [f32]) -> Scratch {
        let (width, share) = (self.norm.width(), 1.0 / self.count() as f32);
        let x = Input::normed(streams, Some(&self.norm)).prepare(exec, width, self.down.rounding(exec));
        let [mut narrow, mut injected] = project_each(exec, (&x).into(), [plain(&self.down), plain(inject)]);
        scale(&mut narrow, share);
        scale(&mut injected, share);
        Pointwise::SILU.apply(exec, &mut narrow);

        let gates = Projection::Through(&self.up, Pointwise::SIGMOID);
        let [mut gated] = project_each(exec, (&narrow).into(), [Some(gates)]);
        exec.map_rows(&mut gated, width, |rows, gated| {
            exec.kernels.multiply(MatMut::new(gated, width), MatRef::new(&x, width).slice_rows(rows));
        });
        blend(exec, &gated, self.norm.group, y, |_, _| share);
        injected
    }
}

impl GatedConnection {
    pub(super) fn forward(&self, exec: Exec, streams: &mut [f32], layer: impl FnOnce(Residual<'_>)) {
        let (count, d_model) = (self.read.count(), self.read.norm.group);
        let mut x = Scratch::new(streams.len() / count);
        let mut weights = self.read.forward(exec, streams, Some(&self.inject), &mut x);
        Pointwise::Curve(Curve::Sigmoid, 2.0).apply(exec, &mut weights);

        let y = run_apart(&x, layer);
        exec.map_rows(streams, d_model, |rows, streams| {
            for (row, stream) in rows.zip(streams.chunks_mut(d_model)) {
                add_scaled(stream, weights[row], &y[row / count * d_model..]);
            }
        });
    }

    pub(super) fn flops_per_token(&self) -> usize {
        [&self.read.down, &self.read.up, &self.inject].map(Linear::flops_per_row).iter().sum()
    }
}
