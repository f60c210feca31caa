//! JSON as Python writes it.

use std::borrow::Cow;

/// Python's `json` writes `NaN`, `Infinity` and `-Infinity`, which are not JSON. This makes them
/// zeros of the same length, for readers that have no use for those values.
pub(crate) fn without_non_finite(json: &str) -> Cow<'_, str> {
    const WORDS: [&str; 2] = ["NaN", "Infinity"];
    if !WORDS.iter().any(|word| json.contains(word)) {
        return json.into();
    }
    let (mut mended, mut in_string, mut escaped) = (json.to_owned(), false, false);
    for (at, byte) in json.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'N' | b'I' if !in_string => {
                if let Some(word) = WORDS.iter().find(|word| json[at..].starts_with(**word)) {
                    mended.replace_range(at..at + word.len(), &format!("{:<1$}", 0, word.len()));
                }
            }
            _ => {}
        }
    }
    mended.into()
}
