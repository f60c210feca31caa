//! Reads parts of a safetensors file on demand. The safetensors crate parses and checks the header.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::{encoding::Encoding, looks_like_pickle, open};
use crate::{
    Error, Result,
    error::{check_finite, in_file},
    limits,
};

pub(super) const PICKLE_ADVICE: &str = "this looks like a PyTorch pickle, which is not read because loading one can run code; \
    convert it in Python with safetensors.torch.save_file(torch.load(PATH, map_location=\"cpu\", weights_only=True), \
    \"model.safetensors\")";

#[derive(Debug)]
pub(super) struct SafetensorsFile {
    pub path: PathBuf,
    pub header: Metadata,
    file: Mutex<File>,
    data_start: u64,
}

impl SafetensorsFile {
    /// Checks that every tensor lies within the file.
    pub fn open(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (mut file, file_len) = open(path)?;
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
                return Err(Error::format(format!(
                    "the header describes {promised} bytes of data, but {found} follow"
                )));
            }
            Ok(Self { path: path.into(), header, file: Mutex::new(file), data_start })
        })
    }

    /// Runs `read` on the file, `skip` bytes into a tensor.
    pub fn read_at<T>(&self, info: &TensorInfo, skip: usize, read: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
        in_file(&self.path, || {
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
}
