//! Drafts: guesses at a text's next tokens, which one pass through the model checks together.
//!
//! Every token is still drawn from the model's own logits, so a draft decides only how soon it comes.

mod lookup;
mod policy;

use std::{fmt, panic::RefUnwindSafe, panic::UnwindSafe, str::FromStr};

pub(super) use lookup::{Lookup, Repeats};
pub(super) use policy::{MOST_STREAMS, Offer, Policy, Source, Timing};

use crate::{Engine, Error, LanguageModel, State, limits, model::DraftRequest};

/// How many tokens are drafted for each pass through the model. It changes the speed, and never the text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// None.
    Off,
    /// As many as pay, by the measured share that is accepted and the measured time that they take.
    #[default]
    Auto,
    /// Up to this many, and no more than [`limits::MAX_DRAFTS`].
    UpTo(usize),
}

/// Reads `off`, `auto` or a number.
impl FromStr for Draft {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.parse()) {
            ("off", _) | (_, Ok(0)) => Ok(Self::Off),
            ("auto", _) => Ok(Self::Auto),
            (_, Ok(count @ ..=limits::MAX_DRAFTS)) => Ok(Self::UpTo(count)),
            _ => Err(Error::invalid(format!(
                "draft must be off, auto or a number up to {}, but is {text:?}",
                limits::MAX_DRAFTS
            ))),
        }
    }
}

/// What became of a generation's drafts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftCounts {
    /// Those that were then drawn.
    pub accepted: usize,
    /// The others that the model checked.
    pub rejected: usize,
}

/// A source of drafts, for [`Batcher::with_drafter`](super::Batcher::with_drafter).
pub trait Drafter: Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Fills in the [`drafts`](Drafting::drafts) of each text, or leaves them empty.
    fn draft(&mut self, texts: &mut [Drafting<'_>]);
}

/// A text that wants drafts.
pub struct Drafting<'a> {
    /// Its prompt, and the tokens that have been drawn.
    pub ids: &'a [u32],
    /// The most drafts that will be checked.
    pub most: usize,
    /// The tokens that are likely to follow `ids`, in order.
    pub drafts: Vec<u32>,
    pub(super) model: &'a LanguageModel,
    pub(super) engine: &'a Engine,
    /// It has read all of `ids` but the last.
    pub(super) state: &'a mut State,
    pub(super) repeats: &'a mut Repeats,
}

impl fmt::Debug for Drafting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drafting").field("most", &self.most).field("drafts", &self.drafts).finish_non_exhaustive()
    }
}

/// Drafts with the model's own draft block, if it has one.
#[derive(Clone, Copy, Debug)]
pub struct BlockDrafter;

impl Drafter for BlockDrafter {
    fn draft(&mut self, texts: &mut [Drafting<'_>]) {
        let Some(&Drafting { model, engine, .. }) = texts.first() else { return };
        let requests = texts.iter_mut().map(|Drafting { ids, most, drafts, state, .. }| DraftRequest {
            stream: &mut state.stream,
            ids,
            count: *most,
            drafts,
        });
        model.network.draft(engine, requests.collect());
    }
}
