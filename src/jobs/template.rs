//! The template of `--user`: Jinja over a record's fields.

use minijinja::{Environment, ErrorKind, UndefinedBehavior, escape_formatter};

use super::record::{Record, Value};
use crate::{Error, Result, json::without_non_finite};

const NAME: &str = "--user";
/// The most steps for one record.
const FUEL: u64 = 10_000_000;
/// What a template calls a line of plain text.
const BARE_TEXT: &str = "text";

pub(super) struct Template<'a> {
    environment: Environment<'a>,
    /// Sorted.
    pub fields: Vec<String>,
}

fn failed(error: minijinja::Error) -> Error {
    Error::invalid(format!("the template failed: {error}"))
}

impl<'a> Template<'a> {
    pub fn new(source: &'a str) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // A template may ask whether a field is there, but a prompt never gets a gap or "none" in its place.
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_formatter(|out, state, value| match value.is_none() {
            true => Err(minijinja::Error::new(ErrorKind::InvalidOperation, "it would print a null")),
            false => escape_formatter(out, state, value),
        });
        environment.add_filter("tojson", |value: &minijinja::Value| serde_json::to_string(value).unwrap_or_default());
        environment.add_template(NAME, source).map_err(failed)?;
        let mut fields = Vec::from_iter(environment.get_template(NAME).map_err(failed)?.undeclared_variables(false));
        // A name such as `range` is a function only where it is called.
        fields.retain(|name| {
            environment.globals().all(|(global, _)| global != name || !source.contains(&format!("{name}(")))
        });
        fields.sort();
        if fields.is_empty() {
            return Err(Error::invalid(
                "--user names no field, so all prompts would be alike; write one as {{ text }}",
            ));
        }
        Ok(Self { environment, fields })
    }

    pub fn finds(record: &Record<'_>, field: &str) -> bool {
        record.get(field).is_some() || field == BARE_TEXT && record.bare_text.is_some()
    }

    /// Each text goes through `cut`.
    pub fn render(&self, record: &Record<'_>, cut: impl Fn(&str) -> Result<&str>) -> Result<String> {
        let (mut variables, mut absent) = (Vec::new(), None);
        for name in &self.fields {
            let value: minijinja::Value = match (record.get(name), &record.bare_text) {
                (Some(Value::Text(text)), _) => cut(text)?.into(),
                (None, Some(text)) if name == BARE_TEXT => cut(text)?.into(),
                (Some(Value::Blank), _) => "".into(),
                (Some(Value::Json(json)), _) if json != "NaN" => serde_json::from_str(&without_non_finite(json))
                    .map_err(|error| Error::format(format!("{name:?} cannot be read: {error}")))?,
                _ => {
                    absent.get_or_insert(name);
                    continue;
                }
            };
            variables.push((name.as_str(), value));
        }
        let template = self.environment.get_template(NAME).map_err(failed)?;
        template.render(minijinja::Value::from_iter(variables)).map_err(|error| match absent {
            Some(name) if error.kind() == ErrorKind::UndefinedError => record.lacks(&[name], ", which --user needs"),
            _ => failed(error),
        })
    }
}
