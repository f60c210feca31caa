//! Refuses a schema that would take too much stack or memory to compile.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    Result,
    limits::{MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_SCHEMA_ITEMS, MAX_SCHEMA_PARTS, MAX_SCHEMA_REFERENCES, at_most},
};

/// The compiler writes a rule for each item that these count.
const COUNTS: [&str; 4] = ["minItems", "maxItems", "minProperties", "maxProperties"];

/// Keywords that rule nothing out.
const ANNOTATIONS: [&str; 9] =
    ["title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id", "$comment"];

/// A text this long costs as much as one part.
const BYTES_PER_PART: usize = 256;

pub(crate) fn check_schema(schema: &Value) -> Result<()> {
    let mut survey = Survey::default();
    survey.visit(schema, 0)?;
    at_most("the schema's size in bytes", schema.to_string().len() as u64, MAX_SCHEMA_BYTES)?;
    at_most("the sum of the schema's minItems, maxItems and the like", survey.items, MAX_SCHEMA_ITEMS)?;
    // The compiler follows each reference once, so no path through them is deeper than this.
    let depths = survey.references.values().sum();
    at_most("the sum of the depths of the schema's different $refs", depths, MAX_SCHEMA_REFERENCES)?;
    let mut expansion = Expansion { root: schema, path: Vec::new(), visits: 0 };
    expansion.measure(schema, false, 0).map(drop)
}

/// What a schema's `$ref` points to, if that is a place in `root`.
pub(crate) fn referent<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

#[derive(Default)]
struct Survey<'a> {
    /// The greatest depth at which each stands. Under another `$id`, the same text is another reference.
    references: HashMap<(usize, &'a str), u64>,
    ids: usize,
    items: u64,
}

impl<'a> Survey<'a> {
    fn visit(&mut self, value: &'a Value, depth: u64) -> Result<()> {
        at_most("the schema's depth", depth, MAX_SCHEMA_DEPTH)?;
        let has_id = usize::from(value["$id"].is_string() || value["id"].is_string());
        self.ids += has_id;
        if let Some(reference) = value["$ref"].as_str() {
            let deepest = self.references.entry((self.ids, reference)).or_default();
            *deepest = (depth + 1).max(*deepest);
        }
        let counts = COUNTS.iter().filter_map(|count| value[count].as_f64());
        self.items = self.items.saturating_add(counts.fold(0.0, f64::max) as u64);
        children(value).try_for_each(|child| self.visit(child, depth + 1))?;
        self.ids += has_id;
        Ok(())
    }
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|fields| fields.values()))
}

/// A schema once its `allOf`s are multiplied out: its alternatives, and the parts in all of them.
#[derive(Clone, Copy)]
struct Size {
    alternatives: u64,
    parts: u64,
}

impl Size {
    fn or(self, other: Self) -> Self {
        Self { alternatives: self.alternatives + other.alternatives, parts: self.parts + other.parts }
    }

    fn and(self, other: Self) -> Result<Self> {
        let parts = self.parts.saturating_mul(other.alternatives);
        let parts = parts.saturating_add(other.parts.saturating_mul(self.alternatives));
        check_parts(parts).map(|()| Self { alternatives: self.alternatives * other.alternatives, parts })
    }
}

fn check_parts(parts: u64) -> Result<()> {
    at_most("the number of the schema's parts, with its alternatives multiplied out,", parts, MAX_SCHEMA_PARTS)
}

struct Expansion<'a> {
    root: &'a Value,
    /// The references that are being followed.
    path: Vec<&'a Value>,
    visits: u64,
}

impl<'a> Expansion<'a> {
    /// The compiler copies what a reference points to only where that `is_joined` with another schema.
    fn measure(&mut self, schema: &'a Value, is_joined: bool, depth: u64) -> Result<Size> {
        self.visits += 1;
        check_parts(self.visits)?;
        at_most("the schema's depth, with the $refs that stand beside other keywords,", depth, 2 * MAX_SCHEMA_DEPTH)?;
        let one = |parts| Size { alternatives: 1, parts };
        let Some(fields) = schema.as_object() else {
            let own = 1 + (schema.as_str().map_or(0, str::len) / BYTES_PER_PART) as u64;
            let sizes = children(schema).map(|child| self.measure(child, is_joined, depth + 1).map(|size| size.parts));
            return Ok(one(own + sizes.sum::<Result<u64>>()?));
        };
        let rules = fields.keys().filter(|key| !ANNOTATIONS.contains(&key.as_str())).count();
        let combines = ["$ref", "anyOf", "oneOf"].iter().any(|key| fields.contains_key(*key));
        let is_joined = is_joined || (combines && rules > 1) || children(&schema["allOf"]).count() > 0;
        let (mut size, mut definitions) = (one(1), 0);
        let is_in_place = self.path.is_empty();
        for (key, value) in fields {
            let mut measure = |part| self.measure(part, is_joined, depth + 1);
            size = match (key.as_str(), value) {
                ("allOf", Value::Array(all)) => all.iter().try_fold(size, |size, part| size.and(measure(part)?))?,
                ("anyOf" | "oneOf" | "enum", Value::Array(any)) if !any.is_empty() => {
                    let none = Size { alternatives: 0, parts: 0 };
                    size.and(any.iter().try_fold(none, |sum, part| measure(part).map(|size| sum.or(size)))?)?
                }
                ("$defs" | "definitions", _) if is_in_place => {
                    definitions += self.measure(value, false, depth + 1)?.parts;
                    size
                }
                (_, Value::String(_)) if ANNOTATIONS.contains(&key.as_str()) => size,
                _ => size.and(one(measure(value)?.parts + (key.len() / BYTES_PER_PART) as u64))?,
            };
        }
        let is_new = |target: &&Value| is_joined && !self.path.iter().any(|own| std::ptr::eq(*own, *target));
        if let Some(target) = referent(schema, self.root).filter(is_new) {
            self.path.push(target);
            size = size.and(self.measure(target, true, depth + 1)?)?;
            self.path.pop();
        }
        check_parts(size.parts + definitions).map(|()| size)
    }
}
