//! The queue in which records wait for the model.

use std::{collections::VecDeque, mem};

use super::record::Row;
use crate::{Engine, Error, Result, text::TextModel};

/// The FLOPs of a batch: enough for many cores, and few enough to show progress.
const BATCH_FLOPS: usize = 100_000_000_000;

/// Takes items, and gives their results in the same order.
pub(super) trait Work<I> {
    fn push(&mut self, item: I) -> Result<()>;

    /// Whether more items would make a step no more efficient.
    fn is_full(&self) -> bool;

    /// Does some of the work, and returns how many tokens that took.
    fn step(&mut self) -> Result<u64>;

    /// The results of the oldest item, once it has them.
    fn pop(&mut self) -> Option<Result<Vec<Row>>>;
}

/// Whether an error is the fault of the record that met it, and not of the machine or of an interrupt.
pub(super) fn is_of_record(error: &Error) -> bool {
    matches!(
        error,
        Error::Invalid { .. }
            | Error::Format { .. }
            | Error::Limit { .. }
            | Error::NotFinite { .. }
            | Error::TokenId { .. }
            | Error::ContextLength { .. }
    )
}

/// Work that takes one pass over each item, which has one result.
pub(super) struct Batches<I, F> {
    /// After an error it is called again for each item alone, so it must then have left them as they were.
    run: F,
    count_tokens: fn(&I) -> usize,
    items: Vec<I>,
    tokens: usize,
    enough: usize,
    results: VecDeque<Result<Vec<Row>>>,
}

impl<I, F: FnMut(&mut [I]) -> Result<Vec<Row>>> Batches<I, F> {
    pub fn new(model: &TextModel, engine: &Engine, count_tokens: fn(&I) -> usize, run: F) -> Self {
        let enough = (BATCH_FLOPS / model.model().flops_per_token()).min(1 << 17).max(2048 * engine.threads());
        Self { run, count_tokens, items: Vec::new(), tokens: 0, enough, results: VecDeque::new() }
    }

    fn run(&mut self, items: &mut [I]) -> Result<()> {
        match (self.run)(items) {
            Ok(rows) => self.results.extend(rows.into_iter().map(|row| Ok(vec![row]))),
            Err(error) if !is_of_record(&error) => return Err(error),
            Err(error) if items.len() == 1 => self.results.push_back(Err(error)),
            Err(_) => items.chunks_mut(1).try_for_each(|item| self.run(item))?,
        }
        Ok(())
    }
}

impl<I, F: FnMut(&mut [I]) -> Result<Vec<Row>>> Work<I> for Batches<I, F> {
    fn push(&mut self, item: I) -> Result<()> {
        self.tokens += (self.count_tokens)(&item);
        self.items.push(item);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.tokens >= self.enough
    }

    fn step(&mut self) -> Result<u64> {
        let mut items = mem::take(&mut self.items);
        self.run(&mut items).map(|()| mem::take(&mut self.tokens) as u64)
    }

    fn pop(&mut self) -> Option<Result<Vec<Row>>> {
        self.results.pop_front()
    }
}
