//! Takes a batch through a model in blocks of tokens that stay in cache.
//!
//! The batch is divided into groups: one long sequence, or a block's worth of short ones. They need nothing from each
//! other, so a small model's threads each take groups of their own. When fewer groups are left than threads, each takes
//! larger blocks, whose loops the idle threads join.
//!
//! A large model takes one group at a time with all the threads, so that its weights are fetched once for each block.

use std::{
    borrow::BorrowMut,
    iter, mem,
    ops::Range,
    slice,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    Network, Output, State,
    batch::{AnyBatch, Spans},
    forward::Pass,
};
use crate::{
    Engine, Result,
    error::{check_len, try_zeros, volume},
    exec::{Exec, Scratch, memory},
    nn::{Sequences, Stream, Target, ends::TokenBuffer, work},
    ops::Offsets,
};

/// A block of a narrower model is too little work to share, so it gets more tokens in proportion.
const WIDE_ENOUGH_TO_SHARE: usize = 512;

/// Weights that one token reads, in bytes, from which they no longer fit the last cache.
const LARGE_MODEL_BYTES: usize = 32 << 20;

impl Network {
    fn output_shape(&self, spans: Spans<'_>, output: Output) -> [usize; 2] {
        match output {
            Output::LastLogits => [spans.sequences, self.output_width()],
            Output::LastHidden => [spans.sequences, self.width()],
            _ => [spans.rows(), Pass { network: self, output }.width()],
        }
    }

    /// Checks a batch, and gives a buffer for its output.
    pub fn zeroed_output<T: bytemuck::Zeroable>(&self, batch: AnyBatch<'_>, output: Output) -> Result<Vec<T>> {
        self.check_batch(batch)?;
        try_zeros(volume(&self.output_shape(batch.spans, output)).unwrap_or(usize::MAX))
    }

    /// [`run`](Self::run) for the model's usual output, from `states` or else from the start.
    pub fn advance(
        &self,
        engine: &Engine,
        batch: AnyBatch<'_>,
        states: Option<&mut [impl BorrowMut<State>]>,
        y: &mut [f32],
    ) -> Result<()> {
        let mut streams = states.map(|states| self.streams(batch.spans.sequences, states)).transpose()?;
        self.run(engine, batch, self.usual_output(), streams.as_deref_mut(), y)
    }

    /// Continues `streams`, or runs each sequence from its start. If it fails, the streams are as they were.
    pub fn run(
        &self,
        engine: &Engine,
        batch: AnyBatch<'_>,
        output: Output,
        mut streams: Option<&mut [&mut Stream]>,
        y: &mut [f32],
    ) -> Result<()> {
        self.check_batch(batch)?;
        check_len("the output", y.len(), &self.output_shape(batch.spans, output))?;
        let flops = work(batch.spans.tokens().max(batch.spans.sequences), self.flops_per_token);
        let kept = streams.as_deref().unwrap_or_default();
        let backup = engine.may_interrupt(flops, kept.iter().map(|stream| stream.arena_len()).sum());
        let backup =
            backup.then(|| kept.iter().map(|stream| stream.try_clone()).collect::<Result<Vec<_>>>()).transpose()?;
        let outcome = engine.tuned_for(self.tuning_key).try_run(flops, backup.is_some(), |exec| {
            self.run_batch(exec.with_precision(self.weights.precision), batch, output, streams.as_deref_mut(), y)
        });
        if outcome.is_err() {
            streams
                .into_iter()
                .flatten()
                .zip(backup.into_iter().flatten())
                .for_each(|(stream, before)| **stream = before);
        }
        outcome?
    }

    fn run_batch(
        &self,
        exec: Exec,
        batch: AnyBatch<'_>,
        output: Output,
        mut streams: Option<&mut [&mut Stream]>,
        y: &mut [f32],
    ) -> Result<()> {
        let (pass, spans) = (Pass { network: self, output }, batch.spans);
        let Some(head) = self.output.head.as_ref().filter(|_| output == Output::LastLogits) else {
            return run_groups(pass, exec, batch, streams, y);
        };
        memory::check("the pooled rows", (spans.sequences * self.width() * size_of::<f32>()) as u64)?;
        let mut pooled = Scratch::new(spans.sequences * self.width());
        run_groups(pass, exec, batch, streams.as_deref_mut(), &mut pooled)?;
        head.write(exec, &pooled, Target::Overwrite(y));
        for (sequence, (rows, y)) in spans.iter().zip(y.chunks_mut(head.outputs())).enumerate() {
            if rows.is_empty() && streams.as_ref().is_none_or(|streams| streams[sequence].tokens == 0) {
                y.fill(0.0);
            }
        }
        Ok(())
    }

