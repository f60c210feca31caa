//! One vector for each text: its pooled hidden states.

use std::{slice, str::FromStr};

use super::{TextModel, batcher::of_item, model::check_text};
use crate::{
    Batch, Engine, Error, LanguageModel, Output, Result, State,
    error::{check_finite, try_zeros},
};

/// The tokens that are read at a time, which bounds the memory for their hidden states.
const PIECE_TOKENS: usize = 4096;

/// How a text's hidden states, after the final norm, become one vector. A start token counts as part of the text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Their mean.
    #[default]
    Mean,
    /// The last token's, which alone has seen the whole text.
    Last,
    /// The largest value of each column.
    Max,
}

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [("mean", Self::Mean), ("last", Self::Last), ("max", Self::Max)];
        let found = known.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found
            .map(|(_, pooling)| pooling)
            .ok_or_else(|| Error::invalid(format!("pooling {name:?} is not one of: mean, last, max")))
    }
}

impl Pooling {
    /// Takes more `rows` into `pooled`, which is empty at first.
    fn add(self, pooled: &mut Vec<f64>, rows: &[f32], width: usize) {
        pooled.resize(width, if self == Self::Max { f64::NEG_INFINITY } else { 0.0 });
        for row in rows.chunks(width) {
            for (pooled, value) in pooled.iter_mut().zip(row.iter().map(|&value| f64::from(value))) {
                *pooled = match self {
                    Self::Mean => *pooled + value,
                    Self::Last => value,
                    Self::Max => pooled.max(value),
                };
            }
        }
    }
}

/// Embeds texts a piece at a time, so that other work can go on in between.
pub(crate) struct Embedder {
    texts: Vec<Vec<u32>>,
    pooling: Pooling,
    done: usize,
    /// The stream of a text that is longer than a piece, and what has been pooled of it.
    partial: Option<(State, Vec<f64>)>,
    pub vectors: Vec<f32>,
}

impl Embedder {
    pub fn new(model: &TextModel, texts: Vec<Vec<u32>>, pooling: Pooling) -> Result<Self> {
        for (index, ids) in texts.iter().enumerate() {
            let checked = if ids.is_empty() { Err(Error::invalid("it has no tokens")) } else { model.check_ids(ids) };
            checked.map_err(|error| of_item("text", index, error))?;
        }
        let vectors = try_zeros(texts.len().saturating_mul(model.model().d_model()))?;
        Ok(Self { texts, pooling, done: 0, partial: None, vectors })
    }

    pub fn is_done(&self) -> bool {
        self.done == self.texts.len()
    }

    /// Reads about `tokens` tokens. The vectors do not depend on that number.
    pub fn step(&mut self, model: &LanguageModel, engine: &Engine, tokens: usize) -> Result<()> {
        let tokens = tokens.next_multiple_of(engine.tuned_for(model.stack.tuning_key).chunk_size());
        let (width, mut ids, mut offsets) = (model.d_model(), Vec::new(), vec![0]);
        let check =
            |hidden: &[f32]| check_finite("the model overflowed: its hidden states", hidden, 0, &[hidden.len()]);
        let next = &self.texts[self.done];
        if next.len() > tokens {
            let (mut state, mut pooled) =
                self.partial.take().map_or_else(|| model.new_state().map(|new| (new, Vec::new())), Ok)?;
            let piece = &next[state.tokens() as usize..next.len().min(state.tokens() as usize + tokens)];
            let hidden = model.advance(
                engine,
                Batch::new(piece, 1, piece.len()),
                Output::Hidden,
                slice::from_mut(&mut state),
            )?;
            check(&hidden)?;
            self.pooling.add(&mut pooled, &hidden, width);
            match state.tokens() as usize == next.len() {
                true => self.finish_text(&pooled),
                false => self.partial = Some((state, pooled)),
            }
            return Ok(());
        }
        while let Some(text) =
            self.texts.get(self.done + offsets.len() - 1).filter(|text| ids.len() + text.len() <= tokens)
        {
            ids.extend(text);
            offsets.push(ids.len());
        }
        let hidden = model.forward(engine, Batch::packed(&ids, &offsets), Output::Hidden)?;
        check(&hidden)?;
        for bounds in offsets.windows(2) {
            let mut pooled = Vec::new();
            self.pooling.add(&mut pooled, &hidden[bounds[0] * width..bounds[1] * width], width);
            self.finish_text(&pooled);
        }
        Ok(())
    }

    fn finish_text(&mut self, pooled: &[f64]) {
        let divisor = if self.pooling == Pooling::Mean { self.texts[self.done].len() as f64 } else { 1.0 };
        let vector = &mut self.vectors[self.done * pooled.len()..];
        vector.iter_mut().zip(pooled).for_each(|(value, pooled)| *value = (pooled / divisor) as f32);
        self.done += 1;
    }
}

impl TextModel {
    /// A row of [`d_model`](LanguageModel::d_model) values for each text. They are batched, which changes no result.
    pub fn embed(&self, engine: &Engine, texts: &[impl AsRef<str>], pooling: Pooling) -> Result<Vec<f32>> {
        let encode = |(index, text)| self.encode_for_embedding(text).map_err(|error| of_item("text", index, error));
        let texts = texts.iter().map(AsRef::as_ref).enumerate().map(encode).collect::<Result<_>>()?;
        self.embed_ids(engine, texts, pooling)
    }

    pub(crate) fn encode_for_embedding(&self, text: &str) -> Result<Vec<u32>> {
        let ids = check_text(text).and_then(|()| self.encode(text))?;
        if ids.is_empty() { Err(Error::invalid("it has no tokens")) } else { self.check_ids(&ids).map(|()| ids) }
    }

    pub(crate) fn embed_ids(&self, engine: &Engine, texts: Vec<Vec<u32>>, pooling: Pooling) -> Result<Vec<f32>> {
        let mut embedder = Embedder::new(self, texts, pooling)?;
        while !embedder.is_done() {
            embedder.step(self.model(), engine, PIECE_TOKENS)?;
        }
        Ok(embedder.vectors)
    }
}
