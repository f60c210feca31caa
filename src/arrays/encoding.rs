//! Floats as `.npy` files store them.

use std::io::{self, Read};

use half::f16;

/// Values converted at a time, so that a file's bytes are never in memory whole.
const BATCH: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    F16,
    F32,
    F64,
}

impl Encoding {
    pub fn size(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// Fills `values` from `reader`.
    pub fn read(self, reader: &mut impl Read, big_endian: bool, values: &mut [f32]) -> io::Result<()> {
        let mut buffer = vec![0; values.len().min(BATCH) * self.size()];
        for values in values.chunks_mut(BATCH) {
            let bytes = &mut buffer[..values.len() * self.size()];
            reader.read_exact(bytes)?;
            if big_endian {
                bytes.chunks_exact_mut(self.size()).for_each(<[u8]>::reverse);
            }
            match self {
                Self::F16 => convert(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
                Self::F32 => convert(bytes, values, f32::from_le_bytes),
                Self::F64 => convert(bytes, values, |bytes| f64::from_le_bytes(bytes) as f32),
            }
        }
        Ok(())
    }
}

fn convert<const N: usize>(bytes: &[u8], values: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = decode(bytes));
}
