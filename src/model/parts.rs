//! Builds the parts of a model from named weights, one tensor at a time, and fingerprints them on the way.

use std::ops::Range;

use half::bf16;
use linattn_kernels::Random;
use xxhash_rust::xxh3::Xxh3;

use super::Stack;
use crate::{
    Error, Linear, Norm, Result,
    nn::{Convolution, Layer},
};

/// The values of a matrix, in the type that it will keep in memory.
#[derive(PartialEq)]
pub(crate) enum Matrix {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
}

/// Where weights come from. A module, such as `layers.0.attn.q_proj`, has a `.weight` and perhaps a `.bias`.
pub(crate) trait WeightSource {
    /// The shape of a module's weight, if that is there and has not been taken.
    fn shape(&self, module: &str) -> Option<&[usize]>;
    /// A weight of shape `[outputs, inputs]`.
    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Matrix>;
    /// Any small tensor, by its whole name.
    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>>;
    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Vec<f32>>>;
    /// Lets a tensor go unused, if it is there.
    fn skip(&mut self, name: &str);
}

/// Xavier-uniform matrices, unit gains and no biases.
impl WeightSource for Random {
    fn shape(&self, _: &str) -> Option<&[usize]> {
        None
    }

    fn matrix(&mut self, _: &str, [outputs, inputs]: [usize; 2]) -> Result<Matrix> {
        Ok(Matrix::F32(self.uniform(outputs * inputs, (6.0 / (outputs + inputs) as f32).sqrt())))
    }

    fn tensor(&mut self, _: &str, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(vec![1.0; shape.iter().product()])
    }

    fn bias(&mut self, _: &str, _: usize) -> Result<Option<Vec<f32>>> {
        Ok(None)
    }

    fn skip(&mut self, _: &str) {}
}

/// Saved states name their model by this hash. What goes into it, and in which order, is part of
/// the state format and is fixed for every model that a release can load.
#[derive(Clone, Default)]
pub(super) struct Fingerprint(Xxh3);

impl Fingerprint {
    pub fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        self.0.update(bytemuck::cast_slice(&words.into_iter().map(u32::to_le).collect::<Vec<_>>()));
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.0.update(&(bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
    }

    /// `bits` gives a value as `f32`. An absent tensor counts as an empty one.
    fn tensor<T: Copy>(&mut self, values: &[T], bits: impl Fn(T) -> u32) {
        self.0.update(&(values.len() as u64).to_le_bytes());
        values.chunks(4096).for_each(|values| self.words(values.iter().map(|&value| bits(value))));
    }
}

pub(super) struct Parts<'a> {
    pub source: &'a mut dyn WeightSource,
    fingerprint: Fingerprint,
    /// The size in memory of the weights so far.
    pub bytes: usize,
}

impl<'a> Parts<'a> {
    /// `fingerprint` has had the config.
    pub fn new(source: &'a mut dyn WeightSource, fingerprint: Fingerprint) -> Self {
        Self { source, fingerprint, bytes: 0 }
    }

    pub fn into_stack(self, layers: Vec<Layer>, final_norm: Option<Norm>) -> Stack {
        let fingerprint = self.fingerprint.0.digest128();
        Stack { layers, final_norm, keeps_last_hidden: false, fingerprint, bytes_per_token: self.bytes }
    }

    fn record(&mut self, values: &[f32]) {
        self.fingerprint.tensor(values, f32::to_bits);
        self.bytes += size_of_val(values);
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.source.tensor(name, shape).inspect(|values| self.record(values))
    }

    pub fn gain(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        self.tensor(&format!("{module}.weight"), &[len])
    }

    pub fn bias(&mut self, module: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.source.bias(module, len).inspect(|bias| self.record(bias.as_deref().unwrap_or_default()))
    }

    pub fn convolution(&mut self, module: &str, channels: usize, taps: usize) -> Result<Convolution> {
        let weight = self.tensor(&format!("{module}.weight"), &[channels, 1, taps])?;
        Ok(Convolution::new(&weight, taps, self.bias(module, channels)?))
    }

    pub fn linear(&mut self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        let weights = self.read(module, shape)?;
        self.pack(&weights, 0..shape[0], shape[1])
    }

    /// The projection whose bias is not `.bias`.
    pub fn linear_with_bias(&mut self, module: &str, shape: [usize; 2], bias: &str) -> Result<Linear> {
        let weights = (self.source.matrix(module, shape)?, Some(self.source.tensor(bias, &shape[..1])?));
        self.pack(&weights, 0..shape[0], shape[1])
    }

    /// Two projections of `shape` that are stored as one.
    pub fn fused_pair(&mut self, module: &str, [outputs, inputs]: [usize; 2]) -> Result<[Linear; 2]> {
        let weights = self.read(module, [2 * outputs, inputs])?;
        Ok([self.pack(&weights, 0..outputs, inputs)?, self.pack(&weights, outputs..2 * outputs, inputs)?])
    }

    /// The projection that two modules share because the config has `field`. Either or both may be stored.
    pub fn tied(&mut self, [first, second]: [&str; 2], shape: [usize; 2], field: &str) -> Result<Linear> {
        let stored = [first, second].map(|module| self.source.shape(module).is_some());
        let weights = self.read(if stored == [false, true] { second } else { first }, shape)?;
        if stored == [true, true] && self.read(second, shape)? != weights {
            return Err(Error::format(format!(
                "{field} is true, but {first:?} and {second:?} differ; set it to false to use both"
            )));
        }
        self.pack(&weights, 0..shape[0], shape[1])
    }

    fn read(&mut self, module: &str, shape: [usize; 2]) -> Result<(Matrix, Option<Vec<f32>>)> {
        Ok((self.source.matrix(module, shape)?, self.source.bias(module, shape[0])?))
    }

    fn pack(&mut self, weights: &(Matrix, Option<Vec<f32>>), outputs: Range<usize>, inputs: usize) -> Result<Linear> {
        let (shape, at) = ([outputs.len(), inputs], outputs.start * inputs..outputs.end * inputs);
        let bias = weights.1.as_ref().map(|bias| &bias[outputs]);
        let linear = match &weights.0 {
            Matrix::F32(values) => {
                self.fingerprint.tensor(&values[at.clone()], f32::to_bits);
                Linear::new(&values[at], shape, bias)
            }
            Matrix::Bf16(values) => {
                self.fingerprint.tensor(&values[at.clone()], |value| u32::from(value.to_bits()) << 16);
                Linear::from_bf16(&values[at], shape, bias)
            }
        }?;
        self.record(bias.unwrap_or_default());
        self.bytes += linear.bytes();
        Ok(linear)
    }
}
