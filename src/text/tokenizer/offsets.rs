//! Where in a text its tokens lie.

use tokenizers::OffsetType;

use super::Tokenizer;
use crate::Result;

/// A text's last tokens may differ when it goes on, so this many more are read.
const MARGIN_TOKENS: usize = 16;

impl Tokenizer {
    /// The byte at which the token after the first `tokens` begins, or else the text's length. A character that is
    /// split between tokens goes with the later one.
    pub fn offset_after(&self, text: &str, tokens: usize) -> Result<usize> {
        let needed = tokens.saturating_add(MARGIN_TOKENS);
        let mut window = needed.saturating_mul(8);
        loop {
            let start = &text[..text.floor_char_boundary(window)];
            let encoding = self.encode_window(start, false, None, OffsetType::Byte)?;
            if encoding.len() > needed || start.len() == text.len() {
                let offset = encoding.get_offsets().get(tokens).map_or(text.len(), |&(offset, _)| offset);
                return Ok(text.floor_char_boundary(offset));
            }
            window *= 2;
        }
    }
}
