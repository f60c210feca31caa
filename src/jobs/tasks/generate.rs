//! Generates texts for records. They join and leave one batch, which stays full from the first to the last.

use std::collections::{BTreeMap, VecDeque};

use serde_json::json;

use super::{Driver, Tools};
use crate::{
    Result,
    jobs::{
        documents::Document,
        job::Generating,
        record::{Record, Row, Value},
        work::Work,
    },
    text::{Batcher, Completion, Prompt, Sampling},
};

struct Request {
    prompt: Prompt,
    sampling: Sampling,
    seed: Option<u64>,
}

pub(super) fn run(tools: Tools<'_>, options: &Generating, streams: usize, driver: &mut impl Driver) -> Result<()> {
    let Tools { model, engine, documents } = tools;
    let common = |base| options.logprobs.into_iter().fold(options.sampling.limited_over(base), Sampling::with_logprobs);
    let [for_text, for_chat] = [Sampling::new(), model.chat_sampling()].map(common);
    for_text.check()?;
    let prepare = |record: &Record<'_>| {
        let (prompt, common) = match documents.document(model, record)? {
            Document::Text { text, .. } if options.special => (Prompt::with_markers(text), &for_text),
            Document::Text { text, .. } => (text.into(), &for_text),
            Document::Chat { conversation, .. } => (conversation.into(), &for_chat),
        };
        let own = documents.settings(record)?;
        Ok(Request { prompt, sampling: own.over(common.clone()), seed: own.seed.or(options.sampling.seed) })
    };
    let check = |record: &Record<'_>| {
        prepare(record).and_then(|own| own.sampling.check().and_then(|()| model.encode_prompt(&own.prompt))).map(drop)
    };
    let batcher = Batcher::new(model, engine).with_max_streams(streams);
    let mut work =
        Generations { options, batcher, streams, unfinished: 0, firsts: VecDeque::new(), ends: BTreeMap::new() };
    driver.drive(&check, &prepare, &mut work)
}

struct Generations<'a> {
    options: &'a Generating,
    batcher: Batcher,
    streams: usize,
    unfinished: usize,
    /// The batcher's number for each record's first sample.
    firsts: VecDeque<u64>,
    ends: BTreeMap<u64, Result<Completion>>,
}

impl Generations<'_> {
    fn samples(&self) -> u64 {
        self.options.n.unwrap_or(1) as u64
    }

    fn row(&self, sample: u64, done: Completion) -> Row {
        let logprobs = done.logprobs.iter().map(|own| json!({"id": own.id, "logprob": own.logprob, "top": own.top}));
        let logprobs = self.options.logprobs.map(|_| Value::Json(logprobs.collect::<serde_json::Value>().to_string()));
        let counts = [done.prompt_tokens, done.ids.len()].map(|count| Value::Integer(count as u64));
        let texts = [done.text, done.finish_reason.to_string()].map(Value::Text);
        texts.into_iter().chain(counts).chain(logprobs).chain(self.options.n.map(|_| Value::Integer(sample))).collect()
    }
}

impl Work<Request> for Generations<'_> {
    fn push(&mut self, Request { prompt, sampling, seed }: Request) -> Result<()> {
        for sample in 0..self.samples() {
            let seed = seed.map(|seed| seed.wrapping_add(sample));
            let number = self.batcher.submit(&prompt, &seed.into_iter().fold(sampling.clone(), Sampling::with_seed))?;
            self.firsts.extend(Some(number).filter(|_| sample == 0));
            self.unfinished += 1;
        }
        Ok(())
    }

    /// Some wait, to take the place of those that end.
    fn is_full(&self) -> bool {
        self.unfinished >= 2 * self.streams
    }

    fn step(&mut self) -> Result<u64> {
        let mut tokens = 0;
        for update in self.batcher.step() {
            tokens += 1;
            let Some(end) = update.end else { continue };
            tokens += end.as_ref().map_or(0, |done| done.prompt_tokens as u64);
            self.ends.insert(update.job, end);
            self.unfinished -= 1;
        }
        Ok(tokens)
    }

    fn pop(&mut self) -> Option<Result<Vec<Row>>> {
        let (samples, ends) = (self.samples(), &self.ends);
        let first =
            self.firsts.pop_front_if(|&mut first| ends.range(first..first + samples).count() as u64 == samples)?;
        let ends: Vec<_> = (first..first + samples).filter_map(|number| self.ends.remove(&number)).collect();
        Some((0..).zip(ends).map(|(sample, end)| Ok(self.row(sample, end?))).collect())
    }
}
