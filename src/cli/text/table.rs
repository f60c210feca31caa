//! The rows of a job's results, as tab-separated values or as JSON Lines.

use serde_json::Value;

pub(super) enum Cell {
    /// It is rounded in a table.
    Float(f64),
    Value(Value),
    /// JSON from the input, which is passed on as it was written.
    Raw(String),
}

/// One line, after a line of names if it is the `first` of a table.
pub(super) fn line(cells: &[(&str, Cell)], is_json: bool, is_first: bool) -> String {
    if is_json {
        let fields: Vec<_> =
            cells.iter().map(|(name, cell)| format!("{}:{}", Value::from(*name), cell.json())).collect();
        return format!("{{{}}}\n", fields.join(","));
    }
    let join = |texts: Vec<String>| texts.join("\t") + "\n";
    let names = is_first.then(|| join(cells.iter().map(|(name, _)| as_text(name)).collect()));
    names.unwrap_or_default() + &join(cells.iter().map(|(_, cell)| cell.text()).collect())
}

impl Cell {
    fn json(&self) -> String {
        match self {
            Self::Float(value) => Value::from(*value).to_string(),
            Self::Value(value) => value.to_string(),
            Self::Raw(json) => json.clone(),
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Float(value) => format!("{value:.4}"),
            Self::Value(Value::String(text)) => as_text(text),
            Self::Raw(json) if json == "null" => String::new(),
            Self::Raw(json) if json.parse::<f64>().is_ok_and(f64::is_finite) => json.clone(),
            Self::Raw(json) => as_text(&serde_json::from_str(json).unwrap_or_else(|_| json.clone())),
            Self::Value(value) => value.to_string(),
        }
    }
}

/// Escapes what would end the cell or steer a terminal, and puts an apostrophe before what a spreadsheet would take
/// for a formula or a quotation. One that is there already gets another, so that the first can always be removed.
fn as_text(text: &str) -> String {
    let is_misread = text.trim_start().starts_with(['=', '+', '-', '@', '"', '\'']);
    let escape = |c: char| if c.is_control() || c == '\\' { c.escape_default().collect() } else { c.to_string() };
    is_misread.then(|| "'".into()).into_iter().chain(text.chars().map(escape)).collect()
}
