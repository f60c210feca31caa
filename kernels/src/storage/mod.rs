//! The types that weights are stored in, laid out as in GGUF files.
//!
//! A quantised row is a run of blocks. Each holds small integers, the *quants*, with a scale for
//! every 16 or 32 of them, and in some types a minimum that is added after scaling.

mod decode;
mod encode;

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
}

/// What the indices of [`Storage::Iq4Nl`] and [`Storage::Iq4Xs`] stand for.
pub(crate) const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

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
        }
    }

    /// The number of weights in a block, which is 1 for floats. A row is a whole number of blocks.
    #[inline]
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 1,
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Iq4Nl => 32,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K | Self::Iq4Xs => 256,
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
        }
    }

    /// The size of `inputs` weights, which fill whole blocks.
    #[inline]
    pub const fn row_bytes(self, inputs: usize) -> usize {
        assert!(inputs.is_multiple_of(self.block_len()));
        inputs / self.block_len() * self.block_bytes()
    }

    /// Whether the weights are integers with scales.
    #[inline]
    pub const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The bytes of a quantised block that hold its one or two f16 factors.
    #[inline]
    pub(crate) const fn factors(self) -> Range<usize> {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 0..0,
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::Iq4Nl | Self::Iq4Xs => 0..2,
            Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K => 0..4,
            Self::Q2K => 80..84,
            Self::Q3K => 108..110,
            Self::Q6K => 208..210,
        }
    }
}