    /// The tokens that all threads should take through the model together, if it is so large that its weights come
    /// from memory for every block. A smaller model's threads each take blocks of their own.
    fn shared_block(&self, exec: Exec) -> Option<usize> {
        let tokens = tokens_to_fill(self.sparsity.max(exec.threads).max(8));
        (self.weights.bytes_per_token >= LARGE_MODEL_BYTES || self.sparsity > 1).then_some(tokens)
    }

    /// The tokens that a scheduler should read in one step: enough for every expert's products, or half as many if
    /// `others_wait` for the step's end.
    #[cfg(feature = "text")]
    pub fn step_tokens(&self, others_wait: bool) -> usize {
        tokens_to_fill(self.sparsity.max(16)) / if others_wait { 2 } else { 1 }
    }

    /// The most tokens that a long sequence's block has, with the threads of `exec`.
    fn block_tokens(&self, exec: Exec) -> usize {
        let scale = if exec.threads > 1 { exec.threads * WIDE_ENOUGH_TO_SHARE.div_ceil(self.width()) } else { 1 };
        self.shared_block(exec).unwrap_or(exec.block_size * scale)
    }
}

/// The tokens that give enough rows to each of so many products, among which they are divided.
fn tokens_to_fill(products: usize) -> usize {
    // With this many rows, a product hides the fetching of its weights.
    const ROWS: usize = 32;
    const MOST_TOKENS: usize = 4096;
    (ROWS * products).min(MOST_TOKENS)
}

/// Sequences with their outputs and streams.
struct Group<'a, 's> {
    batch: AnyBatch<'a>,
    streams: Option<&'a mut [&'s mut Stream]>,
    y: &'a mut [f32],
}

impl Group<'_, '_> {
    /// Removes leading sequences with up to `tokens` tokens in all, or else one that is longer.
    fn take_front(&mut self, tokens: usize, pass: Pass<'_>) -> Option<Self> {
        let (count, width) = (fitting(self.batch.spans, 0, tokens)?, pass.network.input.width());
        let batch = self.batch.slice(0..count, width);
        self.batch = self.batch.slice(count..self.batch.spans.sequences, width);
        let (streams, y);
        (streams, self.streams) = self.streams.take().map(|streams| streams.split_at_mut(count)).unzip();
        (y, self.y) = mem::take(&mut self.y).split_at_mut(pass.result_of(count, 0..batch.spans.rows()).end);
        Some(Self { batch, streams, y })
    }
}

/// How many sequences from `first` on make a group, if any are left.
fn fitting(spans: Spans<'_>, first: usize, tokens: usize) -> Option<usize> {
    let mut total = 0;
    let fits = (first..spans.sequences).take_while(|&sequence| {
        total += spans.real_rows(sequence).len();
        total <= tokens
    });
    (first < spans.sequences).then(|| fits.count().max(1))
}

/// Shares a call's threads among the workers that still have work.
struct Crew {
    threads: usize,
    workers: usize,
    unfinished_groups: AtomicUsize,
}

impl Crew {
    fn exec<'e>(&self, exec: Exec<'e>) -> Exec<'e> {
        exec.with_threads(self.threads / self.unfinished_groups.load(Relaxed).clamp(1, self.workers))
    }

    /// The blocks of a long sequence: near-equal runs of whole chunks, each sized for the threads it gets.
    fn blocks<'e>(
        &self,
        exec: Exec<'e>,
        network: &Network,
        tokens: usize,
    ) -> impl Iterator<Item = (Exec<'e>, Range<usize>)> {
        let mut start = 0;
        iter::from_fn(move || {
            let (exec, left) = (self.exec(exec), tokens - start);
            (left > 0).then(|| {
                let blocks = left.div_ceil(network.block_tokens(exec));
                let rows =
                    start..start + left.div_ceil(blocks).next_multiple_of(network.chunk(exec.chunk_size)).min(left);
                start = rows.end;
                (exec, rows)
            })
        })
    }
}

