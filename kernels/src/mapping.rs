//! Read-only memory that the system fills: from a file, which processes then share, or with zeros.

use std::{fs::File, io, ops::Range, slice, sync::Arc};

use memmap2::{MmapOptions, MmapRaw};

/// Linux reads no more for one request than the disk takes at once, which is seldom less than this.
#[cfg(unix)]
const READ_AHEAD_BYTES: usize = 256 << 10;

/// A range of mapped bytes. The mapping lasts as long as any range of it.
#[derive(Clone, Debug)]
pub struct Mapping {
    map: Arc<MmapRaw>,
    /// Invariant: it lies within `map`.
    range: Range<usize>,
    is_paged: bool,
}

impl Mapping {
    /// The first `len` bytes of a file, which may yet have to grow to that length.
    ///
    /// A range must be in the file before it is read, and must not change afterwards. Reading past the file's end
    /// stops the process with a signal.
    ///
    /// A file that `is_paged` is too large for the memory, so its parts come and go. Any other gets huge pages where the
    /// file system has them.
    pub fn of_file(file: &File, len: usize, is_paged: bool) -> io::Result<Self> {
        let map = MmapOptions::new().len(len).map_raw_read_only(file)?;
        #[cfg(target_os = "linux")]
        if !is_paged {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(Self { map: map.into(), range: 0..len, is_paged })
    }

    /// `len` zeros, which take no memory.
    pub fn zeros(len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len).no_reserve_swap().map_anon()?.make_read_only()?;
        Ok(Self { map: Arc::new(map.into()), range: 0..len, is_paged: false })
    }

    /// `len` of its bytes from `start` on, if it has them.
    pub fn part(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.range.len())?;
        Some(Self { range: self.range.start + start..self.range.start + end, ..self.clone() })
    }

    /// Its contents.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: by the invariant the range is mapped, and nothing can write through the mapping. That the file does
        // not change is the contract of `of_file`.
        unsafe { slice::from_raw_parts(self.map.as_ptr().add(self.range.start), self.range.len()) }
    }

    /// Has the system provide all of it now, unless it is paged, so that its first use does not wait for that.
    pub fn fault_in(&self) {
        #[cfg(target_os = "linux")]
        if !self.is_paged {
            let _ = self.map.advise_range(memmap2::Advice::PopulateRead, self.range.start, self.range.len());
        }
    }

    /// If it is paged, has the system start to read what is not in memory.
    #[inline]
    pub fn read_ahead(&self) {
        if self.is_paged {
            #[cfg(unix)]
            for start in self.range.clone().step_by(READ_AHEAD_BYTES) {
                let len = READ_AHEAD_BYTES.min(self.range.end - start);
                let _ = self.map.advise_range(memmap2::Advice::WillNeed, start, len);
            }
        }
    }
}
