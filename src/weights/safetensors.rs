//! The header of a safetensors file. The safetensors crate parses and checks it.

use std::{io::Read, path::Path, sync::Arc};

use safetensors::tensor::{Metadata, TensorInfo};

use super::{
    room,
    tensor::{Data, Source, Tensor},
};
use crate::{
    Error, Result,
    error::{in_file, try_zeros},
    files::{check_not_a_pointer, looks_like_pickle, open, watch::Watch},
    limits,
};

pub(super) const PICKLE_ADVICE: &str = "this looks like a PyTorch pickle, which is not read because loading one can run code; \
    convert it in Python with safetensors.torch.save_file(torch.load(PATH, map_location=\"cpu\", weights_only=True), \
    \"model.safetensors\")";

pub(crate) struct SafetensorsFile {
    pub header: Metadata,
    pub source: Arc<Source>,
    data_start: u64,
}

impl SafetensorsFile {
    pub fn open(path: &Path) -> Result<Self> {
        in_file(path, || {
            let (file, len) = open(path)?;
            Self::new(Source::File(Watch::of(path, file)?), len)
        })
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut copy = try_zeros(bytes.len())?;
        copy.copy_from_slice(bytes);
        Self::new(Source::Memory(copy), bytes.len() as u64)
    }

    fn new(source: Source, file_len: u64) -> Result<Self> {
        let header = match &source {
            Source::File(watch) => Self::read_header(&watch.file, file_len),
            Source::Memory(bytes) => Self::read_header(&bytes[..], file_len),
        }?;
        Ok(Self { data_start: file_len - header.data_len() as u64, header, source: source.into() })
    }

    /// A field of the header's `__metadata__`, or "".
    pub fn about(&self, key: &str) -> &str {
        self.header.metadata().as_ref().and_then(|about| about.get(key)).map_or("", String::as_str)
    }

    /// Where a tensor starts in the file.
    pub fn offset(&self, info: &TensorInfo) -> u64 {
        self.data_start + info.data_offsets.0 as u64
    }

    pub fn tensor(&self, name: &str, info: &TensorInfo) -> Tensor {
        let data = Data::Stored { source: self.source.clone(), offset: self.offset(info), element: info.dtype.into() };
        Tensor { name: name.into(), shape: info.shape.clone(), data }
    }

    /// From the start of a file. It checks that every tensor lies within the file.
    pub fn read_header(mut file: impl Read, file_len: u64) -> Result<Metadata> {
        let mut start = vec![0; file_len.min(64) as usize];
        file.read_exact(&mut start)?;
        // A header's length can begin with a pickle's magic, so the JSON decides first.
        let is_json = |text: &[u8]| !text.is_empty() && matches!(text.trim_ascii_start(), [b'{', ..] | []);
        let Some((&header_len, start_of_text)) = start.split_first_chunk().filter(|(_, text)| is_json(text)) else {
            check_not_a_pointer(&start)?;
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

        let mut text = try_zeros(header_len as usize)?;
        start_of_text.chain(file).read_exact(&mut text)?;
        room::check_json(&text)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| Error::format(format!("not a valid safetensors header: {error}")))?;
        let (promised, found) = (header.data_len() as u64, file_len - data_start);
        if promised != found {
            return Err(Error::format(format!("the header describes {promised} bytes of data, but {found} follow")));
        }
        Ok(header)
    }
}
