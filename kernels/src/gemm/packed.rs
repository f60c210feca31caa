//! The layout that weights are packed into, once, for every back end.
//!
//! A panel interleaves the stored rows of [`PANEL`] outputs: the field at byte `at` of a row moves to
//! byte `at * PANEL`, where the same field of the other rows follows it. Fields are 32-bit words,
//! except for f16 values and the like, which have 16 bits, and one scale of 8. So a vector holds the same few inputs of
//! neighbouring outputs, and packed weights are the size of stored ones. Some quantised blocks are
//! recoded first.

use std::ops::{Deref, Range};

use crate::{
    Arena, Buffer, Mapping, PANEL, Storage,
    tile::{Panels, Word},
};

/// Inputs per block of packed weights: a block of rows this deep stays in the second-level cache
/// beside two strips of weights.
pub const DEPTH_BLOCK: usize = 512;

/// The same for weights that become `f32` on the stack before they are used.
pub(super) const WIDENED_DEPTH: usize = 256;

/// The weights of a projection, as `[depth block][panel]` with zero padding.
///
/// That is the order in which a product reads them. Quantised weights are all one depth block.
#[derive(Clone, Debug)]
pub struct Packed {
    pub(super) data: Words,
    pub(super) shape: Shape,
    pub(super) factor: f32,
}

#[derive(Clone, Debug)]
pub(super) enum Words {
    Own(Buffer<u32>),
    Mapped(Mapping),
}

impl Deref for Words {
    type Target = [u32];

    #[inline]
    fn deref(&self) -> &[u32] {
        match self {
            Self::Own(words) => words,
            Self::Mapped(mapping) => bytemuck::cast_slice(mapping.bytes()),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub storage: Storage,
    pub outputs: usize,
    pub inputs: usize,
    pub depth_block: usize,
}

impl Shape {
    /// With the usual depth blocks. `inputs` is one or more whole blocks of `storage`.
    fn new(storage: Storage, outputs: usize, inputs: usize) -> Self {
        assert!(inputs > 0 && inputs.is_multiple_of(storage.block_len()));
        let depth_block = match storage {
            Storage::F32 | Storage::Bf16 => DEPTH_BLOCK,
            Storage::F16 => WIDENED_DEPTH,
            _ => inputs,
        };
        Self { storage, outputs, inputs, depth_block }
    }

    #[inline]
    pub fn depth_blocks(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.inputs).step_by(self.depth_block).map(move |start| start..self.inputs.min(start + self.depth_block))
    }

    /// The words in a panel of `inputs` inputs.
    #[inline]
    pub fn panel_len(self, inputs: usize) -> usize {
        match self.storage {
            Storage::F32 => inputs * PANEL,
            Storage::F16 | Storage::Bf16 => inputs.div_ceil(2) * PANEL,
            storage => storage.row_bytes(inputs) * (PANEL / size_of::<u32>()),
        }
    }
}

impl Packed {
    /// Packed weights are kept on disk, so any change to [`as_bytes`](Self::as_bytes) needs a new version.
    pub const LAYOUT_VERSION: u32 = 1;

    /// Packs `weight`, which is `[outputs, inputs]`, in blocks of `depth_block` inputs.
    pub fn new(weight: &[f32], outputs: usize, inputs: usize, depth_block: usize) -> Self {
        Self::filled(bytemuck::cast_slice(weight), Shape { storage: Storage::F32, outputs, inputs, depth_block })
    }

    /// The same for the bits of bf16 values, which stay that size. `depth_block` is even.
    pub fn from_bf16(weight: &[u16], outputs: usize, inputs: usize, depth_block: usize) -> Self {
        assert!(depth_block.is_multiple_of(2));
        Self::filled(bytemuck::cast_slice(weight), Shape { storage: Storage::Bf16, outputs, inputs, depth_block })
    }

