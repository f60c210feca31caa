//! The types that weights are stored in, laid out as in GGUF files.
//!
//! A quantised row is a run of blocks. Each holds small integers, the *quants*, with a scale for
//! every 16 or 32 of them, and in some types a minimum that is added after scaling.

pub(crate) mod codebooks;
mod decode;
mod decode_low_bit;
mod encode;
mod fields;

use std::ops::Range;

/// How a row of weights is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The high half of an `f32`.
    Bf16,
    /// 32 quants of 8 bits and a scale.
    Q8_0,
    /// 32 quants of 4 bits and a scale.
    Q4_0,
    /// 32 quants of 4 bits, a scale and a minimum.
    Q4_1,
    /// 32 quants of 5 bits and a scale.
    Q5_0,
    /// 32 quants of 5 bits, a scale and a minimum.
    Q5_1,
    /// 256 quants of 2 bits, with a scale and a minimum for every 16.
    Q2K,
    /// 256 quants of 3 bits, with a scale for every 16.
    Q3K,
    /// 256 quants of 4 bits, with a scale and a minimum for every 32.
    Q4K,
    /// 256 quants of 5 bits, with a scale and a minimum for every 32.
    Q5K,
    /// 256 quants of 6 bits, with a scale for every 16.
    Q6K,
    /// 32 indices into 16 uneven levels, and a scale.
    Iq4Nl,
    /// 256 indices into the same levels, with a scale for every 32.
    Iq4Xs,
    /// 256 weights, each 8 from a codebook of −1, 0 and 1, with a scale and a shift for every 32.
    Iq1S,
    /// The same, with a scale for every 16 and a shift for every 8.
    Iq1M,
    /// 256 weights, each 8 from a codebook of 256 entries and with their signs, and a scale for every 32.
    Iq2Xxs,
    /// The same with 512 entries, and a scale for every 16.
    Iq2Xs,
    /// The same with 1,024 entries.
    Iq2S,
    /// 256 weights, each 4 from a codebook of 256 entries and with their signs, and a scale for every 32.
    Iq3Xxs,
    /// The same with 512 entries.
    Iq3S,
    /// 32 floats of 4 bits, and a power of 2.
    Mxfp4,
    /// 64 floats of 4 bits, with a float of 7 bits for every 16.
    Nvfp4,
    /// 256 weights of −1, 0 or 1, five to a byte, and a scale.
    Tq1_0,
    /// The same, four to a byte.
    Tq2_0,
    /// 128 signs and a scale.
    Q1_0,
    /// 64 quants of 2 bits and a scale.
    Q2_0,
}

/// What the indices of [`Storage::Iq4Nl`] and [`Storage::Iq4Xs`] stand for.
pub(crate) const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of a 4-bit float, which has a sign, two bits of exponent and one of fraction.
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The bits of the f16 factor of an [`Storage::Iq1M`] block, which lie above its four words of scales.
pub(crate) fn iq1_m_factor(block: &[u8]) -> u16 {
    (0..4).map(|i| u16::from(block[49 + 2 * i] >> 4) << (4 * i)).sum()
}

/// Where weight `i` of a [`Storage::Tq1_0`] block is: its byte, and the power of 3 that brings its digit to the front.
pub(crate) const fn ternary_place(i: usize) -> (usize, u32) {
    let (start, run, i) = match i {
        0..160 => (0, 32, i),
        160..240 => (32, 16, i - 160),
        _ => (48, 4, i - 240),
    };
    (start + i % run, 3u32.pow((i / run) as u32))
}

impl Storage {
    /// Every type.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Iq1S,
        Self::Iq1M,
        Self::Iq2Xxs,
        Self::Iq2Xs,
        Self::Iq2S,
        Self::Iq3Xxs,
        Self::Iq3S,
        Self::Mxfp4,
        Self::Nvfp4,
        Self::Tq1_0,
        Self::Tq2_0,
        Self::Q1_0,
        Self::Q2_0,
    ];

    /// ggml's name for the type, in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4_1 => "q4_1",
            Self::Q5_0 => "q5_0",
            Self::Q5_1 => "q5_1",
            Self::Q2K => "q2_k",
            Self::Q3K => "q3_k",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
            Self::Iq4Nl => "iq4_nl",
            Self::Iq4Xs => "iq4_xs",
            Self::Iq1S => "iq1_s",
            Self::Iq1M => "iq1_m",
            Self::Iq2Xxs => "iq2_xxs",
            Self::Iq2Xs => "iq2_xs",
            Self::Iq2S => "iq2_s",
            Self::Iq3Xxs => "iq3_xxs",
            Self::Iq3S => "iq3_s",
            Self::Mxfp4 => "mxfp4",
            Self::Nvfp4 => "nvfp4",
            Self::Tq1_0 => "tq1_0",
            Self::Tq2_0 => "tq2_0",
            Self::Q1_0 => "q1_0",
            Self::Q2_0 => "q2_0",
        }
    }

    /// The number of weights in a block, which is 1 for floats. A row is a whole number of blocks.
    #[inline]
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 1,
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Iq4Nl | Self::Mxfp4 => 32,
            Self::Nvfp4 | Self::Q2_0 => 64,
            Self::Q1_0 => 128,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K | Self::Iq4Xs | Self::Tq1_0 | Self::Tq2_0 => 256,
            Self::Iq1S | Self::Iq1M | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S | Self::Iq3Xxs | Self::Iq3S => 256,
        }
    }

    /// The size of a block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Q8_0 => 34,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Iq4Xs => 136,
            Self::Iq1S => 50,
            Self::Iq1M => 56,
            Self::Iq2Xxs => 66,
            Self::Iq2Xs => 74,
            Self::Iq2S => 82,
            Self::Iq3Xxs => 98,
            Self::Iq3S => 110,
            Self::Mxfp4 => 17,
            Self::Nvfp4 => 36,
            Self::Tq1_0 => 54,
            Self::Tq2_0 => 66,
            Self::Q1_0 => 18,
            Self::Q2_0 => 18,
        }
    }

    /// The size of `inputs` weights, which fill whole blocks.
    #[inline(always)]
    pub const fn row_bytes(self, inputs: usize) -> usize {
        // Products ask for every piece, and a block's length is a power of two, so this does not divide.
        assert!(inputs & (self.block_len() - 1) == 0);
        (inputs >> self.block_len().trailing_zeros()) * self.block_bytes()
    }

    /// Whether the weights are integers with scales.
    #[inline]
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether the scales within a block of 256 are small integers, times one factor.
    #[inline]
    pub(crate) const fn has_integer_scales(self) -> bool {
        self.block_len() == 256 && !matches!(self, Self::Tq1_0 | Self::Tq2_0)
    }

    /// The bytes of a quantised block that hold its one or two f16 factors, if it has them in one piece.
    #[inline]
    pub(crate) const fn factors(self) -> Range<usize> {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::Iq1M | Self::Mxfp4 | Self::Nvfp4 => 0..0,
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::Iq4Nl | Self::Iq4Xs => 0..2,
            Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K => 0..4,
            Self::Iq1S | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S | Self::Iq3Xxs | Self::Iq3S => 0..2,
            Self::Q1_0 | Self::Q2_0 => 0..2,
            Self::Tq1_0 => 52..54,
            Self::Tq2_0 => 64..66,
            Self::Q2K => 80..84,
            Self::Q3K => 108..110,
            Self::Q6K => 208..210,
        }
    }
}
