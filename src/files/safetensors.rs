//! Reads parts of a safetensors file on demand. The safetensors crate parses and checks the header.

use std::{
    io::{Cursor, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use half::{bf16, vec::HalfBitsVecExt};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::{encoding::Encoding, looks_like_pickle, open};
use crate::{
    Error, Result,
    error::{check_finite, in_any_file, in_file, try_zeros},
    limits,
};

pub(super) const PICKLE_ADVICE: &str = "this looks like a PyTorch pickle, which is not read because loading one can run code; \
    convert it in Python with safetensors.torch.save_file(torch.load(PATH, map_location=\"cpu\", weights_only=True), \
    \"model.safetensors\")";

pub(super) trait Source: Read + Seek + Send {}

impl<T: Read + Seek + Send> Source for T {}

pub(super) struct SafetensorsFile {
    /// None for bytes in memory.
    pub path: Option<PathBuf>,
    pub header: Metadata,
    file: Mutex<Box<dyn Source>>,
    data_start: u64,
}

impl SafetensorsFile {
    pub fn open(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (file, len) = open(path)?;
            Self::new(Some(path.into()), Box::new(file), len)
        })
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::new(None, Box::new(Cursor::new(bytes.to_vec())), bytes.len() as u64)
    }

    /// Checks that every tensor lies within the file.
    fn new(path: Option<PathBuf>, mut file: Box<dyn Source>, file_len: u64) -> Result<Self> {
        let mut start = Vec::new();
        (&mut file).take(9).read_to_end(&mut start)?;
        // A header's length can begin with a pickle's magic, so the brace decides first.
        let Some((&header_len, [b'{'])) = start.split_first_chunk() else {
            return Err(Error::format(if looks_like_pickle(&start) {
                PICKLE_ADVICE
            } else {
                "not a safetensors file"
            }));
        };
        let header_len = u64::from_le_bytes(header_len);
        limits::at_most("the header's size in bytes", header_len, limits::MAX_HEADER_BYTES)?;
        let data_start = 8 + header_len;
        if data_start > file_len {
            return Err(Error::format("the file ends inside its header"));
        }

        let mut text = vec![0; header_len as usize];
        file.seek(SeekFrom::Start(8))?;
        file.read_exact(&mut text)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| Error::format(format!("not a valid safetensors header: {error}")))?;
        let (promised, found) = (header.data_len() as u64, file_len - data_start);
        if promised != found {
            return Err(Error::format(format!("the header describes {promised} bytes of data, but {found} follow")));
        }
        Ok(Self { path, header, file: Mutex::new(file), data_start })
    }

    /// Runs `read` on the file, `skip` bytes into a tensor.
    pub fn read_at<T>(
        &self,
        info: &TensorInfo,
        skip: usize,
        read: impl FnOnce(&mut Box<dyn Source>) -> Result<T>,
    ) -> Result<T> {
        in_any_file(self.path.as_deref(), || {
            let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(self.data_start + (info.data_offsets.0 + skip) as u64))?;
            read(&mut file)
        })
    }

    /// Fills `values` from a tensor's `first` value on. They must be finite floats.
    pub fn read_floats(&self, name: &str, info: &TensorInfo, first: usize, values: &mut [f32]) -> Result<()> {
        let encoding = match info.dtype {
            Dtype::F16 => Encoding::F16,
            Dtype::BF16 => Encoding::Bf16,
            Dtype::F32 => Encoding::F32,
            Dtype::F64 => Encoding::F64,
            other => return Err(Error::format(format!("tensor {name:?} is {other}; expected F32, F16, BF16 or F64"))),
        };
        self.read_at(info, first * encoding.size(), |file| {
            encoding.read(file, false, values)?;
            check_finite(&format!("tensor {name:?}"), values, first, &info.shape)
        })
    }

    /// All of a BF16 tensor, as it is. The values must be finite.
    pub fn read_bf16(&self, name: &str, info: &TensorInfo) -> Result<Vec<bf16>> {
        const EXPONENT: u16 = 0x7f80;
        let mut bits: Vec<u16> = try_zeros(info.shape.iter().product())?;
        self.read_at(info, 0, |file| Ok(file.read_exact(bytemuck::cast_slice_mut(&mut bits))?))?;
        bits.iter_mut().for_each(|bits| *bits = u16::from_le(*bits));
        // Unlike a search, a fold over everything vectorises.
        if bits.iter().fold(false, |found, bits| found | (bits & EXPONENT == EXPONENT)) {
            let first = bits.iter().take_while(|&bits| bits & EXPONENT != EXPONENT).count();
            self.read_floats(name, info, first, &mut [0.0])?;
        }
        Ok(bits.reinterpret_into())
    }
}
