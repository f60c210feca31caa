//! Byte-level tokenizers write a visible Latin-1 byte as itself, and the others in order from U+0100.

fn hidden() -> impl Iterator<Item = u8> {
    (0..=32).chain(127..=160).chain([173])
}

pub(super) fn char_of(byte: u8) -> char {
    hidden().zip('\u{100}'..).find(|&(hidden, _)| hidden == byte).map_or(byte.into(), |(_, stand_in)| stand_in)
}

pub(super) fn byte_of(c: char) -> u8 {
    (c as usize).checked_sub(256).and_then(|index| hidden().nth(index)).unwrap_or(c as u8)
}
