//! Hands a model its weights by name, and keeps track of them: what is left over, their size and their fingerprint.
//!
//! A module, such as `layers.0.attn.q_proj`, has a `.weight` and perhaps a `.bias`.

use std::collections::BTreeMap;

use linattn_kernels::{Random, Storage};

use super::{
    Fingerprint, LoadOptions, Matrix, Quantization, Summary, Tensor, Tensors,
    matrix::transposed,
    names::{unnested, unwrapped},
    store::Store,
};
use crate::{Error, Linear, Precision, Result, limits, nn::Convolution};

pub(crate) struct Weights<'a> {
    tensors: &'a Tensors,
    options: &'a LoadOptions,
    prefix: String,
    /// The tensors under the prefix that have not been taken yet, by their names without it.
    unused: BTreeMap<String, &'a Tensor>,
    /// Turns the names of transformers into those of a GGUF file.
    gguf_name: Option<fn(&str) -> String>,
    is_mlx: bool,
    /// Makes up every weight in place of `tensors`: Xavier-uniform matrices, unit gains and no biases.
    random: Option<Random>,
    fingerprint: Fingerprint,
    store: Store,
    /// The number of weights that have been packed, and that there are.
    progress: (u64, u64),
    pub summary: Summary,
}

impl<'a> Weights<'a> {
    /// `fingerprint` has had the config.
    pub fn new(tensors: &'a Tensors, options: &'a LoadOptions, mut fingerprint: Fingerprint) -> Result<Self> {
        let mut prefix = unwrapped(&options.prefix);
        // `layers.1` must not take in `layers.10`; but `attn_`, as in `attn_w_q`, takes no dot.
        if prefix.ends_with(|last| !['.', '_'].contains(&last)) {
            prefix.push('.');
        }
        tensors.check_room_for_names()?;
        let mut unused = BTreeMap::new();
        for (stored, tensor) in &tensors.entries {
            let Some(name) = unwrapped(stored).strip_prefix(&prefix).map(String::from) else { continue };
            if let Some(twin) = unused.insert(name, tensor) {
                return Err(Error::format(format!("tensors {:?} and {stored:?} are the same weight", twin.name)));
            }
        }
        let is_filter = |name: &str| name.ends_with("conv1d.weight") || name.ends_with(".conv.weight");
        fingerprint.by_value &= options.quantize.is_none();
        Ok(Self {
            tensors,
            options,
            prefix,
            is_mlx: unused.iter().any(|(name, it)| is_filter(name) && matches!(it.shape[..], [_, taps, 1] if taps > 1)),
            unused,
            gguf_name: None,
            random: None,
            fingerprint,
            store: Store::default(),
            progress: (0, 0),
            summary: Summary::new(),
        })
    }

    pub fn with_gguf_names(self, gguf_name: Option<fn(&str) -> String>) -> Self {
        Self { gguf_name, ..self }
    }

    pub fn with_seed(self, seed: Option<u64>) -> Self {
        Self { random: seed.map(Random::new), ..self }
    }

    /// Whether the weights are as llama.cpp's converter leaves them.
    pub fn is_gguf(&self) -> bool {
        self.gguf_name.is_some()
    }

    /// Whether MLX saved the weights. It has the taps of a convolution before its last axis.
    pub fn is_mlx(&self) -> bool {
        self.is_mlx
    }

    /// Lets the tensors that `is_skipped` picks by their stored names go unused. Those of a `kind` are reported.
    pub fn skip(&mut self, kind: Option<&'static str>, is_skipped: impl Fn(&str) -> bool) {
        let count = self.unused.extract_if(.., |name, _| is_skipped(name)).count();
        if let Some(kind) = kind.filter(|_| count > 0) {
            *self.summary.skipped.entry(kind).or_default() += count;
        }
    }

