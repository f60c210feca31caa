//! What a job says of itself.

use crate::{Error, Result, text::Score};

/// What a job tells whoever runs it. If they answer with an error, the job stops with that, and can be resumed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// This many records have been checked, before any work.
    Checked(u64),
    /// The work has gone on.
    #[non_exhaustive]
    Progress {
        /// How many are done or skipped, with those of a run that was resumed.
        records: u64,
        /// How many there are. A pipe does not tell.
        total: Option<u64>,
        /// How many this run has read and generated.
        tokens: u64,
    },
    /// A bad record was left out.
    Skipped(&'a Error),
    /// Something is odd, though not wrong.
    Warning(&'a str),
}

/// What a job has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// How many records have results.
    pub records: u64,
    /// How many were bad.
    pub skipped: u64,
    /// How many of `records` an earlier run had done.
    pub resumed: u64,
    /// How many results of this run are of little use: requests that got an error, and replies that ran out of
    /// tokens before they met their schema.
    pub failed: u64,
    /// Of all that this run scored.
    pub score: Score,
}

pub(super) type Observe<'a> = &'a mut dyn FnMut(Event<'_>) -> Result<()>;
