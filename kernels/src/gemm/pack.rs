//! The layout that weights are packed into, once, for every back end.

use std::ops::Range;

use crate::{Buffer, PANEL, padded, tile::Panels};

/// Inputs per block of packed weights: a block of rows this deep stays in the second-level cache
/// beside two strips of weights.
pub const DEPTH_BLOCK: usize = 512;

/// The weights of a projection, as `[depth block][panel][input][PANEL]` with zero padding.
///
/// That is the order in which a product reads them.
#[derive(Clone, Debug)]
pub struct Packed {
    data: Buffer,
    inputs: usize,
    outputs: usize,
    depth_block: usize,
}

impl Packed {
    /// Packs `weight`, which is `[outputs, inputs]`, in blocks of `depth_block` inputs.
    pub fn new(weight: &[f32], outputs: usize, inputs: usize, depth_block: usize) -> Self {
        assert!(inputs > 0 && depth_block > 0 && weight.len() == outputs * inputs);
        let mut packed = Self { data: Buffer::zeros(padded(outputs) * inputs), inputs, outputs, depth_block };
        for (output, row) in weight.chunks(inputs).enumerate() {
            for depth in packed.depth_blocks() {
                let start = packed.start(output, &depth);
                let slots = packed.data[start..].iter_mut().step_by(PANEL);
                row[depth].iter().zip(slots).for_each(|(&value, slot)| *slot = value);
            }
        }
        packed
    }

    /// The weights as they were given.
    pub fn unpack(&self) -> Vec<f32> {
        let mut weight = Vec::with_capacity(self.outputs * self.inputs);
        for output in 0..self.outputs {
            for depth in self.depth_blocks() {
                weight.extend(self.data[self.start(output, &depth)..].iter().step_by(PANEL).take(depth.len()));
            }
        }
        weight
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
        Panels { data: &self.data[self.start(output, depth)..], stride: depth.len() * PANEL }
    }

    #[inline]
    fn start(&self, output: usize, depth: &Range<usize>) -> usize {
        depth.start * padded(self.outputs) + output / PANEL * depth.len() * PANEL + output % PANEL
    }
}
