//! Takes a batch through a model in blocks of tokens that stay in cache.
//!
//! Workers draw groups from a queue: one long sequence, or a block's worth of short ones. They
//! need nothing from each other. When there are fewer groups than threads, at the start or towards
//! the end, the remaining workers take larger blocks and spread each over the idle threads.

use std::{
    borrow::BorrowMut,
    mem,
    ops::Range,
    slice,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytemuck::Pod;

use super::{Batch, Stack, State};
use crate::{
    attention::Offsets,
    exec::{Exec, Scratch},
    nn::Pass,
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
    fn run_block<S>(&self, exec: Exec, x: &[Self::Value], y: &mut [f32], pass: Pass<'_>, states: Option<&mut [S]>)
    where
        S: BorrowMut<State> + Send;

    /// One sequence that spans blocks.
    fn run_long(&self, blocks: &Blocks<'_>, x: &[Self::Value], y: &mut [f32], state: &mut State) {
        blocks.stream(self, x, y, state);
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
    /// Where the output for the given rows of the given sequences lies.
    fn output_of(self, sequences: usize, rows: Range<usize>) -> Range<usize> {
        if self.per_sequence { 0..sequences * self.output } else { rows.start * self.output..rows.end * self.output }
    }
}

/// Sequences with their outputs and states.
struct Group<'a, T, S> {
    batch: Batch<'a, T>,
    states: Option<&'a mut [S]>,
    y: &'a mut [f32],
}

impl<T: Copy, S> Group<'_, T, S> {
    /// Removes leading sequences with up to `tokens` tokens in all, or else one that is longer.
    fn take_front(&mut self, tokens: usize, widths: Widths) -> Option<Self> {
        let count = fitting(self.batch, 0, tokens)?;
        let batch = self.batch.slice(0..count, widths.input);
        self.batch = self.batch.slice(count..self.batch.sequences, widths.input);
        let (states, y);
        (states, self.states) = self.states.take().map(|states| states.split_at_mut(count)).unzip();
        (y, self.y) = mem::take(&mut self.y).split_at_mut(widths.output_of(count, 0..batch.rows()).end);
        Some(Self { batch, states, y })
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
struct Crew {
    exec: Exec,
    working: AtomicUsize,
}

impl Crew {
    fn exec(&self) -> Exec {
        Exec { threads: self.exec.threads / self.working.load(Relaxed), ..self.exec }
    }
}

/// The blocks of one long sequence.
pub(super) struct Blocks<'a> {
    crew: &'a Crew,
    stack: &'a Stack,
    tokens: usize,
}

impl Blocks<'_> {
    /// Near-equal runs of whole chunks, each sized for the threads it gets.
    pub fn iter(&self) -> impl Iterator<Item = (Exec, Range<usize>)> {
        let (width, chunk, mut start) = (self.stack.width(), self.stack.chunk(self.crew.exec), 0);
        std::iter::from_fn(move || {
            let (exec, left) = (self.crew.exec(), self.tokens - start);
            (left > 0).then(|| {
                let scale = if exec.threads > 1 { exec.threads * WIDE_ENOUGH_TO_SHARE.div_ceil(width) } else { 1 };
                let blocks = left.div_ceil(exec.block_size * scale);
                let rows = start..start + left.div_ceil(blocks).next_multiple_of(chunk).min(left);
                start = rows.end;
                (exec, rows)
            })
        })
    }

    /// Takes one block after another through all of `task`.
    pub fn stream<T: Task>(&self, task: &T, x: &[T::Value], y: &mut [f32], state: &mut State) {
        let widths = task.widths();
        for (exec, rows) in self.iter() {
            let (x, pass) = (&x[rows.start * widths.input..rows.end * widths.input], Pass::one(rows.len(), rows.len()));
            task.run_block(exec, x, &mut y[widths.output_of(1, rows)], pass, Some(slice::from_mut(state)));
        }
    }
}

/// Runs a checked batch.
pub(super) fn run<T: Task, S>(task: &T, exec: Exec, batch: Batch<'_, T::Value>, states: Option<&mut [S]>, y: &mut [f32])
where
    S: BorrowMut<State> + Send,
{
    let one_round = exec.block_size * exec.threads;
    let group_tokens = if batch.tokens() <= one_round { one_round } else { exec.block_size };
    let starts = std::iter::successors(Some(0), |&first| Some(first + fitting(batch, first, group_tokens)?));
    let workers = starts.skip(1).take(exec.threads).count();

    let crew = Crew { exec, working: AtomicUsize::new(workers) };
    let queue = Mutex::new(Group { batch, states, y });
    let next = || queue.lock().expect("taking a group never panics").take_front(group_tokens, task.widths());
    exec.split((0..workers, 1), workers, (), &|(), _| ((), ()), &|_, _, ()| {
        let mut spare = None;
        while let Some(group) = next() {
            if group.batch.tokens() > group_tokens {
                run_long(task, &crew, group, &mut spare);
            } else {
                run_short(task, crew.exec(), group);
            }
        }
        crew.working.fetch_sub(1, Relaxed);
    });
}

/// Whole sequences that fit in one block.
fn run_short<T: Task, S: BorrowMut<State> + Send>(task: &T, exec: Exec, group: Group<'_, T::Value, S>) {
    let (Group { batch, states, y }, widths) = (group, task.widths());
    let (Widths { input, output, .. }, tokens) = (widths, batch.tokens());
    if tokens == batch.rows() {
        return task.run_block(exec, batch.x, y, Pass::both(batch.sequences, batch.offsets), states);
    }
    // Padding is squeezed out, so that the projections see one dense block.
    let (mut scratch, mut offsets) = (Scratch::new(tokens * input), vec![0]);
    let packed: &mut [T::Value] = bytemuck::cast_slice_mut(&mut scratch);
    for sequence in 0..batch.sequences {
        let (rows, start) = (batch.real_rows(sequence), offsets[sequence]);
        offsets.push(start + rows.len());
        packed[start * input..][..rows.len() * input].copy_from_slice(&batch.x[rows.start * input..rows.end * input]);
    }
    let pass = Pass::both(batch.sequences, Offsets::Listed(&offsets));
    task.run_block(exec, packed, &mut y[widths.output_of(batch.sequences, 0..tokens)], pass, states);
    if !widths.per_sequence {
        // From the back, so that no sequence lands on one that has yet to move.
        for (sequence, bounds) in offsets.windows(2).enumerate().rev() {
            let (real, end) = (batch.real_rows(sequence), batch.offsets.rows(0..sequence + 1).end);
            y.copy_within(bounds[0] * output..bounds[1] * output, real.start * output);
            y[real.end * output..end * output].fill(0.0);
        }
    }
}

/// One sequence that spans blocks. If the caller keeps no state, `spare` serves as one.
fn run_long<T: Task, S>(task: &T, crew: &Crew, group: Group<'_, T::Value, S>, spare: &mut Option<State>)
where
    S: BorrowMut<State>,
{
    let (stack, tokens) = (task.stack(), group.batch.tokens());
    let (y, padding) = group.y.split_at_mut(task.widths().output_of(1, 0..tokens).end);
    padding.fill(0.0);
    let state = match group.states {
        Some(states) => states[0].borrow_mut(),
        None => {
            spare.iter_mut().for_each(State::reset);
            spare.get_or_insert_with(|| stack.zero_state())
        }
    };
    task.run_long(&Blocks { crew, stack, tokens }, group.batch.x, y, state);
}