    fn filled(rows: &[u8], shape: Shape) -> Self {
        assert!(shape.inputs > 0 && shape.depth_block > 0);
        let data = Words::Own(Buffer::zeros(shape.outputs.div_ceil(PANEL) * shape.panel_len(shape.inputs)));
        let mut packed = Self { data, shape, factor: 1.0 };
        packed.strips_mut(crate::padded(shape.outputs.max(1))).for_each(|strip| strip.fill(rows));
        packed
    }

    /// Weights for [`Kernels::pack`](crate::Kernels::pack) to fill, unless memory is short. `inputs`
    /// is one or more whole blocks.
    pub fn zeros(storage: Storage, outputs: usize, inputs: usize) -> Option<Self> {
        Self::zeros_in(&mut Arena::default(), storage, outputs, inputs)
    }

    /// The same, beside other weights.
    pub fn zeros_in(arena: &mut Arena, storage: Storage, outputs: usize, inputs: usize) -> Option<Self> {
        let shape = Shape::new(storage, outputs, inputs);
        let bytes = usize::try_from(Self::bytes_for(storage, outputs, inputs)).ok()?;
        Some(Self { data: Words::Own(arena.zeros(bytes / size_of::<u32>())?), shape, factor: 1.0 })
    }

    /// Such weights, once filled, from a copy of their [`as_bytes`](Self::as_bytes) that starts on a cache line.
    pub fn mapped(copy: Mapping, storage: Storage, outputs: usize, inputs: usize) -> Self {
        assert_eq!(copy.bytes().len() as u64, Self::bytes_for(storage, outputs, inputs));
        assert!(copy.bytes().as_ptr().addr().is_multiple_of(PANEL * size_of::<u32>()));
        Self { data: Words::Mapped(copy), shape: Shape::new(storage, outputs, inputs), factor: 1.0 }
    }

    /// The panels, which are the same for every back end.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.data)
    }

    /// Says that they will soon be used, which matters if they are paged from a file.
    #[inline]
    pub fn read_ahead(&self) {
        if let Words::Mapped(mapping) = &self.data {
            mapping.read_ahead();
        }
    }

    /// Multiplies all the weights, which are [`Storage::Nvfp4`], by `factor`. That type's own scales have too small a range.
    pub fn set_factor(&mut self, factor: f32) {
        assert_eq!(self.storage(), Storage::Nvfp4);
        self.factor = factor;
    }

    /// What [`bytes`](Self::bytes) would be for such weights, or `u64::MAX` if it is more.
    pub fn bytes_for(storage: Storage, outputs: usize, inputs: usize) -> u64 {
        let unit = if matches!(storage, Storage::F16 | Storage::Bf16) { 2 } else { storage.block_len() };
        let panel_unit = (storage.row_bytes(unit) * PANEL) as u64;
        panel_unit.saturating_mul(inputs.div_ceil(unit) as u64).saturating_mul(outputs.div_ceil(PANEL) as u64)
    }

    /// The weights as they were given, in `f32`.
    pub fn unpack(&self) -> Vec<f32> {
        let mut weight = vec![0.0; self.outputs() * self.inputs()];
        weight.chunks_mut(self.inputs()).enumerate().for_each(|(output, row)| self.unpack_row(output, row));
        weight
    }

    /// The type that the weights are held in.
    #[inline]
    pub fn storage(&self) -> Storage {
        self.shape.storage
    }

    /// The size of the weights in memory.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.data)
    }

    /// The width of an input row.
    #[inline]
    pub fn inputs(&self) -> usize {
        self.shape.inputs
    }

    /// The width of an output row.
    #[inline]
    pub fn outputs(&self) -> usize {
        self.shape.outputs
    }

    /// One depth block, from the panel that holds `output` on. `T` is `f32` for such weights, and otherwise `u32`.
    #[inline]
    pub(super) fn panels<T: Word>(&self, output: usize, depth: &Range<usize>) -> Panels<'_, T> {
        let stride = self.shape.panel_len(depth.len());
        let start = self.shape.panel_len(depth.start) * self.outputs().div_ceil(PANEL) + output / PANEL * stride;
        Panels { data: bytemuck::cast_slice(&self.data[start..]), stride }
    }
}
