//! Reads a header's fields, and checks each length before it is believed.

use std::io::Read;

use crate::{Error, Result, limits, weights::room};

/// The specification's bound on a key. Tensor names are shorter still.
const MAX_NAME_BYTES: u64 = u16::MAX as u64;

/// Little enough that the headroom covers what its keys and tensors take beyond their bytes.
const CHECK_EVERY_BYTES: u64 = 1 << 20;

pub(super) struct Source<R> {
    reader: R,
    position: u64,
    file_len: u64,
    /// There is memory for the header up to here.
    checked: u64,
}

impl<R: Read> Source<R> {
    pub fn new(reader: R, file_len: u64) -> Self {
        Self { reader, position: 0, file_len, checked: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Checks that the header has room for `count` more items of `size` bytes, and gives their size.
    pub fn room_for(&self, count: u64, size: u64) -> Result<usize> {
        let bytes = count.saturating_mul(size);
        let end = self.position.saturating_add(bytes);
        if end > self.file_len {
            return Err(Error::format(format!(
                "the file is cut short or damaged: its header needs {end} bytes or more, but the file has {}",
                self.file_len
            )));
        }
        limits::at_most("the header's size in bytes", end, limits::MAX_HEADER_BYTES)?;
        Ok(bytes as usize)
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.room_for(1, N as u64)?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        self.position += N as u64;
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// Adds `count` items of `size` bytes to `bytes`.
    pub fn append(&mut self, count: u64, size: u64, bytes: &mut Vec<u8>) -> Result<()> {
        let (start, len) = (bytes.len(), self.room_for(count, size)?);
        if self.position + len as u64 > self.checked {
            self.checked = self.position + len as u64 + CHECK_EVERY_BYTES;
            // Lists double as they grow.
            room::check("the file's header", 2 * self.checked)?;
        }
        bytes.resize(start + len, 0);
        self.reader.read_exact(&mut bytes[start..])?;
        self.position += len as u64;
        Ok(())
    }

    /// A key, or the name of a tensor.
    pub fn name(&mut self) -> Result<String> {
        let (at, len) = (self.position, self.u64()?);
        let damaged = || Error::format(format!("the header is damaged: there is no valid name at byte {at}"));
        if !(1..=MAX_NAME_BYTES).contains(&len) {
            return Err(damaged());
        }
        let mut bytes = Vec::new();
        self.append(len, 1, &mut bytes)?;
        String::from_utf8(bytes).map_err(|_| damaged())
    }
}
