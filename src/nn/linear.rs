use std::fmt;

use half::{bf16, slice::HalfFloatSliceExt};
use linattn_kernels::{DEPTH_BLOCK, Epilogue, MatMut, MatRef, Packed, Rounding};

use super::{
    Input, Pointwise, Target,
    elementwise::add_scaled,
    project::{Projection, plain, project, project_each, work},
};
use crate::{
    Engine, Precision, Result,
    error::{check_finite, check_len, try_zeros, whole_rows},
    exec::{Exec, Scratch},
    limits,
    ops::Patch,
};

/// The projection `y = x·Wᵀ + b`, with its weights packed once for every back end.
#[derive(Clone)]
pub struct Linear {
    pub(crate) weights: Packed,
    pub(crate) bias: Option<Vec<f32>>,
    /// What the result is multiplied by, with its bias.
    pub(crate) factor: f32,
}

impl Linear {
    /// Packs `weight`, of shape `[outputs, inputs]` as in PyTorch. All values must be finite.
    pub fn new(weight: &[f32], [outputs, inputs]: [usize; 2], bias: Option<&[f32]>) -> Result<Self> {
        Self::check(weight.len(), [outputs, inputs], bias)?;
        check_finite("the weight", weight, 0, &[outputs, inputs])?;
        Ok(Self {
            weights: Packed::new(weight, outputs, inputs, DEPTH_BLOCK),
            bias: bias.map(<[f32]>::to_vec),
            factor: 1.0,
        })
    }

    /// As [`new`](Self::new), for weights that stay bf16 in memory. Arithmetic is still `f32`.
    pub fn from_bf16(weight: &[bf16], [outputs, inputs]: [usize; 2], bias: Option<&[f32]>) -> Result<Self> {
        Self::check(weight.len(), [outputs, inputs], bias)?;
        for (output, row) in weight.chunks(inputs).enumerate() {
            if !row.iter().fold(true, |finite, value| finite & value.is_finite()) {
                check_finite("the weight", &row.to_f32_vec(), output * inputs, &[outputs, inputs])?;
            }
        }
        let weights = Packed::from_bf16(weight.reinterpret_cast(), outputs, inputs, DEPTH_BLOCK);
        Ok(Self { weights, bias: bias.map(<[f32]>::to_vec), factor: 1.0 })
    }

    fn check(weights: usize, [outputs, inputs]: [usize; 2], bias: Option<&[f32]>) -> Result<()> {
        limits::positive("the number of outputs", outputs, limits::MAX_WIDTH)?;
        limits::positive("the number of inputs", inputs, limits::MAX_WIDTH)?;
        check_len("the weight", weights, &[outputs, inputs])?;
        bias.iter().try_for_each(|bias| {
            check_len("the bias", bias.len(), &[outputs])?;
            check_finite("the bias", bias, 0, &[outputs])
        })
    }

    /// The width of an input row.
    pub fn inputs(&self) -> usize {
        self.weights.inputs()
    }

    /// The width of an output row.
    pub fn outputs(&self) -> usize {
        self.weights.outputs()
    }

    /// Projects each row of `x`.
    pub fn forward(&self, engine: &Engine, x: &[f32]) -> Result<Vec<f32>> {
        let mut y = try_zeros(whole_rows("the input", x.len(), self.inputs())?.saturating_mul(self.outputs()))?;
        self.forward_into(engine, x, &mut y).map(|()| y)
    }

    /// [`forward`](Self::forward) into the caller's buffer.
    pub fn forward_into(&self, engine: &Engine, x: &[f32], y: &mut [f32]) -> Result<()> {
        let rows = whole_rows("the input", x.len(), self.inputs())?;
        check_len("the output", y.len(), &[rows, self.outputs()])?;
        let flops = work(rows, self.flops_per_row());
        engine.try_run(flops, engine.may_interrupt(flops, 0), |exec| self.write(exec, x, Target::Overwrite(y)))
    }

    /// Multiplies its result. In the weights, the factor would round them again.
    pub(crate) fn times(self, factor: f32) -> Self {
        Self { factor: self.factor * factor, ..self }
    }

