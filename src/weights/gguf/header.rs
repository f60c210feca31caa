//! The header of one file.

use std::io::{BufRead, Read};

use linattn_kernels::Storage;

use super::{Metadata, source::Source, types};
use crate::{Error, Result, error::volume, limits};

pub(super) const MAGIC: [u8; 4] = *b"GGUF";
const DEFAULT_ALIGNMENT: u32 = 32;
const MAX_AXES: u32 = 4;
/// A name of one byte with its length, the number of axes, the type and the offset.
const SMALLEST_TENSOR_BYTES: u64 = 9 + 4 + 4 + 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorInfo {
    pub name: String,
    /// Outermost first, as in PyTorch. ggml's own tools leave out leading axes of size 1.
    pub shape: Vec<usize>,
    /// The last axis is a whole number of its blocks.
    pub storage: Storage,
    /// An index into the model's parts.
    pub file: usize,
    /// From the start of that file.
    pub offset: u64,
}

pub(crate) struct Header {
    pub metadata: Metadata,
    /// With `file` 0.
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    pub fn read(mut reader: impl BufRead, file_len: u64) -> Result<Self> {
        check_magic(reader.fill_buf()?)?;
        let mut source = Source::new(reader, file_len);
        source.bytes::<{ MAGIC.len() }>()?;
        check_version(source.u32()?)?;
        let (tensor_count, key_count) = (source.u64()?, source.u64()?);
        limits::at_most("the number of tensors", tensor_count, limits::MAX_GGUF_ENTRIES)?;
        source.room_for(tensor_count, SMALLEST_TENSOR_BYTES)?;

        let metadata = Metadata::read(&mut source, key_count)?;
        let alignment = u64::from(metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT));
        if !alignment.is_power_of_two() {
            return Err(Error::format(format!("\"general.alignment\" is {alignment}, which is not a power of 2")));
        }

        // As in ggml, each tensor must follow the last. A gap is the sign of a wrong type or shape.
        let (mut tensors, mut data_len) = (Vec::new(), 0u64);
        for _ in 0..tensor_count {
            let tensor = read_tensor(&mut source)?;
            let (name, offset) = (&tensor.name, tensor.offset);
            let too_large = || Error::format(format!("tensor {name:?} of shape {:?} is too large", tensor.shape));
            let expected = data_len.checked_next_multiple_of(alignment).ok_or_else(too_large)?;
            if offset != expected {
                let fault = if offset < data_len { "overlaps the one before it" } else { "is out of place" };
                return Err(Error::format(format!("tensor {name:?} {fault}: its offset is {offset}, not {expected}")));
            }
            data_len = byte_len(&tensor).and_then(|len| offset.checked_add(len as u64)).ok_or_else(too_large)?;
            tensors.push(tensor);
        }

        let data_start = source.position().next_multiple_of(alignment);
        let end = data_start.saturating_add(data_len);
        if !tensors.is_empty() && end > file_len {
            return Err(Error::format(format!(
                "the file is cut short: its tensors need {end} bytes, but it has {file_len}; was the download finished?"
            )));
        }
        tensors.iter_mut().for_each(|tensor| tensor.offset += data_start);
        Ok(Self { metadata, tensors })
    }
}

fn check_magic(start: &[u8]) -> Result<()> {
    crate::files::check_not_a_pointer(start)?;
    let reason = match start {
        _ if start.starts_with(&MAGIC) => return Ok(()),
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "this is a GGML file, the format before GGUF; convert the model again"
        }
        [] => "the file is empty",
        _ => "not a GGUF file: it does not start with \"GGUF\"",
    };
    Err(Error::format(reason))
}

fn check_version(version: u32) -> Result<()> {
    match version {
        2 | 3 => Ok(()),
        _ if (1..=3).contains(&version.swap_bytes()) => {
            Err(Error::format("this GGUF file is big-endian; only little-endian files are read"))
        }
        _ => Err(Error::format(format!("this is GGUF version {version}; only versions 2 and 3 are read"))),
    }
}

/// The offset counts from the start of the data.
fn read_tensor(source: &mut Source<impl Read>) -> Result<TensorInfo> {
    let (name, axes) = (source.name()?, source.u32()?);
    if axes > MAX_AXES {
        return Err(Error::format(format!("tensor {name:?} has {axes} axes, but GGUF allows {MAX_AXES}")));
    }
    let mut shape = vec![0; axes as usize];
    for size in shape.iter_mut().rev() {
        *size = usize::try_from(source.u64()?).unwrap_or(usize::MAX);
    }
    let storage = types::storage(&name, source.u32()?)?;
    let (row, block) = (shape.last().copied().unwrap_or(1), storage.block_len());
    if !row.is_multiple_of(block) {
        let storage = types::name(storage);
        return Err(Error::format(format!("tensor {name:?} has rows of {row}, but {storage} has blocks of {block}")));
    }
    Ok(TensorInfo { name, shape, storage, file: 0, offset: source.u64()? })
}

/// None if it overflows, or would without the axes of size 0: any product of axes is then safe.
fn byte_len(TensorInfo { shape, storage, .. }: &TensorInfo) -> Option<usize> {
    shape.iter().try_fold(storage.block_bytes(), |product, &size| product.checked_mul(size.max(1)))?;
    Some(volume(shape)? / storage.block_len() * storage.block_bytes())
}