fn run_groups(
    pass: Pass<'_>,
    exec: Exec,
    batch: AnyBatch<'_>,
    mut streams: Option<&mut [&mut Stream]>,
    y: &mut [f32],
) -> Result<()> {
    let (network, spans) = (pass.network, batch.spans);
    let (shared_block, one_round) = (network.shared_block(exec), exec.block_size * exec.threads);
    let group_tokens = match shared_block {
        // Whole sequences seldom fill a group, and its products should be as tall as a long sequence's.
        Some(tokens) => 2 * tokens,
        None if spans.tokens() <= one_round => one_round,
        None => exec.block_size,
    };
    let groups = iter::successors(Some(0), |&first| Some(first + fitting(spans, first, group_tokens)?)).skip(1).count();
    let workers = groups.min(if shared_block.is_some() { 1 } else { exec.threads });

    // A narrow model's sequence stays in cache though it is longer than a block, and then needs no stream.
    let is_narrow = 2 * network.width() <= WIDE_ENOUGH_TO_SHARE;
    let whole = group_tokens.max(if is_narrow { exec.block_size * 3 / 2 } else { 0 });
    let at_once = spans.tokens().min(network.block_tokens(exec).max(whole));
    memory::check("a block of tokens", at_once as u64 * (network.scratch_per_token * size_of::<f32>()) as u64)?;
    network.prepare(spans, streams.as_deref_mut())?;
    let spares = if streams.is_none() { spare_streams(network, spans, whole, workers)? } else { Vec::new() };

    let (crew, spares) =
        (Crew { threads: exec.threads, workers, unfinished_groups: groups.into() }, Mutex::new(spares));
    let spares = || spares.lock().expect("taking a spare never panics");
    let mut queue = Group { batch, streams, y };
    let exec = if workers > 1 { exec } else { exec.with_threads(1) };
    exec.for_each(iter::from_fn(|| queue.take_front(group_tokens, pass)), |exec, group| {
        if group.batch.spans.tokens() <= whole {
            run_short(pass, crew.exec(exec), group);
        } else if let Some(streams) = group.streams {
            run_long(pass, exec, &crew, group.batch, group.y, streams[0]);
        } else {
            // Threads that are awake from a larger call may join a small one, and outnumber its spares.
            let spare = spares().pop().map_or_else(|| network.new_stream(), Ok);
            let mut spare = spare.expect("a call so small has small states");
            if spare.tokens > 0 {
                spare.reset();
            }
            run_long(pass, exec, &crew, group.batch, group.y, &mut spare);
            spares().push(spare);
        }
        crew.unfinished_groups.fetch_sub(exec.is_concurrent().into(), Relaxed);
    });
    Ok(())
}

/// If the caller keeps no states, these serve the sequences that span blocks: one for each worker that can meet one.
fn spare_streams(network: &Network, spans: Spans<'_>, whole: usize, workers: usize) -> Result<Vec<Stream>> {
    let long = spans.iter().map(|rows| rows.len()).filter(|&len| len > whole);
    let (count, longest) = (long.clone().count().min(workers), long.max().unwrap_or(0));
    network.check_room_for_states(count)?;
    let spare = |_| {
        let mut stream = network.new_stream()?;
        memory::check("the sequences' keys and values", count as u64 * stream.bytes_to_reserve(longest))?;
        stream.reserve(longest).map(|()| stream)
    };
    (0..count).map(spare).collect()
}

/// One sequence that spans blocks.
fn run_long(pass: Pass<'_>, exec: Exec, crew: &Crew, batch: AnyBatch<'_>, y: &mut [f32], mut stream: &mut Stream) {
    let (tokens, width) = (batch.spans.tokens(), pass.network.input.width());
    let (y, padding) = y.split_at_mut(pass.result_of(1, 0..tokens).end);
    padding.fill(0.0);
    if pass.network.is_bidirectional() {
        return pass.run_bidirectional(
            || crew.blocks(exec, pass.network, tokens),
            batch.x.rows(0..tokens, width),
            y,
            stream,
        );
    }
    for (exec, rows) in crew.blocks(exec, pass.network, tokens) {
        let mut sequences = Sequences::new(1, Offsets::Even(rows.len()), Some(slice::from_mut(&mut stream)));
        pass.run_block(exec, batch.x.rows(rows.clone(), width), &mut y[pass.result_of(1, rows)], &mut sequences);
    }
}

/// Whole sequences that fit in one block.
fn run_short(pass: Pass<'_>, exec: Exec, group: Group<'_, '_>) {
    let Group { batch: AnyBatch { x, spans }, streams, y } = group;
    if spans.tokens() == spans.rows() {
        return pass.run_block(exec, x, y, &mut Sequences::new(spans.sequences, spans.offsets, streams));
    }
    // Padding is squeezed out, so that the projections see one dense block.
    let (packed, mut offsets) = (TokenBuffer::gather(x, spans.iter(), pass.network.input.width()), vec![0]);
    spans.iter().enumerate().for_each(|(sequence, rows)| offsets.push(offsets[sequence] + rows.len()));
    let mut sequences = Sequences::new(spans.sequences, Offsets::Listed(&offsets), streams);
    pass.run_block(exec, packed.tokens(), &mut y[pass.result_of(spans.sequences, 0..spans.tokens())], &mut sequences);
    if !pass.output.is_pooled() {
        // From the back, so that no sequence lands on one that has yet to move.
        for (sequence, bounds) in offsets.windows(2).enumerate().rev() {
            let (real, end) = (spans.real_rows(sequence), spans.offsets.rows(0..sequence + 1).end);
            y.copy_within(pass.result_of(1, bounds[0]..bounds[1]), real.start * pass.width());
            y[pass.result_of(1, real.end..end)].fill(0.0);
        }
    }
}