    /// Gives another name to each tensor for which `new_name` has one that is free.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        let renamed: Vec<_> = self.unused.keys().filter_map(|old| Some((old.clone(), new_name(old)?))).collect();
        for (old, new) in renamed {
            if !self.unused.contains_key(&new) {
                let tensor = self.unused.remove(&old).expect("it was listed");
                self.unused.insert(new, tensor);
            }
        }
    }

    /// Fails, before anything is read, unless all that has not been skipped fits in memory or can be paged.
    pub fn check_room(&mut self) -> Result<()> {
        let held_as = |tensor: &Tensor| self.storage_for(tensor.storage().unwrap_or(Storage::F32), tensor.row_len());
        let tensors: Vec<_> = self.unused.values().map(|&tensor| (tensor, held_as(tensor))).collect();
        self.progress.1 = tensors.iter().map(|(tensor, _)| tensor.len() as u64).sum();
        limits::at_most("the number of weights", self.progress.1, limits::MAX_WEIGHTS)?;
        self.store = Store::new(&tensors, self.options, &self.fingerprint)?;
        Ok(())
    }

    /// Fails unless every tensor has been taken or skipped, from files that did not change meanwhile.
    pub fn finish(self) -> Result<Summary> {
        if !self.unused.is_empty() {
            return Err(Error::UnusedTensors {
                names: self.unused.values().map(|tensor| tensor.name.clone()).collect(),
            });
        }
        self.tensors.check_unchanged()?;
        let precision = self.options.precision.unwrap_or(self.summary.precision);
        Ok(Summary { fingerprint: self.store.finish(&self.fingerprint), precision, ..self.summary })
    }

    fn stored_name(&self, name: &str) -> String {
        self.gguf_name.map_or_else(|| name.into(), |rename| rename(name))
    }

    /// The shape of a tensor, by its whole name, if it is there and has not been taken.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.unused.get(&self.stored_name(name)).map(|tensor| &tensor.shape[..])
    }

    /// Whether a module's weight is there and has not been taken.
    pub fn has(&self, module: &str) -> bool {
        self.shape(&format!("{module}.weight")).is_some()
    }

    /// What comes before `module` in the name of its weight, such as `model.language_model.`, if that is there.
    pub fn root_of(&self, module: &str) -> Option<String> {
        let weight = format!("{module}.weight");
        if self.is_gguf() {
            return ["", "model."].into_iter().find(|root| self.has(&format!("{root}{module}"))).map(String::from);
        }
        self.unused.keys().find(|name| unnested(name) == weight).map(|name| name[..name.len() - weight.len()].into())
    }

    /// Whether any name under the prefix starts with `start`, taken or not.
    pub fn has_had(&self, start: &str) -> bool {
        let start = format!("{}{start}", self.prefix);
        self.tensors.names().any(|name| unwrapped(name).starts_with(&start))
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        if let Some(random) = &mut self.random {
            return Tensor::made_up(random, name, shape);
        }
        let name = self.stored_name(name);
        let missing = || self.tensors.missing(&format!("{}{name}", self.prefix), shape);
        let mut tensor = self.unused.remove(&name).ok_or_else(missing)?.clone();
        // GGUF files leave out axes of size 1.
        let long_axes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        if self.is_gguf() && long_axes(&tensor.shape) == long_axes(shape) {
            tensor.shape = shape.into();
        }
        tensor.with_shape(shape)
    }

    /// A tensor's values, which must then go into a [`Matrix`] or be [recorded](Self::tensor).
    pub fn read(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.take(name, shape)?.read_all()
    }

    fn read_bias(&mut self, module: &str, len: usize) -> Result<Option<Vec<f32>>> {
        let name = format!("{module}.bias");
        self.shape(&name).is_some().then(|| self.read(&name, &[len])).transpose()
    }

    fn record(&mut self, values: &[f32]) {
        self.fingerprint.tensor(values);
        self.summary.bytes_per_token += size_of_val(values);
    }

    /// Any small tensor, by its whole name.
    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.read(name, shape).inspect(|values| self.record(values))
    }

    /// A short list of 64-bit integers, by its whole name.
    pub fn integers(&mut self, name: &str, len: usize) -> Result<Vec<i64>> {
        let values = self.take(name, &[len])?.read_integers()?;
        self.fingerprint.bytes(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
        Ok(values)
    }

    pub fn gain(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        self.tensor(&format!("{module}.weight"), &[len])
    }

    pub fn bias(&mut self, module: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.read_bias(module, len).inspect(|bias| self.record(bias.as_deref().unwrap_or_default()))
    }

    /// The filters of `N` convolutions, with this many channels each, that are stored as one.
    pub fn convolutions<const N: usize>(
        &mut self,
        module: &str,
        channels: [usize; N],
        taps: usize,
    ) -> Result<[Convolution; N]> {
        let all = channels.iter().sum();
        let shape = if self.is_mlx { [all, taps, 1] } else { [all, 1, taps] };
        let (weight, bias) = (self.tensor(&format!("{module}.weight"), &shape)?, self.bias(module, all)?);
        Ok(Convolution::split(&weight, bias.as_deref(), channels, taps))
    }

    /// A module's weight, `[outputs, inputs]`, with its bias if it has one.
    pub fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Matrix> {
        let matrix = Matrix::new(self.take(&format!("{module}.weight"), &shape)?, self.read_bias(module, shape[0])?);
        self.with_factors(matrix, 1)
    }

    /// The rows of all the matrices in a tensor of shape `[matrices, outputs, inputs]`, by its whole name.
    pub fn stacked_matrices(&mut self, name: &str, shape: [usize; 3]) -> Result<Matrix> {
        let matrix = Matrix::new(self.take(name, &shape)?, None);
        self.with_factors(matrix, shape[0])
    }

    /// A GGUF file has `NAME.scale` for each of `count` NVFP4 matrices.
    fn with_factors(&mut self, matrix: Matrix, count: usize) -> Result<Matrix> {
        if !matches!(matrix.tensor.storage(), Ok(Storage::Nvfp4)) {
            return Ok(matrix);
        }
        let module = matrix.tensor.name.trim_end_matches(".weight");
        // It is for rounding the inputs to NVFP4 too.
        self.unused.remove(&format!("{module}.input_scale"));
        let scale = format!("{module}.scale");
        let factors = self.shape(&scale).is_some().then(|| self.read(&scale, &[count])).transpose()?;
        Ok(Matrix { factors: factors.unwrap_or_default(), ..matrix })
    }

    /// The matrix of a tensor that is stored as `[inputs, outputs]`, perhaps flattened, and the bias of `module`.
    pub fn transposed_matrix(&mut self, name: &str, module: &str, [outputs, inputs]: [usize; 2]) -> Result<Matrix> {
        let is_flat = self.shape(name) == Some(&[inputs * outputs]);
        let stored = if is_flat { self.read(name, &[inputs * outputs]) } else { self.read(name, &[inputs, outputs]) }?;
        let values = transposed(&stored, outputs);
        Ok(Matrix::new(Tensor::from_values(name, &[outputs, inputs], values), self.read_bias(module, outputs)?))
    }

    pub fn linear(&mut self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        let matrix = self.matrix(module, shape)?;
        self.pack(matrix)
    }

    /// Rows that are not whole blocks stay as they are.
    fn storage_for(&self, stored: Storage, inputs: usize) -> Storage {
        let wanted = self.options.quantize.map(Quantization::storage);
        wanted.filter(|wanted| inputs.is_multiple_of(wanted.block_len())).unwrap_or(stored)
    }

    /// Reads a matrix, and quantises it if that was asked for.
    pub fn pack(&mut self, matrix: Matrix) -> Result<Linear> {
        let stored = matrix.tensor.storage()?;
        if stored.is_quantized() && self.options.quantize.is_some() {
            let (name, stored) = (&matrix.tensor.name, stored.name());
            return Err(Error::invalid(format!(
                "quantize is for float weights, but tensor {name:?} is already {stored}"
            )));
        }
        self.pack_as(self.storage_for(stored, matrix.inputs()), matrix)
    }

    /// [`linear`](Self::linear) for a small matrix that is too sensitive to quantise.
    pub fn unquantized_linear(&mut self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        let matrix = self.matrix(module, shape)?;
        self.pack_as(matrix.tensor.storage()?, matrix)
    }

    fn pack_as(&mut self, storage: Storage, matrix: Matrix) -> Result<Linear> {
        let weights = self.store.get(&matrix, storage, &mut self.fingerprint)?;
        self.record(matrix.bias.as_deref().unwrap_or_default());
        self.summary.bytes_per_token += weights.bytes();
        *self.summary.storage.entry(storage.name()).or_default() += weights.bytes() as u64;
        if storage.is_quantized() {
            self.summary.precision = Precision::Fast;
        }
        self.progress.0 += (weights.outputs() * weights.inputs()) as u64;
        self.options.progress.iter().for_each(|report| report.0(self.progress.0, self.progress.1));
        Ok(Linear { weights, bias: matrix.bias, factor: 1.0 })
    }
}
