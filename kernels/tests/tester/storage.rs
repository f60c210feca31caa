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
        Self::from_bytes(random, storage, outputs, inputs, |random, _| random.between(0, 255) as u8)
    }

    /// The same, with `byte` choosing the bytes of each output's quantised blocks, all but their factors.
    pub fn from_bytes(
        random: &mut Random,
        storage: Storage,
        outputs: usize,
        inputs: usize,
        byte: impl Fn(&mut Random, usize) -> u8,
    ) -> Self {
        let inputs = inputs.next_multiple_of(storage.block_len());
        let (mut bytes, mut values) = (vec![0; outputs * storage.row_bytes(inputs)], vec![0.0; outputs * inputs]);
        if storage.is_quantized() {
            let blocks = bytes.chunks_mut(storage.block_bytes()).zip(values.chunks_mut(storage.block_len()));
            for (i, (block, values)) in blocks.enumerate() {
                block.fill_with(|| byte(random, i * storage.block_len() / inputs));
                for &at in factors(storage) {
                    Storage::F16.encode(&random.uniform(1, 1.0), &mut block[at..at + 2]);
                }
                match storage {
                    Storage::Mxfp4 => block[0] = random.pick(&[0, 1, 2, 118, 121, 124, 125, 125]),
                    Storage::Nvfp4 => block[..4].fill_with(|| random.between(0, 0x27) as u8),
                    Storage::Iq1M => set_iq1_m_factor(block, random.uniform(1, 0.1)[0]),
                    _ => {}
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
        Storage::Tq1_0 => &[52],
        Storage::Tq2_0 => &[64],
        Storage::Iq1M | Storage::Mxfp4 | Storage::Nvfp4 => &[],
        _ => &[0],
    }
}

fn set_iq1_m_factor(block: &mut [u8], factor: f32) {
    let mut bits = [0; 2];
    Storage::F16.encode(&[factor], &mut bits);
    for (i, byte) in block[49..].iter_mut().step_by(2).enumerate() {
        *byte = *byte & 15 | bits[i / 2] >> (i % 2 * 4) << 4;
    }
}

#[test]
fn nvfp4_has_every_scale_and_a_factor() {
    let bytes: Vec<_> = (0..=255).flat_map(|scale| [[scale; 4].as_slice(), &[0xd3; 32]].concat()).collect();
    let mut weights = Weights { storage: Storage::Nvfp4, outputs: 256, inputs: 64, bytes, values: vec![0.0; 256 * 64] };
    weights.storage.decode(&weights.bytes, &mut weights.values);
    let mut packed = weights.pack(Kernels::best(), PANEL).0;
    packed.set_factor(0.25);
    assert!(packed.unpack().iter().map(|value| value * 4.0).eq(weights.values));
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
    // All bits are a finite NVFP4 block.
    for &storage in Storage::ALL.iter().filter(|&&storage| storage != Storage::Nvfp4) {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].repeat(5) {
            let mut weights = Weights::random(random, storage, 19, 301);
            if storage == Storage::Mxfp4 {
                weights.bytes[storage.block_bytes()] = random.between(253, 255) as u8;
            } else if storage == Storage::Iq1M {
                set_iq1_m_factor(&mut weights.bytes[storage.block_bytes()..][..storage.block_bytes()], bad);
            } else if storage.block_len() <= 32 && storage != Storage::Iq4Nl {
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
        let mut buffer = Buffer::<f32>::try_zeros(len).unwrap();
        assert!(buffer.as_ptr().addr().is_multiple_of(64) && *buffer == *vec![0.0; len]);
        buffer.fill(1.0);
        assert!(*buffer.try_clone().unwrap() == *vec![1.0; len]);
    }
    for len in [usize::MAX, usize::MAX / 4, usize::MAX / 16] {
        assert!(Buffer::<f32>::try_zeros(len).is_none());
        assert!(Packed::zeros(Storage::F32, len, len).is_none());
    }
}

/// FNV-1a.
pub fn hash(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The hashes are those of what ggml's `dequantize_row_*` and gguf-py give for the same bytes.
#[test]
fn decodes_as_ggml_does() {
    let expected: [(Storage, u32); 25] = [
        (Storage::Q8_0, 0xb48b_f8ec),
        (Storage::Q4_0, 0xe66d_4a6e),
        (Storage::Q4_1, 0x50f2_5a38),
        (Storage::Q5_0, 0x4405_037f),
        (Storage::Q5_1, 0x4faf_7bab),
        (Storage::Q2K, 0xc90a_3af8),
        (Storage::Q3K, 0x696b_db45),
        (Storage::Q4K, 0x39bc_de0c),
        (Storage::Q5K, 0xf443_972a),
        (Storage::Q6K, 0x5cc9_eebf),
        (Storage::Iq4Nl, 0xb9ba_db21),
        (Storage::Iq4Xs, 0x36c8_935b),
        (Storage::Iq1S, 0x68a5_6e78),
        (Storage::Iq1M, 0xfec2_e11a),
        (Storage::Iq2Xxs, 0x9558_1d53),
        (Storage::Iq2Xs, 0xf818_7e89),
        (Storage::Iq2S, 0x3910_2c5c),
        (Storage::Iq3Xxs, 0x9c46_4126),
        (Storage::Iq3S, 0x49c5_b676),
        (Storage::Mxfp4, 0x5471_67cc),
        (Storage::Nvfp4, 0xf118_9963),
        (Storage::Tq1_0, 0xc5b7_b181),
        (Storage::Tq2_0, 0x7648_5d61),
        (Storage::Q1_0, 0x40a7_0245),
        (Storage::Q2_0, 0xc0f2_552a), // By the formula in ggml's source.
    ];
    for (storage, expected) in expected {
        let random = &mut Random::new(1);
        let mut bytes: Vec<_> = (0..storage.row_bytes(4096)).map(|_| random.between(0, 255) as u8).collect();
        for block in bytes.chunks_mut(storage.block_bytes()) {
            factors(storage).iter().for_each(|at| block[at + 1] &= 0xbf);
            match storage {
                Storage::Iq1M => block[55] &= 0xbf,
                Storage::Mxfp4 => block[0] &= 0xbf,
                _ => {}
            }
        }
        let mut values = [0.0; 4096];
        storage.decode(&bytes, &mut values);
        assert_eq!(hash(bytemuck::cast_slice(&values)), expected, "{storage:?}");
    }
}

/// Likewise for `quantize_row_*_ref`.
#[test]
fn encodes_as_ggml_does() {
    let expected: [(Storage, u32); 7] = [
        (Storage::F16, 0xd337_b273),
        (Storage::Bf16, 0xd1cb_a6c3),
        (Storage::Q8_0, 0xa9d5_9419),
        (Storage::Q4_0, 0x5899_2bd1),
        (Storage::Q4_1, 0x5b4b_6e3b),
        (Storage::Q5_0, 0xf30e_3b5d),
        (Storage::Q5_1, 0x89e0_a356),
    ];
    let mut values = Random::new(1).uniform(4096, 127.0);
    // Zeros, and halves under a scale of 1, with ties for the largest magnitude.
    values[..32].fill(0.0);
    for block in values[32..1024].chunks_mut(32) {
        block.iter_mut().for_each(|value| *value = (*value * 2.0).trunc() / 2.0);
        (block[3], block[20]) = (127f32.copysign(block[0]), -127f32.copysign(block[0]));
    }
    for (storage, expected) in expected {
        let mut bytes = vec![0; storage.row_bytes(values.len())];
        storage.encode(&values, &mut bytes);
        assert_eq!(hash(&bytes), expected, "{storage:?}");
    }
}
