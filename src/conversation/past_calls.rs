//! Writes a message's calls as the model wrote them, for a template that shows only a message's text.

use serde_json::Value;

use super::tool::list;
use crate::text::{ArgumentSyntax, CallFormat, CallSyntax, NamedCall};

/// Each call has a name, and an object of arguments. The templates of the formats that give `None` write calls themselves.
pub(super) fn write(format: &CallFormat, calls: &Value) -> Option<String> {
    let one = |call: &Value| {
        let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
        let arguments = |each: fn((&String, &Value)) -> String| {
            Some(arguments.as_object()?.iter().map(each).collect::<Vec<_>>().join(", "))
        };
        Some(match &format.call {
            CallSyntax::Object => {
                let fields = arguments(|(key, value)| format!("{}: {value}", Value::from(key.as_str())))?;
                format!(r#"{{"name": {name}, "arguments": {{{fields}}}}}"#)
            }
            CallSyntax::Named(NamedCall { arguments: ArgumentSyntax::Keywords, after_name, end, .. }) => {
                format!("{}{after_name}{}{end}", name.as_str()?, arguments(keyword)?)
            }
            CallSyntax::Named(_) => return None,
        })
    };
    let CallFormat { group: [open, close], padding: [before, after], separator, .. } = *format;
    let between = separator.map_or_else(|| [after, close, "\n", open, before].concat(), String::from);
    let calls = list(calls).map(one).collect::<Option<Vec<_>>>()?.join(&between);
    Some([open, before, &calls, after, close].concat())
}

fn keyword((key, value): (&String, &Value)) -> String {
    match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(flag) => format!("{key}={}", if *flag { "True" } else { "False" }),
        other => format!("{key}={other}"),
    }
}
