//! Takes a batch through a model in blocks of tokens that stay in cache.
//!
//! Workers draw groups from a queue: one long sequence, or a block's worth of short ones. They
//! need nothing from each other. When there are fewer groups than threads, at the start or towards
//! the end, the remaining workers take larger blocks and spread each over the idle threads.
//!
//! A large model has one worker with all the threads, so that its weights are fetched once for each block.

use std::{
    mem,
    ops::Range,
    slice,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytemuck::Pod;

use super::{Batch, Stack};
use crate::{
    Result,
    exec::{Exec, Scratch, memory},
    nn::{Sequences, Stream},
    ops::Offsets,
};

/// A block of a narrower model is too little work to share, so it gets more tokens in proportion.
const WIDE_ENOUGH_TO_SHARE: usize = 512;

/// A stack, with whatever comes before and after it.
pub(super) trait Task: Sync + Sized {
    /// What the input is made of. It is as large as an `f32`.
    type Value: Pod + Sync;

    fn stack(&self) -> &Stack;

    fn widths(&self) -> Widths;

    /// One block of sequences without padding, any of which may be empty.
    fn run_block(&self, exec: Exec, x: &[Self::Value], y: &mut [f32], sequences: &mut Sequences);

    /// One sequence that spans blocks.
    fn run_long(&self, blocks: &Blocks<'_>, x: &[Self::Value], y: &mut [f32], stream: &mut Stream) {
        blocks.stream(self, x, y, stream);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Widths {
    pub input: usize,
    pub output: usize,
    /// Whether the output has a row for each sequence, and not for each token.
    pub per_sequence: bool,
}

impl Widths {
    pub fn input_of(self, rows: Range<usize>) -> Range<usize> {
        rows.start * self.input..rows.end * self.input
    }

    /// Where the output for the given rows of the given sequences lies.
    pub fn output_of(self, sequences: usize, rows: Range<usize>) -> Range<usize> {
        if self.per_sequence { 0..sequences * self.output } else { rows.start * self.output..rows.end * self.output }
    }
}

/// Sequences with their outputs and streams.
struct Group<'a, 's, T> {
    batch: Batch<'a, T>,
    streams: Option<&'a mut [&'s mut Stream]>,
    y: &'a mut [f32],
}

impl<T: Copy> Group<'_, '_, T> {
    /// Removes leading sequences with up to `tokens` tokens in all, or else one that is longer.
    fn take_front(&mut self, tokens: usize, widths: Widths) -> Option<Self> {
        let count = fitting(self.batch, 0, tokens)?;
        let batch = self.batch.slice(0..count, widths.input);
        self.batch = self.batch.slice(count..self.batch.sequences, widths.input);
        let (streams, y);
        (streams, self.streams) = self.streams.take().map(|streams| streams.split_at_mut(count)).unzip();
        (y, self.y) = mem::take(&mut self.y).split_at_mut(widths.output_of(count, 0..batch.rows()).end);
        Some(Self { batch, streams, y })
    }
}

/// How many sequences from `first` on make a group, if any are left.
fn fitting<T>(batch: Batch<'_, T>, first: usize, tokens: usize) -> Option<usize> {
    let mut total = 0;
    let fits = (first..batch.sequences).take_while(|&sequence| {
        total += batch.real_rows(sequence).len();
        total <= tokens
    });
    (first < batch.sequences).then(|| fits.count().max(1))
}

/// Shares a call's threads among the workers that still have work.
struct Crew<'a> {
    exec: Exec,
    stack: &'a Stack,
    workers: usize,
    unfinished_groups: AtomicUsize,
}

impl Crew<'_> {
    fn exec(&self) -> Exec {
        Exec { threads: self.exec.threads / self.unfinished_groups.load(Relaxed).clamp(1, self.workers), ..self.exec }
    }
}

/// The most tokens that a long sequence's block has, with the threads of `exec`.
fn block_tokens(stack: &Stack, exec: Exec) -> usize {
    let scale = if exec.threads > 1 { exec.threads * WIDE_ENOUGH_TO_SHARE.div_ceil(stack.width()) } else { 1 };
    stack.shared_block(exec).unwrap_or(exec.block_size * scale)
}

/// The blocks of one long sequence.
pub(super) struct Blocks<'a> {
    crew: &'a Crew<'a>,
    pub tokens: usize,
}

impl Blocks<'_> {
    /// Near-equal runs of whole chunks, each sized for the threads it gets.
    pub fn iter(&self) -> impl Iterator<Item = (Exec, Range<usize>)> {
        let (stack, mut start) = (self.crew.stack, 0);
        std::iter::from_fn(move || {
            let (exec, left) = (self.crew.exec(), self.tokens - start);
            (left > 0).then(|| {
                let blocks = left.div_ceil(block_tokens(stack, exec));
                let rows = start..start + left.div_ceil(blocks).next_multiple_of(stack.chunk(exec)).min(left);
                start = rows.end;
                (exec, rows)
            })
        })
    }

    /// Takes one block after another through all of `task`.
    pub fn stream<T: Task>(&self, task: &T, x: &[T::Value], y: &mut [f32], mut stream: &mut Stream) {
        let widths = task.widths();
        for (exec, rows) in self.iter() {
            let x = &x[widths.input_of(rows.clone())];
            let mut sequences = Sequences::new(1, Offsets::Even(rows.len()), Some(slice::from_mut(&mut stream)));
            task.run_block(exec, x, &mut y[widths.output_of(1, rows)], &mut sequences);
        }
    }
}

