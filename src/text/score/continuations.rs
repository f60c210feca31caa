//! Scores texts given their contexts, token by token.

use std::{collections::BTreeMap, iter};

use super::Score;
use crate::{
    Batch, Engine, Output, Result, State,
    text::{TextModel, batcher::of_item, model::check_text},
};

/// The most continuations that are read at once. Each needs a fork of its context's state.
const FORKS: usize = 16;

/// The same for texts that share no context, and need no state.
const PACKED: usize = 1024;

/// The score of a text, and its share from each token.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TokenScores {
    /// Of them all.
    pub score: Score,
    /// The tokens that were scored.
    pub ids: Vec<u32>,
    /// The natural log of each one's probability.
    pub log_likelihoods: Vec<f32>,
}

struct Pair {
    /// Of the context and the text together.
    ids: Vec<u32>,
    /// How many of them are not scored.
    given: usize,
    /// Of no token yet.
    score: Score,
}

impl TextModel {
    /// Scores each text of `(context, text)` as the continuation of its context, which may be empty. A context that
    /// several texts share is read once, which changes no result.
    ///
    /// The two are tokenised together. A token that spans their join counts as the text's.
    pub fn score_continuations(
        &self,
        engine: &Engine,
        pairs: &[(impl AsRef<str>, impl AsRef<str>)],
    ) -> Result<Vec<TokenScores>> {
        let encode = |(index, (context, text)): (usize, &(_, _))| {
            self.encode_pair(AsRef::as_ref(context), AsRef::as_ref(text))
                .map_err(|error| of_item("document", index, error))
        };
        let encoded: Vec<Pair> = pairs.iter().enumerate().map(encode).collect::<Result<_>>()?;

        // Only whole chunks are shared, so that the bits are those of a single pass.
        let chunk = engine.tuned_for(self.model().stack.tuning_key).chunk_size();
        let mut groups = BTreeMap::<&[u32], Vec<usize>>::new();
        for (index, Pair { ids, given, .. }) in encoded.iter().enumerate() {
            groups.entry(&ids[..given - given % chunk]).or_default().push(index);
        }
        let lone: Vec<_> =
            groups.extract_if(.., |_, members| members.len() == 1).map(|(_, members)| members[0]).collect();
        groups.entry(&[]).or_default().extend(lone);

        let mut scores = vec![TokenScores::default(); pairs.len()];
        for (shared, members) in groups {
            let state = (!shared.is_empty()).then(|| self.stream_after(engine, shared)).transpose()?;
            for members in members.chunks(if state.is_some() { FORKS } else { PACKED }) {
                let rests: Vec<_> = members.iter().map(|&index| &encoded[index].ids[shared.len()..]).collect();
                let mut each = &self.log_likelihoods_after(engine, state.as_ref(), &rests)?[..];
                for (&index, rest) in members.iter().zip(rests) {
                    let (own, given) = (&mut scores[index], encoded[index].given - shared.len());
                    (own.ids, own.log_likelihoods) = (rest[given..].into(), each[given..rest.len()].into());
                    own.score = encoded[index].score;
                    own.score.add(&own.log_likelihoods)?;
                    each = &each[rest.len()..];
                }
            }
        }
        Ok(scores)
    }

    fn encode_pair(&self, context: &str, text: &str) -> Result<Pair> {
        let whole = [context, text].concat();
        check_text(&whole)?;
        let ids = self.encode(&whole)?;
        self.check_ids(&ids)?;
        let common = iter::zip(self.encode(context)?, &ids).take_while(|(a, b)| a == *b).count();
        let given = common.max(self.unscored()).min(ids.len());
        Ok(Pair { score: self.empty_score(&whole, text.len(), given)?, given, ids })
    }

    fn stream_after(&self, engine: &Engine, ids: &[u32]) -> Result<State> {
        let mut state = self.model().new_state()?;
        self.read_ids(engine, ids, &mut state).map(|()| state)
    }

    /// Those of all the sequences, end to end. Each follows `state`, or nothing.
    fn log_likelihoods_after(&self, engine: &Engine, state: Option<&State>, sequences: &[&[u32]]) -> Result<Vec<f32>> {
        let ends = sequences.iter().scan(0, |end, ids| Some(*end + ids.len()).inspect(|next| *end = *next));
        let (ids, offsets) = (sequences.concat(), iter::once(0).chain(ends).collect::<Vec<_>>());
        let batch = Batch::packed(&ids, &offsets);
        let Some(state) = state else { return self.model().forward(engine, batch, Output::LogLikelihoods) };
        let mut forks = sequences.iter().map(|_| state.try_clone()).collect::<Result<Vec<_>>>()?;
        self.model().advance(engine, batch, Output::LogLikelihoods, &mut forks)
    }
}
