//! Tuning values: their defaults, and those that `linattn tune` has found. `docs/tuning.md` has the format.

use linattn_kernels::DEPTH_BLOCK;
use serde::{Deserialize, Serialize};

use super::cpu::{DATA_CACHES, cpu_name};
use crate::{Backend, Error, Result, limits};

const FORMAT: &str = "linattn-tuning";
const FORMAT_VERSION: u64 = 1;

const BUILD: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    ", ",
    env!("LINATTN_COMPILER"),
    ", ",
    env!("LINATTN_TARGET"),
    ", ",
    env!("LINATTN_PROFILE")
);

/// The values that change speed. [`EngineBuilder`](super::EngineBuilder) says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sizes {
    pub chunk_size: usize,
    pub block_size: usize,
    pub crossover: usize,
}

impl Sizes {
    pub fn for_this_cpu() -> Self {
        Self::for_cache(DATA_CACHES.iter().find(|cache| cache.level == 2).map_or(512, |cache| cache.kib as usize))
    }

    fn for_cache(second_level_kib: usize) -> Self {
        // Whole chunks and whole register tiles.
        const GRANULE: usize = 48;
        // A block's rows, one depth block wide, share the cache with its outputs and the weights.
        // Fewer than 96 rows would not hide fetching the weights.
        let rows = second_level_kib * 1024 * 3 / 8 / (DEPTH_BLOCK * size_of::<f32>());
        // Chunks add arithmetic in proportion to their size, and save passes over the state. They
        // change the last bits, so they do not depend on the cache.
        Self { chunk_size: 16, block_size: (rows / GRANULE).clamp(2, 4) * GRANULE, crossover: 6 }
    }

    pub fn check(self) -> Result<()> {
        limits::positive("the chunk size", self.chunk_size, limits::MAX_CHUNK_SIZE)?;
        limits::positive("the block size", self.block_size, limits::MAX_BLOCK_SIZE)?;
        limits::positive("the crossover", self.crossover, limits::MAX_CHUNK_SIZE)
    }
}

/// A file from `linattn tune`, for [`EngineBuilder::tuning`](super::EngineBuilder::tuning). It has
/// an entry for each CPU, back end and build that it was tuned on.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// Oldest first.
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    cpu: String,
    backend: String,
    build: String,
    #[serde(flatten)]
    sizes: Sizes,
}

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    format: String,
    format_version: u64,
    entries: T,
}

impl Tuning {
    pub(crate) fn from_json(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error| Error::format(format!("not a valid tuning file: {error}"));
        let about: Contents<Option<serde::de::IgnoredAny>> = serde_json::from_str(text).map_err(malformed)?;
        if (about.format.as_str(), about.format_version) != (FORMAT, FORMAT_VERSION) {
            return Err(Error::format(format!(
                "the format is {:?} {}; this release reads {FORMAT:?} {FORMAT_VERSION}",
                about.format, about.format_version
            )));
        }
        let Contents::<Vec<Entry>> { entries, .. } = serde_json::from_str(text).map_err(malformed)?;
        entries.iter().try_for_each(|entry| entry.sizes.check())?;
        Ok(Self { entries })
    }

    /// This build's entry or, so that a file outlives an upgrade, the newest from another build.
    pub(super) fn sizes(&self, backend: Backend) -> Result<Sizes> {
        let cpu = cpu_name();
        let fitting = self.entries.iter().filter(|entry| entry.cpu == cpu && entry.backend == backend.name());
        fitting.max_by_key(|entry| entry.build == BUILD).map(|entry| entry.sizes).ok_or_else(|| {
            Error::invalid(format!(
                "the tuning file has no entry for {backend} on this CPU ({cpu}); `linattn tune` adds one"
            ))
        })
    }

    /// The text of `earlier` with `sizes` as the entry for this CPU and build.
    #[cfg(feature = "cli")]
    pub(crate) fn extended_json(earlier: Option<Self>, backend: Backend, sizes: Sizes) -> String {
        let new = Entry { cpu: cpu_name(), backend: backend.name().into(), build: BUILD.into(), sizes };
        let mut entries = earlier.map_or(Vec::new(), |earlier| earlier.entries);
        entries.retain(|old| (&old.cpu, &old.backend, &old.build) != (&new.cpu, &new.backend, &new.build));
        entries.push(new);
        let contents = Contents { format: FORMAT.into(), format_version: FORMAT_VERSION, entries };
        serde_json::to_string_pretty(&contents).expect("strings and numbers always serialise") + "\n"
    }
}
