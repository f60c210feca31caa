//! The one thread that drives the model. In each round it takes a step of the batcher, and reads a piece of one job
//! that generates nothing.

use std::{
    collections::{HashMap, VecDeque},
    mem, slice,
    sync::{
        Mutex, PoisonError,
        mpsc::{Receiver, TryRecvError},
    },
};

use linattn_server::{Event, Events, Job, Load, Task};

use crate::{
    Batch, Engine, Output, Result,
    error::check_finite,
    text::{Batcher, Conversation, Embedder, FinishReason, Logprobs, Pooling, Request, Sampling, TextModel},
};

const EMBEDDED_TOKENS: usize = 256;

/// Fewer, because each has a row of logits.
const SCORED_TOKENS: usize = 64;

/// Does a piece of a job, and gives its result after the last.
type Reading = Box<dyn FnMut(&TextModel, &Engine) -> Result<Option<Event>>>;

pub(super) struct Worker {
    model: TextModel,
    engine: Engine,
    batcher: Batcher,
    generations: HashMap<u64, Events>,
    readings: VecDeque<(Reading, Events)>,
}

/// `base`, with the settings that a request has.
pub(super) fn with_settings(base: Sampling, own: &linattn_server::Sampling) -> Sampling {
    type Set = fn(Sampling, f32) -> Sampling;
    let numbers: [(_, Set); 6] = [
        (own.temperature, Sampling::with_temperature),
        (own.top_p, Sampling::with_top_p),
        (own.min_p, Sampling::with_min_p),
        (own.presence_penalty, Sampling::with_presence_penalty),
        (own.frequency_penalty, Sampling::with_frequency_penalty),
        (own.repetition_penalty, Sampling::with_repetition_penalty),
    ];
    let sampling = numbers.into_iter().fold(base, |sampling, (value, set)| value.into_iter().fold(sampling, set));
    let sampling = own.top_k.into_iter().fold(sampling, Sampling::with_top_k);
    let sampling = own.seed.into_iter().fold(sampling, Sampling::with_seed);
    let sampling = own.logprobs.into_iter().fold(sampling, Sampling::with_logprobs);
    own.stop.iter().fold(sampling, Sampling::with_stop).with_max_tokens(own.max_tokens)
}

fn converted(Logprobs { id, logprob, top }: Logprobs) -> linattn_server::Logprobs {
    linattn_server::Logprobs { id, logprob, top }
}

/// The log-probabilities of every token but the first.
fn scoring(ids: Vec<u32>, alternatives: usize) -> Reading {
    let (mut stream, mut scores) = (None, Vec::new());
    Box::new(move |model, engine| {
        let (model, read) = (model.model(), scores.len());
        let state = stream.take().map_or_else(|| model.new_state(), Ok)?;
        let state = stream.insert(state);
        let piece = &ids[read..(ids.len() - 1).min(read + SCORED_TOKENS)];
        let logits =
            model.advance(engine, Batch::new(piece, 1, piece.len()), Output::Logits, slice::from_mut(state))?;
        check_finite("the model overflowed: its logits", &logits, 0, &[logits.len()])?;
        let rows = logits.chunks(model.vocab_size()).zip(&ids[read + 1..]);
        scores.extend(rows.map(|(row, &id)| converted(Logprobs::new(engine.here().kernels, row, id, alternatives))));
        Ok((scores.len() + 1 == ids.len()).then(|| Event::Scored(mem::take(&mut scores))))
    })
}

fn embedding(mut embedder: Embedder) -> Reading {
    Box::new(move |model, engine| {
        embedder.step(model.model(), engine, EMBEDDED_TOKENS)?;
        Ok(embedder.is_done().then(|| Event::Embedded(mem::take(&mut embedder.vectors))))
    })
}

enum Started {
    Generation(u64),
    Reading(Reading),
}

impl Worker {
    pub fn new(model: TextModel, engine: Engine, batcher: Batcher) -> Self {
        Self { model, engine, batcher, generations: HashMap::new(), readings: VecDeque::new() }
    }

    /// Runs until the other end of `queue` is dropped.
    pub fn run(mut self, queue: &Receiver<Job>, load: &Mutex<Load>) {
        loop {
            let ([running, waiting], readings) = (self.batcher.counts(), self.readings.len());
            let (running, waiting) = (running + readings.min(1), waiting + readings.saturating_sub(1));
            let cache_bytes = self.batcher.cache.as_ref().map_or(0, |cache| cache.bytes);
            *load.lock().unwrap_or_else(PoisonError::into_inner) =
                Load { running, waiting, cache_bytes, is_alive: true };

            let is_idle = !self.batcher.has_work() && self.readings.is_empty();
            match if is_idle { queue.recv().map_err(TryRecvError::from) } else { queue.try_recv() } {
                Ok(job) => self.accept(job),
                Err(TryRecvError::Empty) => self.round(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn accept(&mut self, Job { task, events }: Job) {
        match self.start(task) {
            Ok(Started::Generation(job)) => drop(self.generations.insert(job, events)),
            Ok(Started::Reading(reading)) => self.readings.push_back((reading, events)),
            Err(error) => events.send(Event::Failed(error.to_string())),
        }
    }

    fn start(&mut self, task: Task) -> Result<Started> {
        Ok(match task {
            Task::Generate(prompt, sampling, constraint) => {
                let conversation = prompt.chat.as_deref().map(Conversation::from_json).transpose()?;
                let base = if conversation.is_some() { self.model.chat_sampling() } else { Sampling::new() };
                let (sampling, constraint) = (with_settings(base, &sampling), constraint.map(Mutex::new));
                Started::Generation(self.batcher.submit_request(Request {
                    ids: prompt.ids,
                    sampling,
                    conversation,
                    constraint,
                })?)
            }
            Task::Score(ids, alternatives) => Started::Reading(scoring(ids, alternatives)),
            Task::Embed(texts) => Started::Reading(embedding(Embedder::new(&self.model, texts, Pooling::Mean)?)),
        })
    }

    fn round(&mut self) {
        self.generations.extract_if(|_, events| events.is_abandoned()).for_each(|(job, _)| self.batcher.cancel(job));
        self.readings.retain(|(_, events)| !events.is_abandoned());
        self.generate();
        // The next turn may come at once and end the background work, so that gets its first step now.
        if self.batcher.is_idle() && self.batcher.has_work() && self.readings.is_empty() {
            self.generate();
        }
        if let Some((reading, events)) = self.readings.front_mut() {
            let result =
                reading(&self.model, &self.engine).unwrap_or_else(|error| Some(Event::Failed(error.to_string())));
            if let Some(event) = result {
                events.send(event);
                self.readings.pop_front();
            }
        }
    }

    fn generate(&mut self) {
        for update in self.batcher.step() {
            let Some(events) = self.generations.get(&update.job) else { continue };
            events.send(Event::Text(update.text, update.logprobs.map(converted)));
            let Some(end) = update.end else { continue };
            events.send(match end {
                Ok(done) => {
                    let is_cut_short = done.finish_reason == FinishReason::Length;
                    Event::Finished { is_cut_short, tokens: done.ids.len(), cached_tokens: done.cached_tokens }
                }
                Err(error) => Event::Failed(error.to_string()),
            });
            self.generations.remove(&update.job);
        }
    }
}
