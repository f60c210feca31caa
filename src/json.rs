//! JSON as Python writes it.

use std::borrow::Cow;

/// Python's `json` writes `NaN`, `Infinity` and `-Infinity`, which are not JSON. This makes them
/// numbers of the same length: zero, and ones that are too large for an `f32`.
pub(crate) fn without_non_finite(json: &str) -> Cow<'_, str> {
    const WORDS: [(&str, &str); 2] = [("NaN", "0  "), ("Infinity", "1.00e300")];
    if !WORDS.iter().any(|(word, _)| json.contains(word)) {
        return json.into();
    }
    let (mut mended, mut in_string, mut escaped) = (json.to_owned(), false, false);
    for (at, byte) in json.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'N' | b'I' if !in_string => {
                if let Some((word, number)) = WORDS.iter().find(|(word, _)| json[at..].starts_with(word)) {
                    mended.replace_range(at..at + word.len(), number);
                }
            }
            _ => {}
        }
    }
    mended.into()
}
