//! Reads the fields of a config by name, so that none that matters is passed over.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{harmless::is_harmless, json::config_error};
use crate::{Error, Result, error::check_eps, limits};

fn is_off(value: &Value) -> bool {
    matches!(value, Value::Null | Value::Bool(false)) || value.as_object().is_some_and(Map::is_empty)
}

fn check_factor(name: &str, factor: f64) -> Result<f64> {
    match factor {
        1e-6..=1e6 => Ok(factor),
        other => Err(Error::invalid(format!("{name} must lie between 1e-6 and 1e6, but is {other}"))),
    }
}

/// The bytes of each value, by its field.
pub(super) type Settings = BTreeMap<&'static str, Vec<u8>>;

/// A size with the name of its field, for errors.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub name: &'static str,
    pub value: usize,
}

impl Size {
    pub const fn of(name: &'static str, value: usize) -> Self {
        Self { name, value }
    }
}

pub(super) struct Fields {
    unread: Map<String, Value>,
    /// What [`unnest`](Self::unnest) has left behind.
    outer: Map<String, Value>,
    /// Those that were read and differ from their defaults. Only they are fingerprinted, so that a
    /// later release can learn a field without disowning saved states.
    settings: Settings,
}

impl Fields {
    pub fn new(unread: Map<String, Value>) -> Self {
        Self { unread, outer: Map::new(), settings: BTreeMap::new() }
    }

