use linattn_kernels::{MatMut, MatRef, NormParams};

use crate::{
    Engine, Float, Result,
    error::{check_eps, check_finite, check_len, try_zeros, whole_rows},
    exec::{Exec, Scratch},
    limits,
};

/// A norm waits for memory: a value takes about as long as this many FLOPs of a projection.
pub(super) const FLOPS_PER_VALUE: usize = 64;

/// RMSNorm or LayerNorm over the last axis, computed in `f32`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub(crate) center: bool,
    pub(crate) gain: Vec<f32>,
    pub(crate) bias: Option<Vec<f32>>,
    pub(crate) eps: f32,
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
        Ok(Self { center: true, gain: gain.to_vec(), bias: bias.map(<[f32]>::to_vec), eps })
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
                self.apply(exec, x, y);
            });
        });
        Ok(())
    }

    /// `y = self(x)`, or in place without `x`, on the calling thread.
    pub(crate) fn apply(&self, exec: Exec, x: Option<&[f32]>, y: &mut [f32]) {
        let params = NormParams { center: self.center, gain: &self.gain, bias: self.bias.as_deref(), eps: self.eps };
        exec.kernels.norm(params, x.map(|x| MatRef::new(x, self.width())), MatMut::new(y, self.width()));
    }

    pub(crate) fn to_scratch(&self, exec: Exec, x: &[f32]) -> Scratch {
        let mut y = Scratch::new(x.len());
        self.apply(exec, Some(x), &mut y);
        y
    }
}
