//! The text of one generation, as far as it can be shown.

use crate::{
    Result,
    text::tokenizer::{Detokenizer, Tokenizer},
};

/// Holds back incomplete characters, and what may turn out to be the start of a stop string.
pub(super) struct Transcript {
    detokenizer: Detokenizer,
    pub text: String,
    /// How many bytes of `text` have been given out.
    shown: usize,
    pub has_stopped: bool,
}

impl Transcript {
    pub fn new(detokenizer: Detokenizer) -> Self {
        Self { detokenizer, text: String::new(), shown: 0, has_stopped: false }
    }

    /// Returns the text that can now be shown.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32, stops: &[String]) -> Result<String> {
        let piece = self.detokenizer.push(tokenizer, id)?;
        Ok(self.push_text(&piece.unwrap_or_default(), stops))
    }

    pub fn push_text(&mut self, piece: &str, stops: &[String]) -> String {
        self.text += piece;
        let new = &self.text[self.shown..];
        let stop = stops.iter().filter_map(|stop| new.find(stop)).min();
        let may_start_a_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&new[at..]));
        let len = stop.or(new.char_indices().map(|(at, _)| at).find(may_start_a_stop)).unwrap_or(new.len());
        let shown = new[..len].to_owned();
        self.shown += len;
        if stop.is_some() {
            self.text.truncate(self.shown);
            self.has_stopped = true;
        }
        shown
    }

    /// Returns all that was held back.
    pub fn finish(&mut self, tokenizer: &Tokenizer, stops: &[String]) -> Result<String> {
        let rest = if self.has_stopped { String::new() } else { self.detokenizer.finish(tokenizer)? };
        Ok(self.push_text(&rest, stops) + &self.text[self.shown..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_stop_string_is_shown() {
        let (mut transcript, stops) = (Transcript::new(Detokenizer::default()), ["éab".into(), "bz".into()]);
        let shown = ["xé", "a", "cé", "ab!"].map(|piece| transcript.push_text(piece, &stops));
        assert_eq!(shown, ["x", "", "éac", ""]);
        assert!(transcript.has_stopped && transcript.text == "xéac");
    }
}