    /// A field, if it is there, without making it part of the fingerprint.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.unread.remove(name).map(serde_path_to_error::deserialize).transpose();
        value.map_err(|error| config_error(name, error))
    }

    /// A field that has not been read, as it is.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.unread.get(name)
    }

    /// Reads the field `old` as `new`, unless that is there too.
    pub fn rename(&mut self, old: &str, new: &str) {
        if let Some(value) = self.unread.remove(old) {
            self.unread.entry(new).or_insert(value);
        }
    }

    /// Reads the field `old` as `new`, even if that is there too.
    pub fn prefer(&mut self, old: &str, new: &str) {
        if let Some(value) = self.unread.remove(old) {
            self.unread.insert(new.into(), value);
        }
    }

    /// Gives a field this value, unless it has one. It is for an architecture's own default of what shared code reads.
    pub fn provide(&mut self, name: &str, value: impl Into<Value>) {
        if self.peek(name).is_none_or(Value::is_null) {
            self.unread.insert(name.into(), value.into());
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.unread.insert(name.into(), value.into());
    }

    /// Removes a field of the object `name`.
    pub fn take_inner(&mut self, name: &str, inner: &str) -> Option<Value> {
        self.unread.get_mut(name)?.as_object_mut()?.remove(inner)
    }

    /// Refuses a field that is there and has any other value.
    pub fn expect(&mut self, name: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        match self.unread.remove(name).filter(|found| !found.is_null() && *found != supported) {
            Some(found) => Err(Error::format(format!("{name} is {found}, but only {supported} is supported"))),
            None => Ok(()),
        }
    }

    /// A list with an entry for each layer, if it is there.
    pub fn for_each_layer<T: DeserializeOwned>(&mut self, name: &str, n_layers: usize) -> Result<Option<Vec<T>>> {
        match self.take::<Option<Vec<T>>>(name)?.flatten() {
            Some(list) if list.len() != n_layers => {
                Err(Error::invalid(format!("{name} has {} entries for {n_layers} layers", list.len())))
            }
            list => Ok(list),
        }
    }

    /// Puts the fields of the object `name` in the place of these. Of the outer ones, any in `kept` stay, if the inner
    /// object lacks them or has them switched off.
    pub fn unnest(&mut self, name: &str, kept: &[&str]) -> Result<()> {
        let Some(mut inner) = self.take::<Option<Map<String, Value>>>(name)?.flatten() else { return Ok(()) };
        for (name, value) in self.unread.iter().filter(|(name, _)| kept.contains(&name.as_str())) {
            if inner.get(name).is_none_or(is_off) {
                inner.insert(name.clone(), value.clone());
            }
        }
        self.outer = std::mem::replace(&mut self.unread, inner);
        self.outer.retain(|name, _| !self.unread.contains_key(name));
        Ok(())
    }

    /// For fields that change no result.
    pub fn ignore(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    fn record<T: PartialEq>(&mut self, name: &'static str, value: T, default: T, bytes: &[u8]) -> T {
        if value != default {
            self.settings.insert(name, bytes.into());
        }
        value
    }

    /// Makes a setting that was read with [`take`](Self::take) part of the fingerprint.
    pub fn remember(&mut self, name: &'static str, bytes: impl IntoIterator<Item = u8>) {
        self.settings.insert(name, bytes.into_iter().collect());
    }

    /// The most tokens that a stream may have, which is not part of the fingerprint.
    pub fn context_length(&mut self, default: u64) -> Result<u64> {
        match self.take::<Option<u64>>("max_position_embeddings")?.flatten().unwrap_or(default) {
            0 => Err(Error::invalid("max_position_embeddings must be at least 1")),
            tokens => Ok(tokens),
        }
    }

    /// Those of the ids in a field that the vocabulary has.
    pub fn token_ids(&mut self, name: &str, default: Option<i64>, vocab_size: usize) -> Result<Vec<u32>> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a token id or a list of them")]
        enum Ids {
            One(Option<i64>),
            Many(Vec<i64>),
        }

        let ids = match self.take(name)?.unwrap_or(Ids::One(default)) {
            Ids::One(id) => Vec::from_iter(id),
            Ids::Many(ids) => ids,
        };
        Ok(ids.into_iter().filter_map(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < vocab_size).collect())
    }

    /// What a norm adds under its root.
    pub fn eps(&mut self, name: &'static str, default: f64) -> Result<f32> {
        let eps = self.number(name, default)? as f32;
        check_eps(name, eps).map(|()| eps)
    }

    /// As in Python, null is false.
    pub fn flag(&mut self, name: &'static str, default: bool) -> Result<bool> {
        let value = self.take::<Option<bool>>(name)?.map_or(default, |value| value == Some(true));
        Ok(self.record(name, value, default, &[]))
    }

    /// A whole number from 1 to the widest that a layer may be.
    pub fn size(&mut self, name: &'static str, default: usize) -> Result<usize> {
        let value = self.take::<Option<usize>>(name)?.flatten().unwrap_or(default);
        limits::positive(name, value, limits::MAX_WIDTH)?;
        Ok(self.record(name, value, default, &(value as u64).to_le_bytes()))
    }

    /// A [`size`](Self::size) for which "auto" means the default.
    pub fn size_or_auto(&mut self, name: &'static str, default: usize) -> Result<usize> {
        if self.peek(name).is_some_and(|size| size == "auto") {
            self.ignore(&[name]);
        }
        self.size(name, default)
    }

    /// A [`size`](Self::size) for which null and 0 mean that there is none.
    pub fn optional_size(&mut self, name: &'static str, default: Option<usize>) -> Result<Option<usize>> {
        let value = self.take::<Option<usize>>(name)?.unwrap_or(default).unwrap_or(0);
        limits::at_most(name, value as u64, limits::MAX_WIDTH as u64)?;
        self.record(name, value, default.unwrap_or(0), &(value as u64).to_le_bytes());
        Ok(Some(value).filter(|&value| value > 0))
    }

    /// A positive number of moderate size, which is 1 by default.
    pub fn factor(&mut self, name: &'static str) -> Result<f64> {
        self.number(name, 1.0).and_then(|factor| check_factor(name, factor))
    }

    /// A list of `N` such factors.
    pub fn factors<const N: usize>(&mut self, name: &'static str) -> Result<[f32; N]> {
        let listed = self.take::<Option<Vec<f64>>>(name)?.flatten().unwrap_or_else(|| vec![1.0; N]);
        let wrong = |listed: Vec<_>| Error::invalid(format!("{name} must have {N} values, but has {}", listed.len()));
        let factors: [f64; N] = listed.try_into().map_err(wrong)?;
        factors.iter().try_for_each(|&factor| check_factor(name, factor).map(drop))?;
        Ok(self.record(name, factors, [1.0; N], &factors.map(f64::to_le_bytes).concat()).map(|factor| factor as f32))
    }

    pub fn number(&mut self, name: &'static str, default: f64) -> Result<f64> {
        let value = self.take::<Option<f64>>(name)?.flatten().unwrap_or(default);
        Ok(self.record(name, value, default, &value.to_le_bytes()))
    }

    /// `base` times the factor in the field, which must come to a whole multiple of `heads`.
    pub fn expanded(&mut self, name: &'static str, default: f64, base: usize, heads: usize) -> Result<usize> {
        let factor = self.number(name, default)?;
        let (exact, width) = (base as f64 * factor, (base as f64 * factor).round() as usize);
        if (exact - width as f64).abs() > 1e-5 * exact || width == 0 || !width.is_multiple_of(heads) {
            let wanted = if heads > 1 { format!("multiple of num_heads {heads}") } else { "whole number".into() };
            return Err(Error::invalid(format!("{name} {factor} gives a width of {exact}, not a positive {wanted}")));
        }
        limits::at_most("the width that expand_k or expand_v gives", width as u64, limits::MAX_WIDTH as u64)?;
        Ok(width)
    }

    /// One of `choices`, whose first is the default. Null is the choice named "null".
    pub fn choice<T: Copy>(&mut self, name: &'static str, choices: &[(&str, T)]) -> Result<T> {
        let default = choices[0].0;
        let found = self.take::<Option<String>>(name)?.map_or(default.into(), |value| value.unwrap_or("null".into()));
        let Some(&(label, value)) = choices.iter().find(|(label, _)| *label == found) else {
            let known = choices.iter().map(|(label, _)| *label).collect::<Vec<_>>().join(", ");
            return Err(Error::format(format!("{name} {found:?} is not supported; expected one of: {known}")));
        };
        self.record(name, label, default, label.as_bytes());
        Ok(value)
    }

    /// Refuses any field that is left and might change the result.
    pub fn finish(self, model_type: &str) -> Result<Settings> {
        if let Some((name, _)) = self.unread.iter().chain(&self.outer).find(|(name, value)| !is_harmless(name, value)) {
            return Err(Error::format(format!(
                "the field {name:?} is unknown for model_type {model_type:?} and may change the result; \
                 remove it from the config if it does not"
            )));
        }
        Ok(self.settings)
    }
}
