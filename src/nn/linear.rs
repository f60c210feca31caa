use std::{fmt, ops::Range};

use half::{bf16, slice::HalfFloatSliceExt};
use linattn_kernels::{Activation, DEPTH_BLOCK, Epilogue, MatMut, MatRef, PANEL, Packed};

use crate::{
    Engine, Result,
    error::{check_finite, check_len, try_zeros, whole_rows},
    exec::Exec,
    limits,
};

/// A product with few rows takes about as long as one with this many: it waits for the weights.
pub(crate) const WEIGHT_TRAFFIC_IN_ROWS: usize = 12;

/// The projection `y = x·Wᵀ + b`, with its weights packed once for every back end.
#[derive(Clone)]
pub struct Linear {
    pub(crate) weights: Packed,
    pub(crate) bias: Option<Vec<f32>>,
}

impl Linear {
    /// Packs `weight`, of shape `[outputs, inputs]` as in PyTorch. All values must be finite.
    pub fn new(weight: &[f32], [outputs, inputs]: [usize; 2], bias: Option<&[f32]>) -> Result<Self> {
        Self::check(weight.len(), [outputs, inputs], bias)?;
        check_finite("the weight", weight, 0, &[outputs, inputs])?;
        Ok(Self { weights: Packed::new(weight, outputs, inputs, DEPTH_BLOCK), bias: bias.map(<[f32]>::to_vec) })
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
        Ok(Self { weights, bias: bias.map(<[f32]>::to_vec) })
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
        engine
            .run(rows.max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(self.flops_per_row()), |exec| self.write(exec, x, y));
        Ok(())
    }

    pub(crate) fn flops_per_row(&self) -> usize {
        2 * self.inputs() * self.outputs()
    }

    /// `y = self(x)`.
    pub(crate) fn write(&self, exec: Exec, x: &[f32], y: &mut [f32]) {
        self.apply(exec, x, false, Activation::Identity, y);
    }

    /// `y += self(x)`.
    pub(crate) fn add(&self, exec: Exec, x: &[f32], y: &mut [f32]) {
        self.apply(exec, x, true, Activation::Identity, y);
    }

    /// `y = activation(self(x))`, with `y` added first if `accumulate`.
    pub(crate) fn apply(&self, exec: Exec, x: &[f32], accumulate: bool, activation: Activation, y: &mut [f32]) {
        self.spread(exec, x, 0..self.outputs(), Epilogue { bias: self.bias.as_deref(), accumulate, activation }, y);
    }

    /// [`write`](Self::write) for a range of outputs that starts at a multiple of [`PANEL`].
    pub(crate) fn write_outputs(&self, exec: Exec, x: &[f32], outputs: Range<usize>, y: &mut [f32]) {
        self.spread(exec, x, outputs, Epilogue { bias: self.bias.as_deref(), ..Epilogue::default() }, y);
    }

    /// The same on the calling thread, for as many outputs as `y` has columns.
    pub(crate) fn write_columns(&self, exec: Exec, x: MatRef<'_>, first_output: usize, y: MatMut<'_>) {
        let epilogue = Epilogue { bias: self.bias.as_deref(), ..Epilogue::default() };
        exec.kernels.project(x, &self.weights, first_output, epilogue, y);
    }

    fn spread(&self, exec: Exec, x: &[f32], outputs: Range<usize>, epilogue: Epilogue<'_>, y: &mut [f32]) {
        // The widest register tile.
        const STRIP: usize = 4 * PANEL;
        let (x, y) = (MatRef::new(x, self.inputs()), MatMut::new(y, outputs.len()));
        let flops_per_row = 2 * self.inputs() * outputs.len();
        exec.row_blocks(y.rows(), flops_per_row, y, MatMut::split_rows, |exec, rows, y| {
            let parts = exec.threads_for(rows.len().max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(flops_per_row));
            let x = x.slice_rows(rows);
            exec.split((outputs.clone(), STRIP), parts, y, &MatMut::split_cols, &|exec, columns, y| {
                exec.kernels.project(x, &self.weights, columns.start, epilogue, y);
            });
        });
    }

    /// Fills `row` with the weights of one output, as an embedding table does.
    pub(crate) fn weight_row(&self, output: usize, row: &mut [f32]) {
        self.weights.unpack_row(output, row);
    }

    /// The size of the weights in memory.
    pub(crate) fn bytes(&self) -> usize {
        self.weights.bytes()
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = [self.outputs(), self.inputs()];
        f.debug_struct("Linear").field("shape", &shape).field("bias", &self.bias.is_some()).finish()
    }
}
