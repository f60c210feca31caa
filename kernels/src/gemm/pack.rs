//! Moves stored rows into panels, and back.

use std::ops::Range;

use super::{
    packed::{Packed, Shape, Words},
    quantized::{self, MAX_BLOCK_BYTES, recode},
};
use crate::{Kernels, MatMut, PANEL, Storage};

/// Floats that are moved together: their part of a panel stays in the nearest cache.
const FLOAT_RUN: usize = 64;

/// The weights of a range of outputs, to be filled by [`Kernels::pack`].
#[derive(Debug)]
pub struct StripMut<'a> {
    shape: Shape,
    outputs: Range<usize>,
    /// The strip's panels in each depth block but the last, which may be shorter.
    full_blocks: MatMut<'a, u32>,
    last_block: &'a mut [u32],
}

impl Packed {
    /// Divides the weights into strips of `rows` outputs, a multiple of [`PANEL`], which different
    /// threads may fill. They must not be mapped.
    pub fn strips_mut(&mut self, rows: usize) -> impl Iterator<Item = StripMut<'_>> + Send {
        assert!(rows > 0 && rows.is_multiple_of(PANEL));
        let shape = self.shape;
        let count = (shape.inputs - 1) / shape.depth_block;
        let full_len = shape.panel_len(shape.depth_block.min(shape.inputs));
        let last_len = shape.panel_len(shape.inputs - count * shape.depth_block);
        let block_len = shape.outputs.div_ceil(PANEL) * full_len;
        let Words::Own(words) = &mut self.data else { panic!("mapped weights cannot be filled") };
        let (full, last) = words.split_at_mut(count * block_len);
        let mut rest = Some(MatMut::strided(full, count, block_len, block_len));
        last.chunks_mut((rows / PANEL).saturating_mul(last_len)).enumerate().map_while(move |(i, last_block)| {
            let (full_blocks, after) = rest.take()?.split_cols(last_block.len() / last_len * full_len);
            rest = Some(after);
            Some(StripMut { shape, outputs: i * rows..shape.outputs.min((i + 1) * rows), full_blocks, last_block })
        })
    }

    /// Fills `row` with the exact weights of one output.
    pub fn unpack_row(&self, output: usize, row: &mut [f32]) {
        assert!(output < self.outputs() && row.len() == self.inputs());
        let (storage, lane) = (self.storage(), output % PANEL);
        for depth in self.shape.depth_blocks() {
            let panel: &[u8] = bytemuck::cast_slice(self.panels::<u32>(output, &depth).data);
            match storage {
                Storage::F32 | Storage::Bf16 => gather::<4>(storage, panel, lane, &mut row[depth]),
                Storage::F16 => gather::<2>(storage, panel, lane, &mut row[depth]),
                _ => quantized::unpack_row(self, panel, lane, row),
            }
        }
    }
}

impl Kernels {
    /// Fills `strip` from its rows as they are stored. Returns whether all values and scales are finite.
    pub fn pack(self, rows: &[u8], strip: StripMut<'_>) -> bool {
        let storage = strip.shape.storage;
        strip.fill(rows);
        is_finite(storage, rows)
    }
}

impl StripMut<'_> {
    /// The outputs that the strip holds.
    pub fn outputs(&self) -> Range<usize> {
        self.outputs.clone()
    }

    pub(super) fn fill(mut self, rows: &[u8]) {
        let (shape, storage) = (self.shape, self.shape.storage);
        let row_bytes = storage.row_bytes(shape.inputs);
        assert_eq!(rows.len(), self.outputs.len() * row_bytes);
        for (panel, rows) in rows.chunks(PANEL * row_bytes).enumerate() {
            for (i, depth) in shape.depth_blocks().enumerate() {
                let block = if depth.end < shape.inputs { self.full_blocks.row(i) } else { &mut *self.last_block };
                let len = shape.panel_len(depth.len());
                let bytes = storage.row_bytes(depth.start)..storage.row_bytes(depth.end);
                fill_panel(storage, rows, row_bytes, bytes, bytemuck::cast_slice_mut(&mut block[panel * len..][..len]));
            }
        }
    }
}

