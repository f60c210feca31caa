//! Tokenises a long text in overlapping windows, since the pipeline takes about 150 bytes for each of a text's.
//!
//! No place is safe to cut for every tokenizer, and a window's tokens are wrong near its edges. So two
//! windows are joined only at a seam: a stretch of their overlap, away from both edges, in which they
//! agree on every token and word. Without one, the window grows.

use std::ops::Range;

use tokenizers::{Encoding, OffsetType};

use crate::Result;

/// In bytes, like the next three.
const WINDOW: usize = 1 << 16;
const SEAM: usize = 2048;
/// Between a seam and the edge of a window.
const MARGIN: usize = 1024;
/// Patterns look to the end of a run of white space, so none is cut unless it fills a window of this size.
const BLANK_WINDOW: usize = 1 << 20;
/// In a repeating text, a window must start in step with the tokens. This many starts are tried.
const STARTS: usize = 128;

#[derive(PartialEq)]
struct Token {
    id: u32,
    /// In the whole text.
    bytes: Range<usize>,
    starts_word: bool,
}

pub(super) fn encode(
    text: &str,
    encode_whole: impl Fn(&str, OffsetType) -> Result<Encoding>,
    mut take: impl FnMut(&[u32]) -> Result<()>,
) -> Result<()> {
    if text.len() <= WINDOW {
        return take(encode_whole(text, OffsetType::None)?.get_ids());
    }
    let tokens_in = |window: Range<usize>| -> Result<Vec<Token>> {
        let (start, encoding) = (window.start, encode_whole(&text[window], OffsetType::Byte)?);
        let (ids, offsets, words) = (encoding.get_ids(), encoding.get_offsets(), encoding.get_word_ids());
        let token = |at: usize| Token {
            id: ids[at],
            bytes: start + offsets[at].0..start + offsets[at].1,
            starts_word: at == 0 || words[at] != words[at - 1],
        };
        Ok((0..ids.len()).map(token).collect())
    };
    let mut give = |tokens: &[Token]| take(&tokens.iter().map(|token| token.id).collect::<Vec<_>>());

    // The tokens that start before `done` have been given.
    let (mut start, mut done, mut size) = (0, 0, WINDOW);
    loop {
        let end = text.floor_char_boundary(start + size);
        let tokens = tokens_in(start..end)?;
        if end == text.len() {
            return give(starting_in(&tokens, done..usize::MAX));
        }
        let seam = text.floor_char_boundary(end - MARGIN - SEAM)..text.floor_char_boundary(end - MARGIN);
        let expected = starting_in(&tokens, seam.clone());
        let cuts_blank = size < BLANK_WINDOW && text[seam.end..end].trim().is_empty();
        let mut next_start = None;
        if !expected.is_empty() && !cuts_blank {
            let starts = text[..text.floor_char_boundary(seam.start - MARGIN)].char_indices().rev().take(STARTS);
            for (candidate, _) in starts {
                if starting_in(&tokens_in(candidate..end)?, seam.clone()) == expected {
                    next_start = Some(candidate);
                    break;
                }
            }
        }
        match next_start {
            Some(next_start) => {
                give(starting_in(&tokens, done..seam.start))?;
                (start, done, size) = (next_start, seam.start, WINDOW);
            }
            None => size *= 2,
        }
    }
}

fn starting_in(tokens: &[Token], bytes: Range<usize>) -> &[Token] {
    let before = |byte| tokens.iter().take_while(|token| token.bytes.start < byte).count();
    &tokens[before(bytes.start)..before(bytes.end)]
}
