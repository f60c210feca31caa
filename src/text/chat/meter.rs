//! Counts what a template makes, and stops it before that is too much.
//!
//! A template comes with a model, so anyone may have written it. minijinja limits only its steps, and one step can
//! double a string.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use minijinja::{Error, ErrorKind, Value, value::ValueKind};

use crate::limits::{MAX_TEMPLATE_MEMORY, MAX_TEXT_BYTES};

/// The largest value: a text, or a list or a map with all that is in it.
pub(super) const MAX_VALUE_BYTES: usize = 2 * MAX_TEXT_BYTES as usize;

/// Values are printed, compared and dropped by recursion. JSON from a request has up to 128 levels.
const MAX_DEPTH: usize = 136;

/// What an item of a list or a map counts as.
const ITEM_BYTES: usize = 32;

/// Steps can be slow, as a search in a long text is.
const MAX_TIME: Duration = Duration::from_secs(20);

/// These make a list of a text's characters.
const BY_CHARACTER: [&str; 12] = [
    "list",
    "sort",
    "unique",
    "map",
    "select",
    "reject",
    "selectattr",
    "rejectattr",
    "groupby",
    "batch",
    "slice",
    "join",
];

pub(super) fn refusal(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

pub(super) fn check_size(bytes: usize) -> Result<(), Error> {
    match bytes > MAX_VALUE_BYTES {
        true => Err(refusal(format!("it makes a value above the limit of {MAX_VALUE_BYTES} bytes"))),
        false => Ok(()),
    }
}

/// Of one rendering.
pub(super) struct Meter {
    made: AtomicUsize,
    started: Instant,
}

impl Meter {
    pub fn new() -> Self {
        Self { made: AtomicUsize::new(0), started: Instant::now() }
    }

    fn charge(&self, bytes: usize) -> Result<(), Error> {
        check_size(bytes)?;
        if self.made.fetch_add(bytes, Relaxed) + bytes > MAX_TEMPLATE_MEMORY {
            return Err(refusal(format!("its values are above the limit of {MAX_TEMPLATE_MEMORY} bytes in all")));
        }
        match self.started.elapsed() > MAX_TIME {
            true => Err(refusal(format!("it runs past the limit of {} s", MAX_TIME.as_secs()))),
            false => Ok(()),
        }
    }

    /// Counts a value that has just been made. A lazy list becomes a real one, since it may hide a chain of others.
    pub fn made(&self, value: Value) -> Result<Value, Error> {
        let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
        let value = match is_list && value.downcast_object_ref::<Vec<Value>>().is_none() {
            true => value.try_iter()?.take(MAX_VALUE_BYTES / ITEM_BYTES + 1).collect(),
            false => value,
        };
        let mut extent = Extent::default();
        extent.add(&value, 0)?;
        // The texts inside a list are shared, not copied.
        self.charge(extent.items * ITEM_BYTES + value.as_str().map_or(0, str::len)).map(|()| value)
    }

    /// Checks a value that is about to go into a namespace.
    pub fn stored(&self, value: Value) -> Result<Value, Error> {
        check_is_data(&value).map(|()| value)
    }

    /// Counts what a filter or a method is about to make, if that can be far more than it is given.
    pub fn before_call(&self, name: &str, subject: &Value, arguments: &[Value]) -> Result<(), Error> {
        let (text, first) = (subject.as_str().unwrap_or_default(), arguments.first().and_then(Value::as_str));
        let mut given = Extent::default();
        let mut given = || arguments.iter().try_for_each(|argument| given.add(argument, 0)).map(|()| given.bytes());
        if BY_CHARACTER.contains(&name) {
            self.charge(text.len() * ITEM_BYTES)?;
        }
        let lines = || text.matches('\n').count() + 1;
        self.charge(match name {
            "replace" => text.matches(first.unwrap_or_default()).count().saturating_mul(given()?),
            // The separator is the subject of the method, and the argument of the filter.
            "join" => len(subject).saturating_mul(arguments.first().map_or(0, len)),
            "indent" => lines().saturating_mul(largest_number(arguments).max(4)),
            "batch" | "slice" => largest_number(arguments).saturating_mul(ITEM_BYTES),
            "lines" | "splitlines" => lines() * ITEM_BYTES,
            "split" => {
                first.map_or_else(|| text.split_whitespace().count(), |by| text.matches(by).count()) * ITEM_BYTES
            }
            "format" => {
                let widths = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
                let widest = widths.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
                text.matches(['%', '{']).count().saturating_mul(widest.saturating_add(given()?))
            }
            _ => 0,
        })
    }
}

fn len(value: &Value) -> usize {
    value.as_str().map(str::len).or(value.len()).unwrap_or(0)
}

/// Of those that are given by their place or by a keyword.
fn largest_number(arguments: &[Value]) -> usize {
    let named = arguments.iter().filter_map(|argument| argument.as_object()?.try_iter_pairs()).flatten();
    let all = arguments.iter().cloned().chain(named.map(|(_, value)| value));
    all.filter_map(|value| value.as_usize()).max().unwrap_or(0)
}

/// These can change or hold other values out of sight, so they could form a circle or an endless chain.
fn check_is_data(value: &Value) -> Result<(), Error> {
    let kind = value.as_object().map_or("", |object| object.type_name());
    match ["::Namespace", "::Loop", "::Macro"].iter().any(|name| kind.ends_with(name)) {
        true => Err(refusal("it puts a namespace, a loop or a macro inside another value")),
        false => Ok(()),
    }
}

/// The size of a value, if nothing in it were shared.
#[derive(Default)]
struct Extent {
    items: usize,
    text_bytes: usize,
}

impl Extent {
    fn bytes(&self) -> usize {
        self.items * ITEM_BYTES + self.text_bytes
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.items += usize::from(depth > 0);
        self.text_bytes += value.as_str().map_or(0, str::len);
        check_size(self.bytes())?;
        let Some(object) = value.as_object() else { return Ok(()) };
        if depth > MAX_DEPTH {
            return Err(refusal(format!("it nests values past the limit of {MAX_DEPTH} levels")));
        }
        // A call block passes its body as the keyword `caller`.
        let is_call = value.is_kwargs();
        let mut add = |item: Value| check_is_data(&item).and_then(|()| self.add(&item, depth + 1));
        match value.kind() {
            ValueKind::Map => (object.try_iter_pairs().into_iter().flatten())
                .filter(|(key, _)| !(is_call && key.as_str() == Some("caller")))
                .try_for_each(|(key, item)| add(key).and_then(|()| add(item))),
            _ => object.try_iter().into_iter().flatten().try_for_each(add),
        }
    }
}
