//! NumPy's `.npy` files. npyz parses and writes the headers; the data is streamed from here.

use std::{
    fs::File,
    io::{BufReader, Read, Seek, Write},
    path::Path,
};

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};

use super::encoding::Encoding;
use crate::{
    Error, Result,
    error::{in_file, volume},
    files::{self, looks_like_pickle, watch::Watch},
    limits,
};

/// NumPy's own limit. The header of a plain array has about a hundred bytes.
const MAX_HEADER_BYTES: u64 = 10_000;

/// An array whose header agrees with the length of its file.
pub(super) struct Npy {
    /// At the first value.
    pub reader: BufReader<File>,
    pub shape: Vec<usize>,
    /// Whether the first axis is the fastest, and that makes a difference.
    pub fortran_order: bool,
    pub big_endian: bool,
    dtype: TypeStr,
}

impl Npy {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, file_len) = files::open(path)?;
        let mut reader = BufReader::new(file);
        let header = read_header(&mut reader)?;
        let dtype = match header.dtype() {
            DType::Plain(dtype) if !dtype.uses_pickled_array() => dtype,
            _ => {
                return Err(Error::format(
                    "the array holds Python objects; pad ragged sequences and pass --lengths, or convert ids with .astype(str)",
                ));
            }
        };
        let shape: Vec<_> = header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
        let found = file_len.saturating_sub(reader.stream_position()?);
        let promised = volume(&shape).zip(dtype.num_bytes()).and_then(|(values, size)| values.checked_mul(size));
        if promised.map(|bytes| bytes as u64) != Some(found) {
            return Err(Error::format(format!(
                "the header describes a {shape:?} array of {dtype}, but {found} bytes follow"
            )));
        }
        let fortran_order = header.order() == Order::Fortran && shape.iter().filter(|&&size| size > 1).count() > 1;
        Ok(Self { reader, shape, fortran_order, big_endian: dtype.endianness() == Endianness::Big, dtype })
    }

    /// A scalar, a row and a column are as good as a vector.
    pub fn check_vector(&self, what: &str, len: usize) -> Result<()> {
        if self.shape.iter().filter(|&&size| size != 1).ne([len].iter().filter(|&&size| size != 1)) {
            return Err(Error::shape(what, &[len], &self.shape));
        }
        Ok(())
    }

    pub fn float_encoding(&self) -> Result<Encoding> {
        match (self.dtype.type_char(), self.dtype.size_field()) {
            (TypeChar::Float, 2) => Ok(Encoding::F16),
            (TypeChar::Float, 4) => Ok(Encoding::F32),
            (TypeChar::Float, 8) => Ok(Encoding::F64),
            _ => Err(Error::format(format!(
                "the array has the type {}; expected float16, float32 or float64",
                self.dtype
            ))),
        }
    }

    /// The size of a value, which must be an integer.
    pub fn integer_size(&self) -> Result<usize> {
        match (self.dtype.type_char(), self.dtype.size_field()) {
            (TypeChar::Int | TypeChar::Uint, size @ (1 | 2 | 4 | 8)) => Ok(size as usize),
            _ => Err(Error::format(format!("the array has the type {}; expected integers", self.dtype))),
        }
    }

    pub fn read_integer(&mut self) -> Result<i128> {
        let size = self.integer_size()?;
        let (bits, spare) = (self.read_bits(size)?, 64 - 8 * size);
        Ok(if self.dtype.type_char() == TypeChar::Uint {
            bits.into()
        } else {
            ((bits << spare) as i64 >> spare).into()
        })
    }

    /// The next value, which is a string or an integer, as text.
    pub fn read_text(&mut self) -> Result<String> {
        match self.dtype.type_char() {
            TypeChar::Int | TypeChar::Uint => Ok(self.read_integer()?.to_string()),
            // NumPy stores UTF-32, and pads it with zeros.
            TypeChar::UnicodeStr => {
                let characters = self.dtype.size_field();
                let not_text = || Error::format("the array has a string that is not valid Unicode");
                let next = |_| char::from_u32(self.read_bits(4)? as u32).ok_or_else(not_text);
                Ok((0..characters).map(next).collect::<Result<String>>()?.trim_end_matches('\0').into())
            }
            _ => Err(Error::format(format!("the array has the type {}; expected integers or str", self.dtype))),
        }
    }

    /// The next value, which is an integer or a float, as a float.
    fn read_number(&mut self) -> Result<f64> {
        Ok(match self.float_encoding().map(Encoding::size) {
            Ok(2) => half::f16::from_bits(self.read_bits(2)? as u16).into(),
            Ok(4) => f32::from_bits(self.read_bits(4)? as u32).into(),
            Ok(size) => f64::from_bits(self.read_bits(size)?),
            Err(_) => self.read_integer()? as f64,
        })
    }

    fn read_bits(&mut self, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.reader.read_exact(&mut bytes[..size])?;
        if self.big_endian {
            bytes[..size].reverse();
        }
        Ok(u64::from_le_bytes(bytes))
    }
}