/// Interleaves the range `bytes` of up to [`PANEL`] rows.
fn fill_panel(storage: Storage, rows: &[u8], row_bytes: usize, bytes: Range<usize>, panel: &mut [u8]) {
    let run_bytes = storage.row_bytes(if storage.is_quantized() { storage.block_len() } else { FLOAT_RUN });
    let mut room = [0; MAX_BLOCK_BYTES];
    for (start, run) in bytes.clone().step_by(run_bytes).zip(panel.chunks_mut(run_bytes * PANEL)) {
        let len = run_bytes.min(bytes.end - start);
        // The run starts with this many bytes of 16-bit fields.
        let halves = match storage {
            Storage::F16 => len,
            // The high bits of their scales follow their factors.
            Storage::Iq4Xs | Storage::Iq1M => 4,
            _ => storage.factors().len(),
        };
        for lane in 0..PANEL {
            let Some(stored) = rows.get(lane * row_bytes + start..lane * row_bytes + start + len) else { break };
            let fields = recode(storage, stored, &mut room);
            if storage == Storage::Mxfp4 {
                run[lane] = fields[0];
                scatter::<4>(&fields[1..], lane, &mut run[PANEL..]);
                continue;
            }
            scatter::<2>(&fields[..halves], lane, run);
            scatter::<4>(&fields[halves..], lane, &mut run[halves * PANEL..]);
        }
    }
}

/// Copies fields of `N` bytes into one lane of `lines`. The last may be cut in half.
#[inline(always)]
fn scatter<const N: usize>(fields: &[u8], lane: usize, lines: &mut [u8]) {
    let (lines, (fields, rest)) = (lines.as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0, fields.as_chunks::<N>());
    lines.iter_mut().zip(fields).for_each(|(line, field)| line[lane] = *field);
    if let Some(half) = rest.first_chunk::<2>() {
        lines[fields.len()][lane][..2].copy_from_slice(half);
    }
}

/// Fills `values` from one lane of a panel of floats, whose fields have `N` bytes.
fn gather<const N: usize>(storage: Storage, panel: &[u8], lane: usize, values: &mut [f32]) {
    let mut lines = panel.as_chunks::<N>().0.as_chunks::<PANEL>().0.iter();
    let mut stored = [[0; N]; FLOAT_RUN];
    for values in values.chunks_mut(FLOAT_RUN) {
        let bytes = storage.row_bytes(values.len());
        stored[..bytes.div_ceil(N)].iter_mut().zip(&mut lines).for_each(|(field, line)| *field = line[lane]);
        storage.decode(&stored.as_flattened()[..bytes], values);
    }
}

/// Whether no float in `rows` has every bit of its exponent set.
fn is_finite(storage: Storage, rows: &[u8]) -> bool {
    // Folded without an early exit, so that the loops vectorise.
    let halves = |bytes: &[u8], exponent: u16| {
        bytes.as_chunks().0.iter().fold(true, |all, &half| all & (u16::from_le_bytes(half) & exponent != exponent))
    };
    match storage {
        Storage::F32 => rows.as_chunks().0.iter().fold(true, |all, &value| all & f32::from_le_bytes(value).is_finite()),
        Storage::Bf16 => halves(rows, half::bf16::INFINITY.to_bits()),
        Storage::F16 => halves(rows, half::f16::INFINITY.to_bits()),
        // Above this power of 2, the largest level overflows.
        Storage::Mxfp4 => rows.iter().step_by(storage.block_bytes()).all(|&exponent| exponent <= 252),
        Storage::Iq1M => rows
            .chunks_exact(storage.block_bytes())
            .all(|block| half::f16::from_bits(crate::storage::iq1_m_factor(block)).is_finite()),
        _ => rows
            .chunks_exact(storage.block_bytes())
            .all(|block| halves(&block[storage.factors()], half::f16::INFINITY.to_bits())),
    }
}
