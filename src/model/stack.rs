//! The layers that both kinds of model are made of.

use std::borrow::BorrowMut;

use linattn_kernels::Arena;
use smallvec::SmallVec;

use super::{Batch, State};
use crate::{
    Error, Norm, Precision, Result,
    arch::Layers,
    error::check_len,
    exec::{Exec, TuningKey, memory},
    nn::{Block, Ffn, Mixer, Sequences, Stream},
    weights::Summary,
};

/// Weights that one token reads, in bytes, from which they no longer fit the last cache.
const LARGE_MODEL_BYTES: usize = 32 << 20;

/// The streams of a call. A call with few of them allocates nothing.
pub(super) type Streams<'a> = SmallVec<[&'a mut Stream; 64]>;

#[derive(Clone)]
pub(crate) struct Stack {
    /// At least one.
    pub blocks: Vec<Block>,
    pub final_norm: Option<Norm>,
    pub weights: Summary,
    /// Whether a state has the stream's last output, from which a language model predicts.
    pub keeps_last_hidden: bool,
    /// The floats that a state has for pooling.
    pub pooled_len: usize,
    /// The most tokens that a stream may have.
    pub context_length: Option<u64>,
    pub flops_per_token: usize,
    pub tuning_key: TuningKey,
}

impl Stack {
    pub(super) fn new(Layers { blocks, final_norm, summary }: Layers) -> Self {
        let flops_per_token = blocks.iter().map(Block::flops_per_token).sum();
        let sizes = [blocks.len(), blocks[0].mixer.d_model(), flops_per_token, summary.bytes_per_token];
        let tuning_key = TuningKey::new(sizes);
        let (keeps_last_hidden, pooled_len, context_length) = (false, 0, None);
        Self {
            blocks,
            final_norm,
            weights: summary,
            keeps_last_hidden,
            pooled_len,
            context_length,
            flops_per_token,
            tuning_key,
        }
    }

    pub fn mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.blocks.iter().map(|block| &block.mixer)
    }

    pub fn width(&self) -> usize {
        self.blocks[0].mixer.d_model()
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub fn chunk(&self, exec: Exec) -> usize {
        self.blocks[0].mixer.chunk(exec)
    }

    pub fn is_bidirectional(&self) -> bool {
        self.blocks[0].mixer.is_bidirectional()
    }

    /// Whether a stream's state grows with its tokens.
    pub fn has_caches(&self) -> bool {
        self.mixers().any(|mixer| matches!(mixer, Mixer::Softmax(_)))
    }

    /// The tokens that all threads should take through the model together, if it is so large that its weights come
    /// from memory for every block. A smaller model's threads each take blocks of their own.
    pub(super) fn shared_block(&self, exec: Exec) -> Option<usize> {
        // With this many rows, a product hides the fetching of its weights.
        const ROWS: usize = 32;
        const MOST_TOKENS: usize = 4096;
        let sparsity = |ffn: &Ffn| if let Ffn::Experts(ffn) = ffn { ffn.experts.len() / ffn.router.top_k } else { 1 };
        let sparsity = self.blocks.iter().flat_map(Block::ffns).map(sparsity).max().unwrap_or(1);
        let tokens = (ROWS * sparsity.max(exec.threads).max(8)).min(MOST_TOKENS);
        (self.is_large() || sparsity > 1).then_some(tokens)
    }

    pub(super) fn is_large(&self) -> bool {
        self.weights.bytes_per_token >= LARGE_MODEL_BYTES
    }

    /// About the most floats of scratch memory that a token needs at once.
    pub(super) fn scratch_per_token(&self) -> usize {
        let of = |block: &Block| {
            let mixer = block.mixer.scratch_per_token();
            block.ffns().map(Ffn::scratch_per_token).fold(mixer, usize::max)
        };
        3 * self.width() + self.blocks.iter().map(of).max().unwrap_or(0)
    }

    pub fn check_streams(&self) -> Result<()> {
        if self.is_bidirectional() {
            return Err(Error::invalid("a bidirectional model needs whole sequences, so it has no state"));
        }
        Ok(())
    }

    pub fn check_states<S: BorrowMut<State>>(&self, sequences: usize, states: &[S]) -> Result<()> {
        self.check_streams()?;
        check_len("the states", states.len(), &[sequences])?;
        states.iter().try_for_each(|state| self.check_state(state.borrow()))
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

    /// The checked streams of `states`.
    pub(super) fn streams<'a, S: BorrowMut<State>>(
        &self,
        sequences: usize,
        states: &'a mut [S],
    ) -> Result<Streams<'a>> {
        self.check_states(sequences, states)?;
        Ok(states.iter_mut().map(|state| &mut state.borrow_mut().stream).collect())
    }

    /// Fails if a sequence would have more `tokens` than the context holds.
    pub fn check_context(&self, sequence: usize, tokens: u64) -> Result<()> {
        match self.context_length {
            Some(limit) if tokens > limit => Err(Error::ContextLength { sequence, tokens, limit }),
            _ => Ok(()),
        }
    }

    /// Makes sure that running `batch` cannot fail, and changes no stream's content.
    pub(super) fn prepare<T>(&self, batch: Batch<'_, T>, streams: Option<&mut [&mut Stream]>) -> Result<()> {
        if !self.has_caches() && self.context_length.is_none() {
            return Ok(());
        }
        let lengths = || (0..batch.sequences).map(|sequence| batch.real_rows(sequence).len());
        for (sequence, tokens) in lengths().enumerate() {
            self.check_context(
                sequence,
                streams.as_ref().map_or(0, |streams| streams[sequence].tokens) + tokens as u64,
            )?;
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
        let layers = self
            .blocks
            .iter()
            .map(|block| block.new_state(self.weights.precision, &mut arena))
            .collect::<Result<_>>()?;
        Ok(Stream { tokens: 0, layers, readout: memory::buffer("a state", self.readout_len())? })
    }

    /// Fails unless the fixed-size parts of this many states fit in memory.
    pub fn check_room_for_states(&self, count: usize) -> Result<()> {
        memory::check("the states", (count as u64).saturating_mul((self.state_len() * size_of::<f32>()) as u64))
    }

    /// The number of floats in the plain form of a state's fixed-size part.
    pub fn state_len(&self) -> usize {
        self.blocks.iter().map(Block::state_len).sum::<usize>() + self.readout_len()
    }

    /// How many states fit in this many floats. One that grows may be of any size.
    #[cfg(feature = "cli")]
    pub fn states_within(&self, floats: usize) -> usize {
        if self.has_caches() { 1 } else { floats / self.state_len() }
    }

    fn readout_len(&self) -> usize {
        if self.keeps_last_hidden { self.width() } else { self.pooled_len }
    }

    /// Takes one block of tokens through every layer; in place without `x`.
    pub(super) fn forward(&self, exec: Exec, mut x: Option<&[f32]>, y: &mut [f32], sequences: &mut Sequences) {
        if y.is_empty() {
            return;
        }
        for (layer, block) in self.blocks.iter().enumerate() {
            sequences.layer = layer;
            block.forward(exec, x.take(), y, sequences);
        }
        self.final_norm.iter().for_each(|norm| norm.apply_in_place(exec, y));
        for (sequence, stream) in sequences.streams.iter_mut().flat_map(|all| all.iter_mut()).enumerate() {
            stream.tokens += sequences.offsets.rows(sequence..sequence + 1).len() as u64;
        }
    }
}
