//! One vector for each text: its pooled hidden states.

use std::slice;

use super::{Pooling, TextModel, batcher::of_item, embedding_recipe::EmbeddingRecipe, model::check_text};
use crate::{
    Batch, Engine, Error, LanguageModel, Output, Result, State,
    error::{check_finite, try_zeros},
};

/// The tokens that are read at a time, which bounds the memory for their hidden states.
const PIECE_TOKENS: usize = 4096;

/// Embeds texts a piece at a time, so that other work can go on in between.
pub(crate) struct Embedder {
    texts: Vec<Vec<u32>>,
    pooling: Pooling,
    normalize: bool,
    done: usize,
    /// The stream of a text that is longer than a piece, and what has been pooled of it.
    partial: Option<(State, Vec<f64>)>,
    pub vectors: Vec<f32>,
}

impl Embedder {
    pub fn new(model: &TextModel, texts: Vec<Vec<u32>>, pooling: Pooling) -> Result<Self> {
        let EmbeddingRecipe { pooling: declared, normalize, unsupported, .. } = &*model.embedding;
        unsupported.iter().try_for_each(|reason| Err(Error::format(reason)))?;
        let pooling = if pooling == Pooling::Auto { declared.clone().map_err(Error::format)? } else { pooling };
        for (index, ids) in texts.iter().enumerate() {
            let checked = if ids.is_empty() { Err(Error::invalid("it has no tokens")) } else { model.check_ids(ids) };
            checked.map_err(|error| of_item("text", index, error))?;
        }
        let vectors = try_zeros(texts.len().saturating_mul(model.model().d_model()))?;
        Ok(Self { texts, pooling, normalize: *normalize, done: 0, partial: None, vectors })
    }

    pub fn is_done(&self) -> bool {
        self.done == self.texts.len()
    }

    /// Reads about `tokens` tokens. The vectors do not depend on that number.
    pub fn step(&mut self, model: &LanguageModel, engine: &Engine, tokens: usize) -> Result<()> {
        let tokens = tokens.next_multiple_of(engine.tuned_for(model.network.tuning_key).chunk_size());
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
        let divisor = match self.pooling {
            _ if self.normalize => pooled.iter().map(|value| value * value).sum::<f64>().sqrt().max(f64::MIN_POSITIVE),
            Pooling::Mean => self.texts[self.done].len() as f64,
            _ => 1.0,
        };
        let vector = &mut self.vectors[self.done * pooled.len()..];
        vector.iter_mut().zip(pooled).for_each(|(value, pooled)| *value = (pooled / divisor) as f32);
        self.done += 1;
    }
}

impl TextModel {
    /// A row of [`d_model`](LanguageModel::d_model) values for each text. They are batched, which changes no result.
    ///
    /// An embedding model's own prompt, length, end token and normalising apply, whatever the `pooling`.
    pub fn embed(&self, engine: &Engine, texts: &[impl AsRef<str>], pooling: Pooling) -> Result<Vec<f32>> {
        let encode = |(index, text)| self.encode_for_embedding(text).map_err(|error| of_item("text", index, error));
        let texts = texts.iter().map(AsRef::as_ref).enumerate().map(encode).collect::<Result<_>>()?;
        self.embed_ids(engine, texts, pooling)
    }

    pub(crate) fn encode_for_embedding(&self, text: &str) -> Result<Vec<u32>> {
        let (recipe, end) = (&self.embedding, &self.tokenizer.declared.appended);
        let mut ids = check_text(text).and_then(|()| self.encode(&[&recipe.prompt, text].concat()))?;
        ids.truncate(recipe.max_tokens.map_or(usize::MAX, |most| most.saturating_sub(end.len())));
        ids.extend(end);
        if ids.is_empty() { Err(Error::invalid("it has no tokens")) } else { self.check_ids(&ids).map(|()| ids) }
    }

    pub(crate) fn embed_ids(&self, engine: &Engine, texts: Vec<Vec<u32>>, pooling: Pooling) -> Result<Vec<f32>> {
        let mut embedder = Embedder::new(self, texts, pooling)?;
        while !embedder.is_done() {
            self.tokenizer.check_interrupt()?;
            embedder.step(self.model(), engine, PIECE_TOKENS)?;
        }
        Ok(embedder.vectors)
    }
}
