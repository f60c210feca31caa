//! The one model behind every front: an input end, blocks and an output end.

use std::borrow::BorrowMut;

use linattn_kernels::Arena;
use smallvec::SmallVec;

use super::{
    State,
    batch::{AnyBatch, Spans},
};
use crate::{
    Error, Precision, Result,
    arch::Parts,
    error::check_len,
    exec::{TuningKey, memory},
    nn::{
        Block, Branch, DraftBlock, Layer, Mixer, Stream,
        ends::{InputEnd, OutputEnd, Tokens},
    },
    weights::Summary,
};

/// The streams of a call. A call with few of them allocates nothing.
pub(crate) type Streams<'a> = SmallVec<[&'a mut Stream; 64]>;

#[derive(Clone)]
pub(crate) struct Network {
    pub model_type: &'static str,
    pub input: InputEnd,
    pub blocks: Vec<Block>,
    pub output: OutputEnd,
    pub draft_block: Option<DraftBlock>,
    pub weights: Summary,
    /// The most tokens that a stream may have.
    pub context_length: Option<u64>,
    pub tuning_key: TuningKey,
    /// The FLOPs of one token's matrix products and recurrence, without what chunking adds.
    pub flops_per_token: usize,
    /// About the most floats of scratch memory that a token needs at once.
    pub scratch_per_token: usize,
    /// The most times as many weights as one token reads that any layer has.
    pub sparsity: usize,
    /// Whether a stream's state grows with its tokens.
    pub has_caches: bool,
}

impl Network {
    pub fn new(Parts { model_type, input, blocks, output, context_length, summary }: Parts) -> Self {
        let branches = || blocks.iter().flat_map(|block| &block.branches);
        let (mixers, flops) = (|| branches().filter_map(Branch::mixer), branches().map(Branch::flops_per_token).sum());
        let sparsity = |branch: &Branch| if let Layer::Ffn(ffn) = &branch.layer { ffn.sparsity() } else { 1 };
        Self {
            tuning_key: TuningKey::new([mixers().count(), input.d_model, flops, summary.bytes_per_token]),
            flops_per_token: input.flops_per_token() + flops + output.flops_per_token(),
            scratch_per_token: 3 * input.d_model * output.streams.as_ref().map_or(1, |streams| streams.count)
                + branches().map(Branch::scratch_per_token).max().unwrap_or(0),
            sparsity: branches().map(sparsity).max().unwrap_or(1),
            has_caches: mixers().any(|mixer| mixer.softmax().is_some()),
            model_type,
            input,
            blocks,
            output,
            draft_block: None,
            weights: summary,
            context_length,
        }
    }