/// Runs a checked batch. It can fail only before it has changed anything.
pub(super) fn run<T: Task>(
    task: &T,
    exec: Exec,
    batch: Batch<'_, T::Value>,
    mut streams: Option<&mut [&mut Stream]>,
    y: &mut [f32],
) -> Result<()> {
    let stack = task.stack();
    let (exec, shared_block) = (Exec { precision: stack.weights.precision, ..exec }, stack.shared_block(exec));
    let one_round = exec.block_size * exec.threads;
    let group_tokens = shared_block.unwrap_or(if batch.tokens() <= one_round { one_round } else { exec.block_size });
    let starts = std::iter::successors(Some(0), |&first| Some(first + fitting(batch, first, group_tokens)?));
    let groups = starts.skip(1).count();
    let workers = groups.min(if shared_block.is_some() { 1 } else { exec.threads });

    // A narrow model's sequence stays in cache though it is longer than a block, and then needs no stream.
    let whole = group_tokens.max(if 2 * stack.width() <= WIDE_ENOUGH_TO_SHARE { exec.block_size * 3 / 2 } else { 0 });
    let at_once = batch.tokens().min(block_tokens(stack, exec));
    memory::check("a block of tokens", at_once as u64 * (stack.scratch_per_token() * size_of::<f32>()) as u64)?;
    stack.prepare(batch, streams.as_deref_mut())?;
    let spares = if streams.is_none() { spare_streams(stack, batch, whole, workers)? } else { Vec::new() };

    let (crew, spares) = (Crew { exec, stack, workers, unfinished_groups: groups.into() }, Mutex::new(spares));
    let spares = || spares.lock().expect("taking a spare never panics");
    let mut queue = Group { batch, streams, y };
    exec.share(workers, std::iter::from_fn(|| queue.take_front(group_tokens, task.widths())), |_, group| {
        let tokens = group.batch.tokens();
        if tokens <= whole {
            run_short(task, crew.exec(), group);
        } else {
            let (y, padding) = group.y.split_at_mut(task.widths().output_of(1, 0..tokens).end);
            padding.fill(0.0);
            let mut run = |stream: &mut _| task.run_long(&Blocks { crew: &crew, tokens }, group.batch.x, y, stream);
            if let Some(streams) = group.streams {
                run(streams[0]);
            } else {
                let mut spare = spares().pop().expect("each worker that can need a spare has one");
                if spare.tokens > 0 || stack.is_bidirectional() {
                    spare.reset();
                }
                run(&mut spare);
                spares().push(spare);
            }
        }
        crew.unfinished_groups.fetch_sub(exec.is_concurrent().into(), Relaxed);
    });
    Ok(())
}

/// If the caller keeps no states, these serve the sequences that span blocks: one for each worker that can meet one.
fn spare_streams<T>(stack: &Stack, batch: Batch<'_, T>, whole: usize, workers: usize) -> Result<Vec<Stream>> {
    let long = (0..batch.sequences).map(|sequence| batch.real_rows(sequence).len()).filter(|&len| len > whole);
    let (count, longest) = (long.clone().count().min(workers), long.max().unwrap_or(0));
    stack.check_room_for_states(count)?;
    let spare = |_| {
        let mut stream = stack.new_stream()?;
        memory::check("the sequences' keys and values", count as u64 * stream.bytes_to_reserve(longest))?;
        stream.reserve(longest).map(|()| stream)
    };
    (0..count).map(spare).collect()
}

/// Whole sequences that fit in one block.
fn run_short<T: Task>(task: &T, exec: Exec, group: Group<'_, '_, T::Value>) {
    let (Group { batch, streams, y }, widths) = (group, task.widths());
    let (Widths { input, output, .. }, tokens) = (widths, batch.tokens());
    if tokens == batch.rows() {
        return task.run_block(exec, batch.x, y, &mut Sequences::new(batch.sequences, batch.offsets, streams));
    }
    // Padding is squeezed out, so that the projections see one dense block.
    let (mut scratch, mut offsets) = (Scratch::new(tokens * input), vec![0]);
    let packed: &mut [T::Value] = bytemuck::cast_slice_mut(&mut scratch);
    for sequence in 0..batch.sequences {
        let (rows, start) = (batch.real_rows(sequence), offsets[sequence]);
        offsets.push(start + rows.len());
        packed[start * input..][..rows.len() * input].copy_from_slice(&batch.x[rows.start * input..rows.end * input]);
    }
    let mut sequences = Sequences::new(batch.sequences, Offsets::Listed(&offsets), streams);
    task.run_block(exec, packed, &mut y[widths.output_of(batch.sequences, 0..tokens)], &mut sequences);
    if !widths.per_sequence {
        // From the back, so that no sequence lands on one that has yet to move.
        for (sequence, bounds) in offsets.windows(2).enumerate().rev() {
            let (real, end) = (batch.real_rows(sequence), batch.offsets.rows(0..sequence + 1).end);
            y.copy_within(bounds[0] * output..bounds[1] * output, real.start * output);
            y[real.end * output..end * output].fill(0.0);
        }
    }
}
