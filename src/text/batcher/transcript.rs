//! The text of one generation, as far as it can be shown.

/// Holds back what may turn out to be the start of a stop string.
#[derive(Default)]
pub(super) struct Transcript {
    pub text: String,
    /// How many bytes of `text` have been given out.
    shown: usize,
    /// The stop string that has ended it.
    pub stop: Option<String>,
}

impl Transcript {
    /// Returns the text that can now be shown.
    pub fn push<'a>(&mut self, piece: &str, stops: impl Iterator<Item = &'a String> + Clone) -> String {
        if self.stop.is_some() {
            return String::new();
        }
        self.text += piece;
        let new = &self.text[self.shown..];
        let stop = stops.clone().filter_map(|stop| Some((new.find(stop)?, stop))).min();
        let may_start_a_stop = |&at: &usize| stops.clone().any(|stop| stop.starts_with(&new[at..]));
        let held = || new.char_indices().map(|(at, _)| at).find(may_start_a_stop);
        let shown = new[..stop.map(|(at, _)| at).or_else(held).unwrap_or(new.len())].to_owned();
        self.shown += shown.len();
        if let Some((_, stop)) = stop {
            self.text.truncate(self.shown);
            self.stop = Some(stop.clone());
        }
        shown
    }

    /// All that is held back.
    pub fn rest(&self) -> &str {
        &self.text[self.shown..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_stop_string_is_shown() {
        let (mut transcript, stops) = (Transcript::default(), ["éab".into(), "bz".into()]);
        let shown = ["xé", "a", "cé", "ab!"].map(|piece| transcript.push(piece, stops.iter()));
        assert_eq!(shown, ["x", "", "éac", ""]);
        assert!(transcript.stop.as_deref() == Some("éab") && transcript.text == "xéac");
    }
}
