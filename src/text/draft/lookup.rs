//! Drafts by looking a text's end up in the text itself: what followed it before may follow it again.

use std::{collections::HashMap, iter};

use super::{Drafter, Drafting};

/// The fewest tokens that must repeat, and the most that are compared.
const SHORTEST: usize = 2;
const LONGEST: usize = 16;

/// The latest places that are tried, of those where the text's last tokens have stood.
const PLACES: usize = 32;

/// An index of one text, which only grows. A place is a number of tokens from the start.
#[derive(Default)]
pub(in crate::text) struct Repeats {
    /// The latest place that follows each run of tokens.
    latest: HashMap<[u32; SHORTEST], usize>,
    /// For each place from [`SHORTEST`] on, the one before it that follows the same run.
    earlier: Vec<Option<usize>>,
    /// How far back the last match was. A copy goes on at that distance, however common its words are.
    distance: usize,
    /// How many tokens the last match had.
    pub matched: usize,
}

impl Repeats {
    /// The place that follows the longest earlier run which equals the end of `ids`, and of those the latest.
    fn find(&mut self, ids: &[u32]) -> Option<usize> {
        for place in SHORTEST + self.earlier.len()..=ids.len() {
            self.earlier.push(self.latest.insert(*ids[..place].last_chunk()?, place));
        }
        let indexed = iter::successors(*self.earlier.last()?, |place| self.earlier[place - SHORTEST]).take(PLACES);
        let places = Some(ids.len() - self.distance).filter(|_| self.distance > 0).into_iter().chain(indexed);
        let matched = |place: usize| {
            iter::zip(ids[..place].iter().rev(), ids.iter().rev()).take(LONGEST).take_while(|(a, b)| a == b).count()
        };
        let (matched, place) = places.map(|place| (matched(place), place)).max()?;
        (self.matched, self.distance) = (matched, ids.len() - place);
        (matched >= SHORTEST).then_some(place)
    }
}

pub(in crate::text) struct Lookup;

impl Drafter for Lookup {
    fn draft(&mut self, texts: &mut [Drafting<'_>]) {
        for Drafting { ids, most, drafts, repeats, .. } in texts {
            // A match near the end means that the text goes round in a circle.
            drafts.extend(repeats.find(ids).iter().flat_map(|&place| ids[place..].iter().cycle().take(*most)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let find = |ids: &[u32]| Repeats::default().find(ids);
        assert_eq!([find(&[]), find(&[1]), find(&[1, 2]), find(&[1, 2, 3, 2])], [None; 4]);
        assert_eq!(find(&[1, 2, 3, 7, 2, 3, 8, 1, 2, 3]), Some(3));
        assert_eq!(find(&[1, 2, 3, 7, 2, 3, 8, 9, 2, 3]), Some(6));
        assert_eq!(find(&[5, 5, 5]), Some(2));
    }

    #[test]
    fn a_copy_goes_on_through_words_that_are_everywhere() {
        let mut ids = [vec![10, 11, 1, 2, 12], [1, 2, 3].repeat(2 * PLACES), vec![10, 11]].concat();
        let mut repeats = Repeats::default();
        assert_eq!(repeats.find(&ids), Some(2));
        ids.extend([1, 2]);
        assert_eq!((repeats.find(&ids), repeats.matched), (Some(4), 4));
    }
}