    pub(crate) fn flops_per_row(&self) -> usize {
        2 * self.inputs() * self.outputs()
    }

    /// `self(x)`.
    pub(crate) fn apply<'x>(&self, exec: Exec, x: impl Into<Input<'x>>) -> Scratch {
        let [y] = project_each(exec, x.into(), [plain(self)]);
        y
    }

    /// As a table of embeddings: the row of weights for each of `ids`, which have been checked.
    pub(crate) fn look_up(&self, exec: Exec, ids: &[u32]) -> Scratch {
        let (width, mut y) = (self.inputs(), Scratch::new(ids.len() * self.inputs()));
        exec.map_rows(&mut y, width, |tokens, rows| {
            rows.chunks_mut(width).zip(&ids[tokens]).for_each(|(row, &id)| self.weights.unpack_row(id as usize, row));
        });
        y
    }

    /// Puts `self(x)` in `y`.
    pub(crate) fn write<'x>(&self, exec: Exec, x: impl Into<Input<'x>>, y: Target<'_>) {
        let (projection, y) = match y {
            Target::Overwrite(y) => (Projection::Through(self, Pointwise::IDENTITY), y),
            Target::Add(y) => (Projection::Add(self), y),
        };
        project(exec, x.into(), [Some((projection, Patch::new(y, self.outputs())))]);
    }

    /// Projects `x`, which is ready, onto as many outputs as `y` has columns, on the calling thread.
    pub(crate) fn write_tile(
        &self,
        exec: Exec,
        x: Input<'_>,
        first_output: usize,
        epilogue: Epilogue<'_>,
        mut y: MatMut<'_>,
    ) {
        if self.factor == 1.0 {
            return self.write_unscaled(exec, x, first_output, epilogue, y);
        }
        let (width, mut unscaled) = (y.cols(), Scratch::new(y.rows() * y.cols()));
        self.write_unscaled(exec, x, first_output, Epilogue::default(), MatMut::new(&mut unscaled, width));
        for (row, unscaled) in unscaled.chunks(width).enumerate() {
            if !epilogue.accumulate {
                y.row(row).fill(0.0);
            }
            add_scaled(y.row(row), self.factor, unscaled);
        }
        exec.kernels.activate(epilogue.activation, y);
    }

    fn write_unscaled(&self, exec: Exec, x: Input<'_>, first_output: usize, epilogue: Epilogue<'_>, y: MatMut<'_>) {
        let (weights, epilogue) = (&self.weights, Epilogue { bias: self.bias.as_deref(), ..epilogue });
        match self.rounding(exec).and_then(|rounding| x.rounded(rounding)) {
            Some(x) => exec.kernels.project_rounded(x, weights, first_output, epilogue, y),
            None => exec.kernels.project(MatRef::new(x.values, self.inputs()), weights, first_output, epilogue, y),
        }
    }

    /// How it wants its inputs, if not as they are.
    pub(crate) fn rounding(&self, exec: Exec) -> Option<Rounding> {
        exec.kernels.rounding(self.weights.storage()).filter(|_| exec.precision == Precision::Fast)
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = [self.outputs(), self.inputs()];
        f.debug_struct("Linear").field("shape", &shape).field("bias", &self.bias.is_some()).finish()
    }
}

/// A projection through a narrow layer: `up(activation(down(x)))`.
#[derive(Clone, Debug)]
pub(crate) struct LowRank {
    pub down: Linear,
    pub activation: Pointwise,
    pub up: Linear,
}

impl LowRank {
    /// The first half, for a layer that has other projections of the same rows.
    pub(super) fn narrow(&self) -> Projection<'_> {
        Projection::Through(&self.down, self.activation)
    }

    /// `f(self(x))`.
    pub(super) fn apply(&self, exec: Exec, x: &[f32], f: Pointwise) -> Scratch {
        let [narrow] = project_each(exec, x.into(), [Some(self.narrow())]);
        let [y] = project_each(exec, (&narrow).into(), [Some(Projection::Through(&self.up, f))]);
        y
    }

    pub fn flops_per_row(&self) -> usize {
        self.down.flops_per_row() + self.up.flops_per_row()
    }
}
