//! LFM's gated short convolution. All that it remembers of a stream is its last few inputs.

use std::array;

use linattn_kernels::{MatMut, MatRef, StateShape};

use super::flops_of;
use crate::{
    Linear,
    exec::Exec,
    nn::{
        Activations, Convolution, Pointwise, Residual, Sequences,
        project::{Projection, plain, project_each},
    },
    ops::HeadLayout,
};

#[derive(Clone, Debug)]
pub(crate) struct ShortConv {
    /// The gate before the convolution.
    pub b_proj: Linear,
    /// The gate after it.
    pub c_proj: Linear,
    pub x_proj: Linear,
    pub conv: Convolution,
    pub o_proj: Linear,
}

impl ShortConv {
    /// One head without keys, whose state has no matrix.
    pub(super) fn layout(&self) -> HeadLayout {
        HeadLayout::new([1; 3], StateShape { key_dim: 0, value_dim: self.conv.channels() })
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let width = self.conv.channels();
        let [b, c, mut x] = project_each(exec, residual.input(), self.inputs());

        // out = c · conv1d(b · x)
        exec.map_rows(&mut x, width, |rows, x| {
            exec.kernels.multiply(MatMut::new(x, width), MatRef::new(&b, width).slice_rows(rows));
        });
        let [out] = Convolution::forward(array::from_ref(&self.conv), exec, [&x], [Pointwise::IDENTITY], sequences);
        let out = Activations::new(out, width, self.o_proj.rounding(exec)).finish(exec, &|out| {
            let c = out.of(&c);
            exec.kernels.multiply(out.values.reborrow(), c);
        });
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 3] {
        [&self.b_proj, &self.c_proj, &self.x_proj].map(plain)
    }

    pub(super) fn flops_per_token(&self) -> usize {
        flops_of(self.inputs()) + 2 * self.conv.taps.len() + self.o_proj.flops_per_row()
    }
}
