use linattn_kernels::{MatMut, MatRef, NormParams};

use crate::{
    Engine, Float, Result,
    error::{check_eps, check_finite, check_len, try_zeros, whole_rows},
    exec::{Exec, FLOPS_PER_VALUE},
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
            exec.map_rows(y, width, |rows, y| {
                let x = T::values(x).widen(rows.start * width..rows.end * width, y);
                self.write(exec, x.map(|x| MatRef::new(x, width)), MatMut::new(y, width));
            });
        });
        Ok(())
    }

    /// `y = self(x)`, or in place without `x`, on the calling thread. A norm as wide as one head treats each head by
    /// itself.
    pub(crate) fn write(&self, exec: Exec, x: Option<MatRef<'_>>, y: MatMut<'_>) {
        self.write_from(exec, 0, x, y);
    }

    /// [`write`](Self::write) for whole groups of columns, from the column `first` on.
    pub(super) fn write_from(&self, exec: Exec, first: usize, x: Option<MatRef<'_>>, mut y: MatMut<'_>) {
        for columns in (0..y.cols()).step_by(self.group).map(|start| start..start + self.group) {
            let start = (first + columns.start) % self.width();
            let own = start..start + self.group;
            let (gain, bias) = (&self.gain[own.clone()], self.bias.as_ref().map(|bias| &bias[own]));
            let params = NormParams { center: self.center, gain, bias, eps: self.eps };
            exec.kernels.norm(params, x.map(|x| x.slice_cols(columns.clone())), y.reborrow().slice_cols(columns));
        }
    }

    /// `x = self(x)`.
    pub(crate) fn apply_in_place(&self, exec: Exec, x: &mut [f32]) {
        exec.map_rows(x, self.width(), |_, x| self.write(exec, None, MatMut::new(x, self.width())));
    }
}
