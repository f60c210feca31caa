use linattn_kernels::{MatMut, MatRef, NormParams};

use super::Pointwise;
use crate::{
    Engine, Float, Result,
    error::{check_eps, check_finite, check_len, try_zeros, whole_rows},
    exec::{Exec, FLOPS_PER_VALUE, Scratch},
    limits,
};

/// RMSNorm or LayerNorm over the last axis, computed in `f32`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub(crate) center: bool,
    pub(crate) gain: Vec<f32>,
    pub(crate) bias: Option<Vec<f32>>,
    pub(crate) eps: f32,
    /// The columns that share a mean and a variance. They divide the width.
    pub(crate) group: usize,
}

impl Norm {
    /// RMSNorm: `x / √(mean(x²) + eps) · gain`.
    pub fn rms(gain: &[f32], eps: f32) -> Result<Self> {
        Self::layer(gain, None, eps).map(|norm| Self { center: false, ..norm })
    }

    /// LayerNorm: `(x − mean(x)) / √(variance(x) + eps) · gain + bias`.
    pub fn layer(gain: &[f32], bias: Option<&[f32]>, eps: f32) -> Result<Self> {
        limits::positive("the norm's width", gain.len(), limits::MAX_WIDTH)?;
        check_eps("the norm's eps", eps)?;
        check_finite("the gain", gain, 0, &[gain.len()])?;
        if let Some(bias) = bias {
            check_len("the bias", bias.len(), &[gain.len()])?;
            check_finite("the bias", bias, 0, &[gain.len()])?;
        }
        Ok(Self { center: true, gain: gain.to_vec(), bias: bias.map(<[f32]>::to_vec), eps, group: gain.len() })
    }

    /// Normalises each of `groups` equal parts of a row by itself.
    pub(crate) fn in_groups(self, groups: usize) -> Self {
        Self { group: self.width() / groups, ..self }
    }

    /// The width of a row.
    pub fn width(&self) -> usize {
        self.gain.len()
    }

    /// Normalises each row of `x`.
    pub fn forward<T: Float>(&self, engine: &Engine, x: &[T]) -> Result<Vec<f32>> {
        let mut y = try_zeros(x.len())?;
        self.forward_into(engine, x, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into<T: Float>(&self, engine: &Engine, x: &[T], y: &mut [f32]) -> Result<()> {
        let width = self.width();
        let rows = whole_rows("the input", x.len(), width)?;
        check_len("the output", y.len(), &[rows, width])?;
        engine.run(x.len() * FLOPS_PER_VALUE, |exec| {
            exec.slice_blocks(y, width, width * FLOPS_PER_VALUE, |exec, rows, y| {
                let x = T::values(x).widen(rows.start * width..rows.end * width, y);
                self.write(exec, x, y);
            });
        });
        Ok(())
    }

    /// `y = self(x)`, or in place without `x`, on the calling thread.
    pub(crate) fn write(&self, exec: Exec, x: Option<&[f32]>, y: &mut [f32]) {
        let (x, mut y) = (x.map(|x| MatRef::new(x, self.width())), MatMut::new(y, self.width()));
        for columns in (0..self.width()).step_by(self.group).map(|start| start..start + self.group) {
            let (gain, bias) = (&self.gain[columns.clone()], self.bias.as_ref().map(|bias| &bias[columns.clone()]));
            let (params, own) =
                (NormParams { center: self.center, gain, bias, eps: self.eps }, y.split_cols(self.group));
            y = own.1;
            exec.kernels.norm(params, x.map(|x| x.slice_cols(columns)), own.0);
        }
    }

    /// `self(x)`.
    pub(crate) fn apply(&self, exec: Exec, x: &[f32]) -> Scratch {
        let (width, mut y) = (self.width(), Scratch::new(x.len()));
        exec.map_rows(&mut y, width, |rows, y| self.write(exec, Some(&x[rows.start * width..rows.end * width]), y));
        y
    }

    /// `x = self(x)`. A norm as wide as one head treats each head by itself.
    pub(crate) fn apply_in_place(&self, exec: Exec, x: &mut [f32]) {
        exec.map_rows(x, self.width(), |_, x| self.write(exec, None, x));
    }

    /// `x = self(x) · activation(gate)`.
    pub(crate) fn apply_gated(&self, exec: Exec, x: &mut [f32], activation: Pointwise, gate: &[f32]) {
        let width = self.width();
        exec.map_rows(x, width, |rows, x| {
            self.write(exec, None, x);
            activation.gate_here(exec, x, &gate[rows.start * width..rows.end * width]);
        });
    }
}
