//! A page of one head's cached keys and values.

use crate::{Buffer, PANEL, Storage, padded};

/// Tokens in a page. Merging costs about 1% at this size, and copying a page on a fork is still cheap.
pub const PAGE_TOKENS: usize = 128;

/// The layout of a page: the keys as `[token panel][head_dim][PANEL]`, and then the values as
/// `[column panel][PAGE_TOKENS][PANEL]`. So both are the right operand of a product as they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageShape {
    /// The width of a key, and of a value.
    pub head_dim: usize,
    /// Whether keys and values are rounded to f16. One that is too large or too small for that stays as it is.
    pub half: bool,
    /// Whether each key is its own value, as in latent attention. The page then has only the keys.
    pub keys_only: bool,
}

/// The values of a page, in either type. The type changes no result.
#[derive(Clone, Copy, Debug)]
pub enum PageRef<'a> {
    /// Floats.
    F32(&'a [f32]),
    /// The bits of f16 values.
    F16(&'a [u16]),
}

/// A page with its own memory. One of f16 turns into `f32` when it is given a row that f16 cannot hold.
#[derive(Clone, Debug)]
pub struct Page(Values);

#[derive(Clone, Debug)]
enum Values {
    F32(Buffer),
    F16(Buffer<u16>),
}

/// Where the values of one key or value lie: in runs of [`PANEL`].
#[derive(Clone, Copy)]
struct Place {
    start: usize,
    step: usize,
    run_step: usize,
}

impl Place {
    fn index(self, column: usize) -> usize {
        self.start + column / PANEL * self.run_step + column % PANEL * self.step
    }

    /// Fills `row` with what `convert` makes of each run.
    fn read<T: Copy + Default>(self, page: &[T], row: &mut [f32], convert: impl Fn(&[T; PANEL]) -> [f32; PANEL]) {
        for (run, values) in row.chunks_mut(PANEL).enumerate() {
            let (mut whole, page) = ([T::default(); PANEL], &page[self.index(run * PANEL)..]);
            whole.iter_mut().take(values.len()).enumerate().for_each(|(i, value)| *value = page[i * self.step]);
            values.copy_from_slice(&convert(&whole)[..values.len()]);
        }
    }

    /// Stores what `convert` makes of each run of `row`.
    fn write<T: Copy>(self, page: &mut [T], row: &[f32], convert: impl Fn(&[f32; PANEL]) -> [T; PANEL]) {
        for (run, values) in row.chunks(PANEL).enumerate() {
            let (mut whole, page) = ([0.0; PANEL], &mut page[self.index(run * PANEL)..]);
            whole[..values.len()].copy_from_slice(values);
            convert(&whole).iter().take(values.len()).enumerate().for_each(|(i, &value)| page[i * self.step] = value);
        }
    }
}

impl PageShape {
    /// The number of values in a page.
    pub fn values(self) -> usize {
        PAGE_TOKENS * (self.head_dim + if self.keys_only { 0 } else { padded(self.head_dim) })
    }

    /// The values that it keeps of one token.
    pub fn row_len(self) -> usize {
        if self.keys_only { self.head_dim } else { 2 * self.head_dim }
    }

    /// The size of a new [`Page`].
    pub fn bytes(self) -> usize {
        self.values() * if self.half { size_of::<u16>() } else { size_of::<f32>() }
    }

    pub(super) fn key_start(self, slot: usize) -> usize {
        slot / PANEL * self.head_dim * PANEL + slot % PANEL
    }

    pub(super) fn value_start(self, slot: usize) -> usize {
        PAGE_TOKENS * self.head_dim + slot * PANEL
    }

    /// Of a slot's key, and of any value.
    fn places(self, slot: usize) -> impl Iterator<Item = Place> {
        assert!(slot < PAGE_TOKENS);
        let key = Place { start: self.key_start(slot), step: PANEL, run_step: PANEL * PANEL };
        let value = Place { start: self.value_start(slot), step: 1, run_step: PAGE_TOKENS * PANEL };
        [key, value].into_iter().take(if self.keys_only { 1 } else { 2 })
    }

    /// Stores one token's key and value in a slot of a page of floats.
    pub fn write(self, page: &mut [f32], slot: usize, key_and_value: [&[f32]; 2]) {
        for (place, row) in self.places(slot).zip(key_and_value) {
            assert_eq!(row.len(), self.head_dim);
            match self.half && fits_f16(row) {
                true => place.write(page, row, |run| widen(&narrow(run))),
                false => place.write(page, row, |run| *run),
            }
        }
    }
}

impl Page {
    /// A page of zeros.
    pub fn new(shape: PageShape) -> Self {
        let len = shape.values();
        Self(if shape.half { Values::F16(Buffer::zeros(len)) } else { Values::F32(Buffer::zeros(len)) })
    }

    /// A page of zeros, unless memory is short.
    pub fn try_new(shape: PageShape) -> Option<Self> {
        let len = shape.values();
        Some(Self(if shape.half { Values::F16(Buffer::try_zeros(len)?) } else { Values::F32(Buffer::try_zeros(len)?) }))
    }

    /// A copy, unless memory is short.
    pub fn try_clone(&self) -> Option<Self> {
        Some(Self(match &self.0 {
            Values::F32(floats) => Values::F32(floats.try_clone()?),
            Values::F16(halves) => Values::F16(halves.try_clone()?),
        }))
    }

    /// Its values, to read.
    pub fn view(&self) -> PageRef<'_> {
        match &self.0 {
            Values::F32(floats) => PageRef::F32(floats),
            Values::F16(halves) => PageRef::F16(halves),
        }
    }

    /// Its memory.
    pub fn as_bytes(&self) -> &[u8] {
        match self.view() {
            PageRef::F32(floats) => bytemuck::cast_slice(floats),
            PageRef::F16(halves) => bytemuck::cast_slice(halves),
        }
    }

    /// Stores one token's key and value in a slot.
    pub fn write(&mut self, shape: PageShape, slot: usize, key_and_value: [&[f32]; 2]) {
        match &mut self.0 {
            Values::F32(floats) => shape.write(floats, slot, key_and_value),
            Values::F16(halves) if key_and_value.into_iter().all(fits_f16) => {
                for (place, row) in shape.places(slot).zip(key_and_value) {
                    assert_eq!(row.len(), shape.head_dim);
                    place.write(halves, row, narrow);
                }
            }
            Values::F16(halves) => {
                let mut floats = Buffer::zeros(halves.len());
                Storage::F16.decode(bytemuck::cast_slice(halves), &mut floats);
                shape.write(&mut floats, slot, key_and_value);
                self.0 = Values::F32(floats);
            }
        }
    }

    /// Fills `row` with the key and then any value in a slot.
    pub fn read(&self, shape: PageShape, slot: usize, row: &mut [f32]) {
        self.view().read(shape, slot, row);
    }
}

impl PageRef<'_> {
    /// As [`Page::read`].
    pub fn read(self, shape: PageShape, slot: usize, row: &mut [f32]) {
        for (place, row) in shape.places(slot).zip(row.chunks_mut(shape.head_dim)) {
            match self {
                Self::F32(floats) => place.read(floats, row, |run| *run),
                Self::F16(halves) => place.read(halves, row, widen),
            }
        }
    }
}

/// Whether f16 keeps 11 bits of the row's largest value, so that the row's error is small beside its size.
fn fits_f16(row: &[f32]) -> bool {
    // Comparing bits ranks a NaN highest.
    let largest = f32::from_bits(row.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
    largest == 0.0 || (half::f16::MIN_POSITIVE.to_f32_const()..=half::f16::MAX.to_f32_const()).contains(&largest)
}

fn narrow(values: &[f32; PANEL]) -> [u16; PANEL] {
    let mut halves = [0; PANEL];
    Storage::F16.encode(values, bytemuck::cast_slice_mut(&mut halves));
    halves
}

fn widen(halves: &[u16; PANEL]) -> [f32; PANEL] {
    let mut values = [0.0; PANEL];
    Storage::F16.decode(bytemuck::cast_slice(halves), &mut values);
    values
}
