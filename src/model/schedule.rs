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

use super::{Batch, Model, State};
use crate::{
    attention::Offsets,
    exec::{Exec, Scratch},
    nn::Pass,
};

/// A block of a narrower model is too little work to share, so it gets more tokens in proportion.
const WIDE_ENOUGH_TO_SHARE: usize = 512;

/// Sequences with their outputs and states.
struct Group<'a, S> {
    batch: Batch<'a>,
    states: Option<&'a mut [S]>,
    y: &'a mut [f32],
}

impl<S> Group<'_, S> {
    /// Removes leading sequences with up to `tokens` tokens in all, or else one that is longer.
    fn take_front(&mut self, tokens: usize, width: usize) -> Option<Self> {
        let count = fitting(self.batch, 0, tokens)?;
        let batch = self.batch.slice(0..count, width);
        self.batch = self.batch.slice(count..self.batch.sequences, width);
        let (states, y);
        (states, self.states) = self.states.take().map(|states| states.split_at_mut(count)).unzip();
        (y, self.y) = mem::take(&mut self.y).split_at_mut(batch.x.len());
        Some(Self { batch, states, y })
    }
}

/// How many sequences from `first` on make a group, if any are left.
fn fitting(batch: Batch<'_>, first: usize, tokens: usize) -> Option<usize> {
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

    /// Cuts `tokens` into near-equal blocks of whole chunks, each sized for the threads it gets.
    fn blocks(&self, tokens: usize, width: usize, chunk: usize) -> impl Iterator<Item = (Exec, Range<usize>)> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let (exec, left) = (self.exec(), tokens - start);
            (left > 0).then(|| {
                let scale = if exec.threads > 1 { exec.threads * WIDE_ENOUGH_TO_SHARE.div_ceil(width) } else { 1 };
                let blocks = left.div_ceil(exec.block_size * scale);
                let rows = start..start + left.div_ceil(blocks).next_multiple_of(chunk).min(left);
                start = rows.end;
                (exec, rows)
            })
        })
    }
}

impl Model {
    /// Runs a checked batch.
    pub(super) fn run<S>(&self, exec: Exec, batch: Batch<'_>, states: Option<&mut [S]>, y: &mut [f32])
    where
        S: BorrowMut<State> + Send,
    {
        let one_round = exec.block_size * exec.threads;
        let group_tokens = if batch.tokens() <= one_round { one_round } else { exec.block_size };
        let starts = std::iter::successors(Some(0), |&first| Some(first + fitting(batch, first, group_tokens)?));
        let workers = starts.skip(1).take(exec.threads).count();

        let crew = Crew { exec, working: AtomicUsize::new(workers) };
        let queue = Mutex::new(Group { batch, states, y });
        let next = || queue.lock().expect("taking a group never panics").take_front(group_tokens, self.config.d_model);
        exec.split((0..workers, 1), workers, (), &|(), _| ((), ()), &|_, _, ()| {
            let mut spare = None;
            while let Some(group) = next() {
                if group.batch.tokens() > group_tokens {
                    self.run_long(&crew, group, &mut spare);
                } else {
                    self.run_short(crew.exec(), group);
                }
            }
            crew.working.fetch_sub(1, Relaxed);
        });
    }

    /// Whole sequences that fit in one block.
    fn run_short<S: BorrowMut<State> + Send>(&self, exec: Exec, Group { batch, states, y }: Group<'_, S>) {
        let width = self.config.d_model;
        let len = batch.tokens() * width;
        if len == y.len() {
            return self.run_block(exec, Some(batch.x), y, Pass::both(batch.sequences, batch.offsets), states);
        }
        // Padding is squeezed out, so that the projections see one dense block.
        let (mut packed, mut offsets) = (Scratch::new(len), vec![0]);
        for sequence in 0..batch.sequences {
            let (rows, start) = (batch.real_rows(sequence), offsets[sequence]);
            offsets.push(start + rows.len());
            packed[start * width..][..rows.len() * width]
                .copy_from_slice(&batch.x[rows.start * width..rows.end * width]);
        }
        self.run_block(exec, None, &mut packed, Pass::both(batch.sequences, Offsets::Listed(&offsets)), states);
        for (y, bounds) in y.chunks_mut(y.len() / batch.sequences).zip(offsets.windows(2)) {
            let (real, padding) = y.split_at_mut((bounds[1] - bounds[0]) * width);
            real.copy_from_slice(&packed[bounds[0] * width..bounds[1] * width]);
            padding.fill(0.0);
        }
    }

    /// One sequence that spans blocks. If the caller keeps no state, `spare` serves as one.
    fn run_long<S: BorrowMut<State>>(&self, crew: &Crew, group: Group<'_, S>, spare: &mut Option<State>) {
        let (width, tokens, x) = (self.config.d_model, group.batch.tokens(), group.batch.x);
        let (y, padding) = group.y.split_at_mut(tokens * width);
        padding.fill(0.0);
        let state = match group.states {
            Some(states) => states[0].borrow_mut(),
            None => {
                spare.iter_mut().for_each(State::reset);
                spare.get_or_insert_with(|| self.zero_state())
            }
        };
        let blocks = || {
            let blocks = crew.blocks(tokens, width, self.config.attention.chunk(crew.exec));
            blocks.map(|(exec, rows)| (exec, rows.len(), rows.start * width..rows.end * width))
        };

        if !self.is_bidirectional() {
            for (exec, rows, at) in blocks() {
                self.run_block(
                    exec,
                    Some(&x[at.clone()]),
                    &mut y[at],
                    Pass::one(rows, rows),
                    Some(slice::from_mut(state)),
                );
            }
            return;
        }
        // Each layer must see every key before any query, so the output holds the stream between layers.
        for index in 0..self.layers.len() {
            for (queries, keys) in [(0, 1), (1, 0)] {
                for (exec, rows, at) in blocks() {
                    let (x, pass) = ((index == 0).then(|| &x[at.clone()]), Pass::one(queries * rows, keys * rows));
                    self.run_layer(exec, index, (x, &mut y[at.clone()]), pass, Some(slice::from_mut(state)));
                    if queries > 0 && index + 1 == self.layers.len() {
                        self.run_final_norm(exec, &mut y[at]);
                    }
                }
            }
        }
    }

    /// Takes one block through every layer; in place without `x`.
    fn run_block<S>(
        &self,
        exec: Exec,
        mut x: Option<&[f32]>,
        y: &mut [f32],
        pass: Pass<'_>,
        mut states: Option<&mut [S]>,
    ) where
        S: BorrowMut<State> + Send,
    {
        if y.is_empty() {
            return;
        }
        for index in 0..self.layers.len() {
            self.run_layer(exec, index, (x.take(), y), pass, states.as_deref_mut());
        }
        self.run_final_norm(exec, y);
    }

    fn run_layer<S: BorrowMut<State> + Send>(
        &self,
        exec: Exec,
        index: usize,
        rows: (Option<&[f32]>, &mut [f32]),
        pass: Pass<'_>,
        states: Option<&mut [S]>,
    ) {
        self.layers[index].forward(exec, rows, pass, states, &|state| &mut state.borrow_mut().layers[index]);
    }

    fn run_final_norm(&self, exec: Exec, y: &mut [f32]) {
        if let Some(norm) = &self.final_norm {
            norm.apply(exec, None, y);
        }
    }
}
