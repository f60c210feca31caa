//! Reads a matrix into the kernels' layout, a strip of rows at a time, so that it is never in memory twice.

use std::{
    num::NonZero,
    sync::{LazyLock, Mutex},
    thread,
};

use linattn_kernels::{Arena, Kernels, PANEL, Packed, Storage, StripMut};

use super::{Fingerprint, Matrix};
use crate::{Error, Result, exec::memory};

/// A strip of this size is still in cache when it is hashed and packed.
const STRIP_BYTES: usize = 1 << 17;

/// Strips that make a thread worth starting.
const STRIPS_PER_THREAD: usize = 2;

/// Loading has threads of its own. It needs no engine, and must not start rayon's global pool before the program has
/// set that up. More than a few would only wait for the disk or for page faults.
static THREADS: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(8));

/// Packs `matrix` as `storage`, which is its own type or one that it can be rounded to, and adds it to `fingerprint`.
pub(super) fn pack(
    matrix: &Matrix,
    storage: Storage,
    arena: &mut Arena,
    fingerprint: &mut Fingerprint,
) -> Result<Packed> {
    let (outputs, inputs, stored) = (matrix.rows.len(), matrix.inputs(), matrix.tensor.storage()?);
    let no_room = || memory::exhausted("the weights", Packed::bytes_for(storage, outputs, inputs));
    let mut packed = Packed::zeros_in(arena, storage, outputs, inputs).ok_or_else(no_room)?;
    let strip_rows = (STRIP_BYTES / stored.row_bytes(inputs)).max(1).next_multiple_of(PANEL);
    let strips = Mutex::new(packed.strips_mut(strip_rows));
    let next = || strips.lock().expect("drawing a strip never panics").next();
    let packer = || Packer { matrix, stored, storage, bytes: Vec::new(), rounded: Vec::new(), row: vec![0.0; inputs] };

    if fingerprint.by_value {
        let (mut packer, mut values) = (packer(), vec![0.0; inputs]);
        fingerprint.length(outputs * inputs);
        while let Some(strip) = next() {
            for row in packer.fill(strip)?.chunks(storage.row_bytes(inputs)) {
                storage.decode(row, &mut values);
                fingerprint.values(&values);
            }
        }
    } else {
        let work = || -> Result<u128> {
            let (mut packer, mut hash) = (packer(), 0u128);
            while let Some(strip) = next() {
                let first = strip.outputs().start;
                hash = hash.wrapping_add(Fingerprint::of_rows(first, packer.fill(strip)?, storage.row_bytes(inputs)));
            }
            Ok(hash)
        };
        let hash = thread::scope(|scope| {
            let threads = THREADS.min(outputs.div_ceil(strip_rows) / STRIPS_PER_THREAD);
            // If the system refuses a thread, the others do its share.
            let helpers: Vec<_> = (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
            let own = work();
            let mut shares = helpers.into_iter().map(|helper| helper.join().expect("packing never panics"));
            shares.try_fold(own?, |sum, share| Ok::<_, Error>(sum.wrapping_add(share?)))
        })?;
        fingerprint.bytes(storage.name().as_bytes());
        fingerprint.bytes(&hash.to_le_bytes());
    }
    drop(strips);
    Ok(packed)
}

/// One thread's buffers.
struct Packer<'a> {
    matrix: &'a Matrix,
    stored: Storage,
    storage: Storage,
    bytes: Vec<u8>,
    rounded: Vec<u8>,
    row: Vec<f32>,
}

impl Packer<'_> {
    /// Returns the rows that it packed, as a file would store them.
    fn fill(&mut self, strip: StripMut<'_>) -> Result<&[u8]> {
        let (rows, inputs, mut finite) = (strip.outputs(), self.matrix.inputs(), true);
        self.bytes.resize(rows.len() * self.stored.row_bytes(inputs), 0);
        self.matrix.read(rows.clone(), &mut self.bytes)?;
        let mut bytes = &self.bytes;
        if self.storage != self.stored {
            self.rounded.resize(rows.len() * self.storage.row_bytes(inputs), 0);
            let rounded = self.rounded.chunks_mut(self.storage.row_bytes(inputs));
            for (from, to) in bytes.chunks(self.stored.row_bytes(inputs)).zip(rounded) {
                self.stored.decode(from, &mut self.row);
                finite = self.row.iter().fold(finite, |finite, value| finite & value.is_finite());
                self.storage.encode(&self.row, to);
            }
            bytes = &self.rounded;
        }
        if finite && Kernels::best().pack(bytes, strip) {
            return Ok(bytes);
        }
        // This finds the place of any value that is not finite.
        rows.into_iter().try_for_each(|row| self.matrix.read_row(row, &mut self.row))?;
        let name = &self.matrix.tensor.name;
        Err(Error::format(format!("tensor {name:?} has values that are too large for {}", self.storage.name())))
    }
}
