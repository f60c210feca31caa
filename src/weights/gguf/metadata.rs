//! The keys and values of a header.

use std::{collections::BTreeMap, io::Read};

use super::source::Source;
use crate::{Error, Result, limits, weights::room};

const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// A key of one byte with its length, a type, and a value of one byte.
const SMALLEST_ENTRY_BYTES: u64 = 9 + 4 + 1;

#[derive(Debug, Default)]
pub(crate) struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    pub(super) fn read(source: &mut Source<impl Read>, count: u64) -> Result<Self> {
        limits::at_most("the number of keys", count, limits::MAX_GGUF_ENTRIES)?;
        source.room_for(count, SMALLEST_ENTRY_BYTES)?;
        let mut values = BTreeMap::new();
        for _ in 0..count {
            let key = source.name()?;
            if values.contains_key(&key) {
                return Err(Error::format(format!("the key {key:?} appears twice")));
            }
            let value = Value::read(source, &key)?;
            values.insert(key, value);
        }
        Ok(Self(values))
    }

    /// None if the key is absent, and an error if its value is no `T`. Integers of any width will do.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        if let bytes @ 1_000_000.. = value.bytes_in_use() {
            room::check(key, bytes)?;
        }
        let wrong = || Error::format(format!("the key {key:?} should be {}, but is {}", T::EXPECTED, value.describe()));
        T::from_value(value).map(Some).ok_or_else(wrong)
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::format(format!("the key {key:?} is missing")))
    }

    /// In alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// None if the key is absent or holds a single value.
    pub fn array_len(&self, key: &str) -> Option<usize> {
        match self.0.get(key)? {
            Value::Numbers(kind, bytes) => Some(bytes.len() / kind.size()),
            Value::Strings(strings) => Some(strings.len()),
            Value::Number(_) | Value::String(_) => None,
        }
    }
}

#[derive(Debug)]
pub(crate) enum Value {
    Number(Number),
    String(Vec<u8>),
    /// As they lie in the file.
    Numbers(Kind, Vec<u8>),
    Strings(Strings),
}

impl Value {
    fn read(source: &mut Source<impl Read>, key: &str) -> Result<Self> {
        let kind = |id| Kind::of(id).ok_or_else(|| Error::format(format!("the key {key:?} has the unknown type {id}")));
        let mut bytes = Vec::new();
        Ok(match source.u32()? {
            STRING => {
                let len = source.u64()?;
                source.append(len, 1, &mut bytes)?;
                Self::String(bytes)
            }
            ARRAY => match (source.u32()?, source.u64()?) {
                (STRING, count) => Self::Strings(Strings::read(source, count)?),
                (ARRAY, _) => return Err(Error::format(format!("the key {key:?} is an array of arrays"))),
                (id, count) => {
                    let kind = kind(id)?;
                    source.append(count, kind.size() as u64, &mut bytes)?;
                    Self::Numbers(kind, bytes)
                }
            },
            id => {
                let kind = kind(id)?;
                source.append(1, kind.size() as u64, &mut bytes)?;
                Self::Number(kind.decode(&bytes))
            }
        })
    }

    /// The most memory that its user may need, such as a tokenizer for its tables.
    fn bytes_in_use(&self) -> u64 {
        let (items, text) = match self {
            Self::Number(_) => (1, 0),
            Self::String(bytes) => (1, bytes.len()),
            Self::Numbers(kind, bytes) => (bytes.len() / kind.size(), 0),
            Self::Strings(strings) => (strings.len(), strings.bytes.len()),
        };
        64 * items as u64 + room::STRING_COPIES * text as u64
    }

    fn numbers(&self) -> Option<impl Iterator<Item = Number>> {
        let Self::Numbers(kind, bytes) = self else { return None };
        Some(bytes.chunks_exact(kind.size()).map(|bytes| kind.decode(bytes)))
    }

