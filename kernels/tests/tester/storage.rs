use linattn_kernels::{Buffer, Kernels, PANEL, Packed, Random, Storage};

use crate::size;

/// Stored rows, with their values.
pub struct Weights {
    pub storage: Storage,
    pub outputs: usize,
    pub inputs: usize,
    pub bytes: Vec<u8>,
    pub values: Vec<f32>,
}

impl Weights {
    /// Quantised blocks are any bits at all whose values are below 2, so every field is exercised.
    pub fn random(random: &mut Random, storage: Storage, outputs: usize, inputs: usize) -> Self {
        let inputs = inputs.next_multiple_of(storage.block_len());
        let (mut bytes, mut values) = (vec![0; outputs * storage.row_bytes(inputs)], vec![0.0; outputs * inputs]);
        if storage.is_quantized() {
            for (block, values) in bytes.chunks_mut(storage.block_bytes()).zip(values.chunks_mut(storage.block_len())) {
                block.fill_with(|| random.between(0, 255) as u8);
                for &at in factors(storage) {
                    block[at + 1] &= 0xbf;
                }
                storage.decode(block, values);
                let excess = values.iter().fold(1.0, |largest, value| value.abs().max(largest)).log2().ceil() as u8;
                for &at in factors(storage) {
                    block[at + 1] = block[at + 1] & 0x83 | (block[at + 1] & 0x7c).saturating_sub(excess << 2);
                }
            }
        } else {
            storage.encode(&random.uniform(outputs * inputs, 1.0), &mut bytes);
        }
        storage.decode(&bytes, &mut values);
        Self { storage, outputs, inputs, bytes, values }
    }

    /// The weights, packed in strips of `rows` outputs, and whether they are finite.
    pub fn pack(&self, kernels: Kernels, rows: usize) -> (Packed, bool) {
        let mut packed = Packed::zeros(self.storage, self.outputs, self.inputs).unwrap();
        let row_bytes = self.storage.row_bytes(self.inputs);
        let finite = packed.strips_mut(rows).fold(true, |finite, strip| {
            let outputs = strip.outputs();
            finite & kernels.pack(&self.bytes[outputs.start * row_bytes..outputs.end * row_bytes], strip)
        });
        (packed, finite)
    }
}

/// Where the f16 factors of a quantised block are.
pub fn factors(storage: Storage) -> &'static [usize] {
    match storage {
        Storage::Q4_1 | Storage::Q5_1 | Storage::Q4K | Storage::Q5K => &[0, 2],
        Storage::Q2K => &[80, 82],
        Storage::Q3K => &[108],
        Storage::Q6K => &[208],
        _ => &[0],
    }
}

#[test]
fn packing_loses_nothing_and_adds_only_padding() {
    let random = &mut Random::new(0);
    for &storage in Storage::ALL {
        for _ in 0..20 {
            let (outputs, inputs) = (size(random, 70), size(random, 1100));
            let weights = Weights::random(random, storage, outputs, inputs);
            let (packed, finite) = weights.pack(Kernels::best(), random.between(1, 5) * PANEL);
            assert!(finite && packed.unpack() == weights.values, "{storage:?}");
            assert_eq!(packed.bytes() as u64, Packed::bytes_for(storage, outputs, weights.inputs));
            let padded_row = storage.row_bytes(weights.inputs.next_multiple_of(2));
            assert!(packed.bytes() <= outputs.next_multiple_of(PANEL) * padded_row);
        }
    }
}

#[test]
fn packing_finds_what_is_not_finite() {
    let random = &mut Random::new(0);
    for &storage in Storage::ALL {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].repeat(5) {
            let mut weights = Weights::random(random, storage, 19, 301);
            if storage.can_encode() {
                let at = random.between(0, weights.values.len() - 1);
                weights.values[at] = bad;
                storage.encode(&weights.values, &mut weights.bytes);
            } else {
                let block = random.between(0, weights.values.len() / storage.block_len() - 1);
                let at = block * storage.block_bytes() + random.pick(factors(storage));
                Storage::F16.encode(&[bad], &mut weights.bytes[at..at + 2]);
            }
            assert!(!weights.pack(Kernels::best(), PANEL).1, "{storage:?}");
        }
    }
}

#[test]
fn buffers_are_aligned_zeros_or_refused() {
    for len in [0, 1, 1000, (1 << 19) + 5] {
        let mut buffer = Buffer::try_zeros(len).unwrap();
        assert!(buffer.as_ptr().addr().is_multiple_of(64) && *buffer == *vec![0.0; len]);
        buffer.fill(1.0);
        assert!(*buffer.try_clone().unwrap() == *vec![1.0; len]);
    }
    for len in [usize::MAX, usize::MAX / 4, usize::MAX / 16] {
        assert!(Buffer::try_zeros(len).is_none());
        assert!(Packed::zeros(Storage::F32, len, len).is_none());
    }
}
