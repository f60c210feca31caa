//! The layout that weights are packed into, once, for every back end.

use std::ops::Range;

use crate::{
    Buffer, PANEL, padded,
    simd::{Scalar, Simd},
    tile::Panels,
};

/// Inputs per block of packed weights: a block of rows this deep stays in the second-level cache
/// beside two strips of weights.
pub const DEPTH_BLOCK: usize = 512;

/// The weights of a projection, as `[depth block][panel][word][PANEL]` with zero padding.
///
/// That is the order in which a product reads them. A word is one `f32` input, or two in bf16.
#[derive(Clone, Debug)]
pub struct Packed {
    data: Buffer,
    inputs: usize,
    outputs: usize,
    depth_block: usize,
    inputs_per_word: usize,
}

impl Packed {
    /// Packs `weight`, which is `[outputs, inputs]`, in blocks of `depth_block` inputs.
    pub fn new(weight: &[f32], outputs: usize, inputs: usize, depth_block: usize) -> Self {
        Self::pack::<_, 1>(weight, [outputs, inputs], depth_block, |[value]| value)
    }

    /// The same for the bits of bf16 values, which stay that size. `depth_block` is even.
    pub fn from_bf16(weight: &[u16], outputs: usize, inputs: usize, depth_block: usize) -> Self {
        let word = |[low, high]: [u16; 2]| f32::from_bits(u32::from(low) | u32::from(high) << 16);
        Self::pack(weight, [outputs, inputs], depth_block, word)
    }

    fn pack<T: Copy + Default, const N: usize>(
        weight: &[T],
        [outputs, inputs]: [usize; 2],
        depth_block: usize,
        word: impl Fn([T; N]) -> f32,
    ) -> Self {
        assert!(inputs > 0 && depth_block > 0 && depth_block.is_multiple_of(N) && weight.len() == outputs * inputs);
        let data = Buffer::zeros(padded(outputs) * inputs.div_ceil(N));
        let mut packed = Self { data, inputs, outputs, depth_block, inputs_per_word: N };
        for (output, row) in weight.chunks(inputs).enumerate() {
            for depth in packed.depth_blocks() {
                let (start, (whole, rest)) = (packed.start(output, &depth), row[depth].as_chunks());
                let slots = &mut packed.data[start..];
                whole.iter().zip(slots.chunks_mut(PANEL)).for_each(|(&values, slots)| slots[0] = word(values));
                if let [last] = *rest {
                    slots[whole.len() * PANEL] =
                        word(std::array::from_fn(|i| if i == 0 { last } else { T::default() }));
                }
            }
        }
        packed
    }

    /// The weights as they were given, in `f32`.
    pub fn unpack(&self) -> Vec<f32> {
        let mut weight = vec![0.0; self.outputs * self.inputs];
        weight.chunks_mut(self.inputs).enumerate().for_each(|(output, row)| self.unpack_row(output, row));
        weight
    }

    /// Fills `row` with the weights of one output.
    pub fn unpack_row(&self, output: usize, row: &mut [f32]) {
        assert!(output < self.outputs && row.len() == self.inputs);
        for depth in self.depth_blocks() {
            let words = self.data[self.start(output, &depth)..].iter().step_by(PANEL);
            for (values, &word) in row[depth].chunks_mut(self.inputs_per_word).zip(words) {
                let parts = if self.is_bf16() { [Scalar.widen_low(word), Scalar.widen_high(word)] } else { [word; 2] };
                values.iter_mut().zip(parts).for_each(|(value, part)| *value = part);
            }
        }
    }

    /// Whether the weights are held as bf16.
    #[inline]
    pub fn is_bf16(&self) -> bool {
        self.inputs_per_word == 2
    }

    /// The size of the weights in memory.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.data)
    }

    /// The width of an input row.
    #[inline]
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The width of an output row.
    #[inline]
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    #[inline]
    pub(super) fn depth_blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (inputs, block) = (self.inputs, self.depth_block);
        (0..inputs).step_by(block).map(move |start| start..inputs.min(start + block))
    }

    /// One depth block, from column `output` on.
    #[inline]
    pub(super) fn panels(&self, output: usize, depth: &Range<usize>) -> Panels<'_> {
        Panels { data: &self.data[self.start(output, depth)..], stride: self.words(depth.len()) * PANEL }
    }

    #[inline]
    fn start(&self, output: usize, depth: &Range<usize>) -> usize {
        self.words(depth.start) * padded(self.outputs)
            + output / PANEL * self.words(depth.len()) * PANEL
            + output % PANEL
    }

    #[inline]
    fn words(&self, inputs: usize) -> usize {
        if self.is_bf16() { inputs.div_ceil(2) } else { inputs }
    }
}