/// npyz allocates whatever length a header claims and recurses into brackets, so both are bounded first.
fn read_header(reader: &mut impl Read) -> Result<NpyHeader> {
    let mut bytes = Vec::new();
    reader.take(12).read_to_end(&mut bytes)?;
    let (preamble, text_len) = match *bytes.strip_prefix(b"\x93NUMPY").unwrap_or_default() {
        [1, _, a, b, _, _] => (10, u16::from_le_bytes([a, b]).into()),
        [2 | 3, _, a, b, c, d] => (12, u32::from_le_bytes([a, b, c, d]).into()),
        _ if looks_like_pickle(&bytes) => {
            return Err(Error::format(
                "this is a pickle or an .npz archive, not an .npy file; load it in Python and save one array \
                 with numpy.save, converting a PyTorch tensor with .float().numpy()",
            ));
        }
        _ => return Err(Error::format("not an .npy file")),
    };
    limits::at_most("the header's size in bytes", text_len, MAX_HEADER_BYTES)?;
    reader.take((preamble + text_len).saturating_sub(12)).read_to_end(&mut bytes)?;
    if (bytes.len() as u64) < preamble + text_len {
        return Err(Error::format("the file ends inside its header"));
    }
    if bytes[preamble as usize..].iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err(Error::format("the array has records; expected plain numbers"));
    }
    NpyHeader::from_reader(&bytes[..]).map_err(|error| Error::format(format!("not a valid .npy header: {error}")))
}

/// Starts a C-order file of little-endian `f32`.
pub(super) fn write_header(writer: impl Write, shape: &[usize]) -> Result<()> {
    let dtype = DType::Plain("<f4".parse().expect("a valid type string"));
    let shape: Vec<_> = shape.iter().map(|&size| size as u64).collect();
    WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(writer).write_header_only()?;
    Ok(())
}

/// Reads one length of at most `tokens` for each of `sequences`.
pub(super) fn read_lengths(path: &Path, sequences: usize, tokens: usize) -> Result<Vec<usize>> {
    let watch = Watch::start(path)?;
    let lengths = in_file(path, || {
        let mut npy = Npy::open(path)?;
        npy.check_vector("the lengths", sequences)?;
        (0..sequences)
            .map(|sequence| match npy.read_number()? {
                length if length.fract() == 0.0 && (0.0..=tokens as f64).contains(&length) => Ok(length as usize),
                length => Err(Error::invalid(format!(
                    "length {length} of sequence {sequence} is not a whole number from 0 to the {tokens} tokens"
                ))),
            })
            .collect()
    });
    watch.check().and(lengths)
}

#[cfg(test)]
mod tests {
    use linattn_kernels::Random;

    use super::*;

    /// Fuzzes the guard in front of npyz, and npyz behind it. `LINATTN_FUZZ_ROUNDS` makes it longer.
    #[test]
    fn damaged_headers_never_panic() {
        let mut good = Vec::new();
        write_header(&mut good, &[2, 30, 8]).unwrap();
        let rounds = std::env::var("LINATTN_FUZZ_ROUNDS").map_or(2000, |rounds| rounds.parse().unwrap());
        let pieces = [
            "9999999999999999999",
            "-",
            "(",
            "[",
            "'",
            "\\",
            "\\x",
            "\\N{",
            "1e999",
            "1j",
            "+",
            "_",
            ",",
            "0x",
            "b'",
            "\0",
        ];
        let (mut random, mut accepted) = (Random::new(0), 0);
        for _ in 0..rounds {
            let mut bytes = good.clone();
            for _ in 0..random.between(1, 3) {
                let (at, any) = (random.between(0, bytes.len().min(80)), [random.between(0, 255) as u8]);
                let piece = random.pick(&pieces).as_bytes();
                let piece = random.pick(&[piece, &any, &[]]);
                bytes
                    .splice(at..bytes.len().min(at + random.pick(&[0, 1, 1, piece.len(), 200])), piece.iter().copied());
            }
            accepted += usize::from(read_header(&mut &bytes[..]).is_ok());
        }
        assert!(0 < accepted && accepted < rounds);
    }
}
