//! Moves stored rows into panels, and back.

use std::ops::Range;

use super::packed::{Packed, Shape};
use crate::{Kernels, MatMut, PANEL, Storage};

/// Floats that are moved together: their part of a panel stays in the nearest cache.
const FLOAT_RUN: usize = 64;

/// The weights of a range of outputs, to be filled by [`Kernels::pack`].
#[derive(Debug)]
pub struct StripMut<'a> {
    shape: Shape,
    outputs: Range<usize>,
    /// The strip's panels in each depth block but the last, which may be shorter.
    full_blocks: MatMut<'a>,
    last_block: &'a mut [f32],
}

impl Packed {
    /// Divides the weights into strips of `rows` outputs, a multiple of [`PANEL`], which different
    /// threads may fill.
    pub fn strips_mut(&mut self, rows: usize) -> impl Iterator<Item = StripMut<'_>> + Send {
        assert!(rows > 0 && rows.is_multiple_of(PANEL));
        let shape = self.shape;
        let count = (shape.inputs - 1) / shape.depth_block;
        let full_len = shape.panel_len(shape.depth_block.min(shape.inputs));
        let last_len = shape.panel_len(shape.inputs - count * shape.depth_block);
        let block_len = shape.outputs.div_ceil(PANEL) * full_len;
        let (full, last) = self.data.split_at_mut(count * block_len);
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
        let mut stored = [0; FLOAT_RUN * size_of::<f32>()];
        for depth in self.shape.depth_blocks() {
            let panel: &[u8] = bytemuck::cast_slice(self.panels(output, &depth).data);
            let runs = panel.chunks(storage.row_bytes(run_len(storage)) * PANEL);
            for (values, run) in row[depth].chunks_mut(run_len(storage)).zip(runs) {
                let stored = &mut stored[..storage.row_bytes(values.len())];
                let halves = half_fields(storage, stored.len());
                let (before, after) = (0..halves.start, halves.end..stored.len());
                gather::<4>(run, lane, before, stored);
                gather::<2>(run, lane, halves, stored);
                gather::<4>(run, lane, after, stored);
                if let Some(at) = fifth_bits(storage) {
                    swap_bits(&mut stored[at..], FIFTH_BIT_SWAPS.iter().rev());
                }
                storage.decode(stored, values);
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
                fill_panel(
                    storage,
                    (rows, row_bytes),
                    bytes,
                    bytemuck::cast_slice_mut(&mut block[panel * len..][..len]),
                );
            }
        }
    }
}

/// Interleaves the range `bytes` of up to [`PANEL`] rows.
fn fill_panel(storage: Storage, (rows, row_bytes): (&[u8], usize), bytes: Range<usize>, panel: &mut [u8]) {
    let run_bytes = storage.row_bytes(run_len(storage));
    for (start, run) in bytes.clone().step_by(run_bytes).zip(panel.chunks_mut(run_bytes * PANEL)) {
        let len = run_bytes.min(bytes.end - start);
        let halves = half_fields(storage, len);
        for lane in 0..PANEL {
            let Some(stored) = rows.get(lane * row_bytes + start..lane * row_bytes + start + len) else { break };
            scatter::<4>(stored, 0..halves.start, lane, run);
            scatter::<2>(stored, halves.clone(), lane, run);
            scatter::<4>(stored, halves.end..len, lane, run);
        }
        if let Some(at) = fifth_bits(storage) {
            run[at * PANEL..][..4 * PANEL].chunks_exact_mut(4).for_each(|word| swap_bits(word, FIFTH_BIT_SWAPS.iter()));
        }
    }
}

/// How many inputs of a row are moved together.
fn run_len(storage: Storage) -> usize {
    if storage.is_quantized() { storage.block_len() } else { FLOAT_RUN }
}

/// The bytes of a run of `len` that are 16-bit fields.
fn half_fields(storage: Storage, len: usize) -> Range<usize> {
    match storage {
        Storage::F16 => 0..len,
        // The high bits of its scales follow its factor.
        Storage::Iq4Xs => 0..4,
        _ => storage.factors(),
    }
}

/// Copies the fields of `N` bytes in the range `bytes` of a row into its lane. The last may be cut in half.
#[inline(always)]
fn scatter<const N: usize>(stored: &[u8], bytes: Range<usize>, lane: usize, run: &mut [u8]) {
    let lines = run[bytes.start * PANEL..].as_chunks_mut::<N>().0.as_chunks_mut::<PANEL>().0;
    let (fields, rest) = stored[bytes].as_chunks::<N>();
    lines.iter_mut().zip(fields).for_each(|(line, field)| line[lane] = *field);
    if let Some(half) = rest.first_chunk::<2>() {
        lines[fields.len()][lane][..2].copy_from_slice(half);
    }
}

/// Undoes [`scatter`].
#[inline(always)]
fn gather<const N: usize>(run: &[u8], lane: usize, bytes: Range<usize>, stored: &mut [u8]) {
    let lines = run[bytes.start * PANEL..].as_chunks::<N>().0.as_chunks::<PANEL>().0;
    let (fields, rest) = stored[bytes].as_chunks_mut::<N>();
    lines.iter().zip(&mut *fields).for_each(|(line, field)| *field = line[lane]);
    if let Some(half) = rest.first_chunk_mut::<2>() {
        half.copy_from_slice(&lines[fields.len()][lane][..2]);
    }
}

/// Where a block has a word whose bit `i` is the fifth bit of quant `i`.
fn fifth_bits(storage: Storage) -> Option<usize> {
    matches!(storage, Storage::Q5_0 | Storage::Q5_1).then(|| storage.factors().end)
}

/// Masks of bits, and how far up their partners are. These swaps move bit `4k + i` to bit `k` of byte `i`,
/// so that a shift lines the fifth bits of four quants up with their bytes.
const FIFTH_BIT_SWAPS: [(u32, u32); 4] = [(0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12), (0x0000_ff00, 8)];

/// Applies `swaps` to the first word of `bytes`.
#[inline(always)]
fn swap_bits<'a>(bytes: &mut [u8], swaps: impl Iterator<Item = &'a (u32, u32)>) {
    let word = swaps.fold(bytemuck::pod_read_unaligned(&bytes[..4]), |word: u32, (mask, distance)| {
        let differences = (word ^ word >> distance) & mask;
        word ^ differences ^ differences << distance
    });
    bytes[..4].copy_from_slice(&word.to_ne_bytes());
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
        _ => rows
            .chunks_exact(storage.block_bytes())
            .all(|block| halves(&block[storage.factors()], half::f16::INFINITY.to_bits())),
    }
}
