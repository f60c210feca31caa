//! Takes the longest token that the bytes of a text start with, again and again.

use tokenizers::Token;

use super::bpe::Tokens;

/// The tokens are spelled as byte-level tokenizers spell them, so that the same decoder serves.
pub(super) struct LongestMatch {
    pub tokens: Tokens,
    /// The bytes of each token that is text, with its id, sorted.
    pub sorted: Vec<(Vec<u8>, u32)>,
}

impl LongestMatch {
    /// The tokens have ids and offsets, but no text.
    pub fn tokenize(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let rest = &text.as_bytes()[start..];
            let (len, id) =
                self.longest(rest).ok_or_else(|| format!("it has no token for the byte {:#04x}", rest[0]))?;
            let characters = (text.floor_char_boundary(start), text.ceil_char_boundary(start + len));
            tokens.push(Token::new(id, String::new(), characters));
            start += len;
        }
        Ok(tokens)
    }

    /// The length and the id of the longest token that `text` starts with.
    fn longest(&self, text: &[u8]) -> Option<(usize, u32)> {
        let (mut candidates, mut best) = (&self.sorted[..], None);
        for (at, byte) in text.iter().enumerate() {
            candidates = &candidates[candidates.partition_point(|(token, _)| token.get(at) < Some(byte))..];
            candidates = &candidates[..candidates.partition_point(|(token, _)| token.get(at) == Some(byte))];
            let Some((shortest, id)) = candidates.first() else { break };
            if shortest.len() == at + 1 {
                best = Some((at + 1, *id));
            }
        }
        best
    }
}