    fn describe(&self) -> String {
        match self {
            Self::Number(Number::Integer(value)) => value.to_string(),
            Self::Number(Number::Float(value)) => format!("{value:?}"),
            Self::Number(Number::Bool(value)) => value.to_string(),
            Self::String(bytes) if str::from_utf8(bytes).is_ok() => "a string".into(),
            Self::String(_) => "a string that is not UTF-8".into(),
            Self::Numbers(Kind::Unsigned(size), _) => format!("an array of u{}", 8 * size),
            Self::Numbers(Kind::Signed(size), _) => format!("an array of i{}", 8 * size),
            Self::Numbers(Kind::Float(size), _) => format!("an array of f{}", 8 * size),
            Self::Numbers(Kind::Bool, _) => "an array of booleans".into(),
            Self::Strings(_) => "an array of strings".into(),
        }
    }
}

/// The type of a number, with its size in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
    Bool(bool),
}

impl Kind {
    fn of(id: u32) -> Option<Self> {
        Some(match id {
            0 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            7 => Self::Bool,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => return None,
        })
    }

    fn size(self) -> usize {
        match self {
            Self::Unsigned(size) | Self::Signed(size) | Self::Float(size) => size,
            Self::Bool => 1,
        }
    }

    fn decode(self, bytes: &[u8]) -> Number {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match self {
            Self::Unsigned(_) => Number::Integer(bits.into()),
            Self::Signed(size) => {
                let spare = 64 - 8 * size;
                Number::Integer(((bits << spare).cast_signed() >> spare).into())
            }
            Self::Float(4) => Number::Float(f32::from_bits(bits as u32).into()),
            Self::Float(_) => Number::Float(f64::from_bits(bits)),
            Self::Bool => Number::Bool(bits != 0),
        }
    }
}

impl Number {
    fn whole<T: TryFrom<i128>>(self) -> Option<T> {
        if let Self::Integer(value) = self { value.try_into().ok() } else { None }
    }

    fn real(self) -> Option<f64> {
        match self {
            Self::Integer(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            Self::Bool(_) => None,
        }
    }
}

/// An array of strings, end to end: a vocabulary takes two allocations, not one for each token.
#[derive(Debug)]
pub(crate) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Strings {
    fn read(source: &mut Source<impl Read>, count: u64) -> Result<Self> {
        const { assert!(limits::MAX_HEADER_BYTES <= u32::MAX as u64) };
        source.room_for(count, size_of::<u64>() as u64)?;
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let len = source.u64()?;
            source.append(len, 1, &mut bytes)?;
            ends.push(bytes.len() as u32);
        }
        Ok(Self { bytes, ends })
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// The strings should be UTF-8, but nothing has checked that.
    #[cfg_attr(not(feature = "text"), allow(dead_code, reason = "only a tokenizer reads the strings"))]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.bytes[start as usize..end as usize])
    }
}

/// A type that [`Metadata::get`] can give.
pub(crate) trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

impl FromValue<'_> for usize {
    const EXPECTED: &'static str = "a whole number, 0 or more";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Number(number) = value { number.whole() } else { None }
    }
}

impl FromValue<'_> for u32 {
    const EXPECTED: &'static str = "a whole number from 0 to 4294967295";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Number(number) = value { number.whole() } else { None }
    }
}

impl FromValue<'_> for f64 {
    const EXPECTED: &'static str = "a number";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Number(number) = value { number.real() } else { None }
    }
}

impl FromValue<'_> for bool {
    const EXPECTED: &'static str = "true or false";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Number(Number::Bool(value)) = value { Some(*value) } else { None }
    }
}

impl FromValue<'_> for String {
    const EXPECTED: &'static str = "a string";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::String(bytes) = value { str::from_utf8(bytes).ok().map(Self::from) } else { None }
    }
}

/// Booleans count as 0 and 1.
impl FromValue<'_> for Vec<usize> {
    const EXPECTED: &'static str = "an array of whole numbers, each 0 or more";

    fn from_value(value: &Value) -> Option<Self> {
        value
            .numbers()?
            .map(|number| if let Number::Bool(on) = number { Some(on.into()) } else { number.whole() })
            .collect()
    }
}

impl FromValue<'_> for Vec<f64> {
    const EXPECTED: &'static str = "an array of numbers";

    fn from_value(value: &Value) -> Option<Self> {
        value.numbers()?.map(Number::real).collect()
    }
}

impl<'a> FromValue<'a> for &'a Strings {
    const EXPECTED: &'static str = "an array of strings";

    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::Strings(strings) = value { Some(strings) } else { None }
    }
}