    /// In the order of their states in a stream.
    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.blocks.iter().flat_map(|block| &block.branches)
    }

    pub fn mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.branches().filter_map(Branch::mixer)
    }

    pub fn first_mixer(&self) -> &Mixer {
        self.mixers().next().expect("every model mixes tokens")
    }

    /// That of the first mixer with keys, if any has them.
    #[cfg(feature = "cli")]
    pub fn head_layout(&self) -> crate::ops::HeadLayout {
        let mut layouts = self.mixers().map(Mixer::layout);
        layouts.find(|layout| layout.shape.key_dim > 0).unwrap_or_else(|| self.first_mixer().layout())
    }

    pub fn width(&self) -> usize {
        self.input.d_model
    }

    /// The values in a row of the head's output, or of the hidden rows if there is no head.
    pub fn output_width(&self) -> usize {
        self.output.head.as_ref().map_or(self.width(), |head| head.outputs())
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub fn chunk(&self, chunk_size: usize) -> usize {
        self.first_mixer().chunk(chunk_size)
    }

    pub fn is_bidirectional(&self) -> bool {
        self.first_mixer().is_bidirectional()
    }

    /// Fails unless the batch has the model's kind of tokens, in a layout that fits them.
    pub fn check_batch(&self, AnyBatch { x, spans }: AnyBatch<'_>) -> Result<()> {
        match (x, self.input.vocab_size()) {
            (Tokens::Ids(_), None) => Err(Error::invalid("this model takes vectors, not token ids")),
            (Tokens::Vectors(_), Some(_)) => {
                Err(Error::invalid("this model takes token ids, not vectors; use forward_ids or advance_ids"))
            }
            (Tokens::Vectors(_), None) => spans.check(x.len(), self.input.width()),
            (Tokens::Ids(ids), Some(vocab_size)) => {
                spans.check(x.len(), 1)?;
                for (sequence, ids) in spans.iter().map(|rows| &ids[rows]).enumerate() {
                    if let Some(token) = ids.iter().position(|&id| id as usize >= vocab_size) {
                        let (id, position) = (ids[token].into(), vec![sequence, token]);
                        return Err(Error::TokenId { id, position, vocab_size });
                    }
                }
                Ok(())
            }
        }
    }

    pub fn check_streams(&self) -> Result<()> {
        if self.is_bidirectional() {
            return Err(Error::invalid("a bidirectional model needs whole sequences, so it has no state"));
        }
        Ok(())
    }

    fn check_state(&self, state: &State) -> Result<()> {
        if state.model != self.weights.fingerprint {
            return Err(Error::ForeignState);
        }
        let precision = self.weights.precision;
        if state.stream.caches().take(1).any(|cache| cache.shape.half != (precision == Precision::Fast)) {
            let reason =
                format!("the state was not made with precision {precision}; save it and load it to convert it");
            return Err(Error::invalid(reason));
        }
        Ok(())
    }

    /// The checked streams of `states`, one for each of `sequences`.
    pub fn streams<'a, S: BorrowMut<State>>(&self, sequences: usize, states: &'a mut [S]) -> Result<Streams<'a>> {
        self.check_streams()?;
        check_len("the states", states.len(), &[sequences])?;
        states.iter().try_for_each(|state| self.check_state(state.borrow()))?;
        Ok(states.iter_mut().map(|state| &mut state.borrow_mut().stream).collect())
    }

    /// Fails if a sequence would have more `tokens` than the context holds.
    pub fn check_context(&self, sequence: usize, tokens: u64) -> Result<()> {
        match self.context_length {
            Some(limit) if tokens > limit => Err(Error::ContextLength { sequence, tokens, limit }),
            _ => Ok(()),
        }
    }

    /// Makes sure that running these sequences cannot fail, and changes no stream's content.
    pub(super) fn prepare(&self, spans: Spans<'_>, streams: Option<&mut [&mut Stream]>) -> Result<()> {
        if !self.has_caches && self.context_length.is_none() {
            return Ok(());
        }
        let lengths = || spans.iter().map(|rows| rows.len());
        for (sequence, tokens) in lengths().enumerate() {
            let before = streams.as_ref().map_or(0, |streams| streams[sequence].tokens);
            self.check_context(sequence, before + tokens as u64)?;
        }
        let Some(streams) = streams else { return Ok(()) };
        let bytes = streams.iter().zip(lengths()).map(|(stream, tokens)| stream.bytes_to_reserve(tokens)).sum();
        memory::check("the streams' keys and values", bytes)?;
        streams.iter_mut().zip(lengths()).try_for_each(|(stream, tokens)| stream.reserve(tokens))
    }

    pub fn new_state(&self) -> Result<State> {
        self.check_streams()?;
        Ok(State { model: self.weights.fingerprint, id: None, stream: self.new_stream()? })
    }

    pub(super) fn new_stream(&self) -> Result<Stream> {
        self.check_room_for_states(1)?;
        let mut arena = Arena::new(self.state_len());
        let layers = self.branches().map(|branch| branch.new_state(self.weights.precision, &mut arena));
        let layers = layers.collect::<Result<_>>()?;
        Ok(Stream::new(layers, memory::buffer("a state", self.readout_len())?))
    }

    /// Fails unless the fixed-size parts of this many states fit in memory.
    pub fn check_room_for_states(&self, count: usize) -> Result<()> {
        memory::check("the states", (count as u64).saturating_mul((self.state_len() * size_of::<f32>()) as u64))
    }

    /// The number of floats in the plain form of a state's fixed-size part.
    pub fn state_len(&self) -> usize {
        self.branches().map(Branch::state_len).sum::<usize>() + self.readout_len()
    }

    /// The number of values that a stream of `tokens` has cached.
    pub(super) fn cache_len(&self, tokens: u64) -> u64 {
        self.mixers().flat_map(Mixer::caches).map(|cache| cache.values(tokens)).fold(0, u64::saturating_add)
    }

    pub(super) fn readout_len(&self) -> usize {
        self.output.pooling.map_or(0, |pooling| pooling.state_len(self.width()))
    }
}
