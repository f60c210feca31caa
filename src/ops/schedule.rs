//! Divides an operator among threads: by sequences, then by heads, and only then within a head.
//!
//! No sum is ever divided, and chunks count from the start of a sequence, so the division does
//! not change a bit of the result.

use std::ops::Range;

use linattn_kernels::{HeadsMut, MatMut};

use super::{Operands, tensor::Window};
use crate::exec::Exec;

/// Spare tasks even out sequences of unequal length and cores of unequal speed.
const TASKS_PER_THREAD: usize = 4;

/// What goes with sequences or heads, and is divided with them.
pub(crate) trait Divide: Send + Sized {
    /// The first `count`, and the rest.
    fn divide(self, count: usize) -> (Self, Self);
}

impl<S: Send> Divide for &mut [S] {
    fn divide(self, count: usize) -> (Self, Self) {
        self.split_at_mut(count)
    }
}

impl<T: Divide> Divide for Option<T> {
    fn divide(self, count: usize) -> (Self, Self) {
        self.map(|whole| whole.divide(count)).unzip()
    }
}

pub(super) struct Plan<'a> {
    exec: Exec,
    operands: Operands<'a>,
    flops_per_thread: usize,
}

/// A run of one sequence's value heads.
pub(super) struct Task<'a> {
    /// With several threads only if there is one head, and they would otherwise be idle.
    pub exec: Exec,
    pub operands: &'a Operands<'a>,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(exec: Exec, operands: Operands<'a>) -> Self {
        let flops_per_thread = (operands.flops(0..operands.sequences) / exec.threads).max(exec.min_task_flops);
        Self { exec, operands, flops_per_thread }
    }

    /// How many tasks `flops` of the work should become.
    fn tasks(&self, flops: usize) -> usize {
        let each = (self.flops_per_thread / TASKS_PER_THREAD).max(self.exec.min_task_flops);
        if self.exec.threads == 1 { 1 } else { flops / each }
    }

    /// Calls `run` with each sequence's number, state and output.
    pub fn for_each_sequence<T: Divide>(
        &self,
        states: T,
        out: &mut [f32],
        run: &(impl Fn(usize, T, HeadsMut<'_>) + Sync),
    ) {
        let layout = self.operands.layout;
        let out = HeadsMut::new(MatMut::new(out, layout.output_width()), layout.output_heads());
        self.sequences(0..self.operands.sequences, states, out, run);
    }

    fn sequences<T: Divide>(
        &self,
        range: Range<usize>,
        mut states: T,
        mut out: HeadsMut<'_>,
        run: &(impl Fn(usize, T, HeadsMut<'_>) + Sync),
    ) {
        let rows = |sequences| self.operands.query_offsets.rows(sequences).len();
        if range.len() > 1 && self.tasks(self.operands.flops(range.clone())) > 1 {
            let middle = range.start.midpoint(range.end);
            let (states, out) = (states.divide(middle - range.start), out.split_tokens(rows(range.start..middle)));
            return self.exec.join(
                || self.sequences(range.start..middle, states.0, out.0, run),
                || self.sequences(middle..range.end, states.1, out.1, run),
            );
        }
        for sequence in range {
            let (own_state, own_out);
            (own_state, states) = states.divide(1);
            (own_out, out) = out.split_tokens(rows(sequence..sequence + 1));
            run(sequence, own_state, own_out);
        }
    }

    /// Calls `run` with runs of a sequence's value heads, and their parts of `state` and `out`.
    pub fn for_each_task<T: Divide>(
        &self,
        sequence: usize,
        (state, out): (T, HeadsMut<'_>),
        run: &(impl Fn(Task<'_>, T, HeadsMut<'_>) + Sync),
    ) {
        let (operands, layout, sequence) = (&self.operands, self.operands.layout, sequence..sequence + 1);
        let flops = operands.flops(sequence.clone());
        // Dividing a head repeats work, so it is done only to occupy threads that would be idle.
        let threads = ((flops / layout.value_heads + self.flops_per_thread / 2) / self.flops_per_thread).max(1);
        let parts = if threads > 1 { layout.value_heads } else { self.tasks(flops) };
        let cut = |(state, out), heads: usize| {
            let (state, out) =
                (T::divide(state, heads), HeadsMut::split_heads(out, heads * layout.queries_per_state()));
            ((state.0, out.0), (state.1, out.1))
        };
        self.exec.split((0..layout.value_heads, 1), parts, (state, out), &cut, &|exec, heads, (state, out)| {
            let [queries, keys] =
                [operands.query_offsets, operands.key_offsets].map(|rows| rows.rows(sequence.clone()));
            run(Task { exec: Exec { threads, ..exec }, operands, heads, queries, keys }, state, out);
        });
    }
}

/// One head's share of a window of tokens.
pub(super) struct Turn {
    /// Among the task's heads.
    pub index: usize,
    /// Within the sequence.
    pub tokens: Range<usize>,
    /// Among all the value heads.
    pub heads: Range<usize>,
    /// Among all the rows.
    pub rows: Range<usize>,
}

impl Task<'_> {
    /// Heads take turns on `window` of `rows` at a time, so that each page of the input is visited once.
    pub fn turns(&self, rows: &Range<usize>, window: usize) -> impl Iterator<Item = Turn> {
        let (first, count) = (rows.start, rows.len());
        (0..count).step_by(window).flat_map(move |start| {
            let end = start + window.min(count - start);
            let turn = move |(index, head)| Turn {
                index,
                tokens: start..end,
                heads: head..head + 1,
                rows: first + start..first + end,
            };
            self.heads.clone().enumerate().map(turn)
        })
    }

    /// Whether neighbouring turns may have the same queries and keys, with more than one token.
    pub fn shares_keys(&self) -> bool {
        let layout = self.operands.layout;
        layout.value_heads > layout.key_heads && !layout.tiled && self.heads.len() > 1 && self.keys.len() > 1
    }

    pub fn key_head(&self, turn: &Turn) -> usize {
        self.operands.layout.key_head(turn.heads.start)
    }

    /// Every query head that reads the turn's state.
    #[inline(always)]
    pub fn q(&self, turn: &Turn) -> Window<'_> {
        let (head, group) = (self.key_head(turn), self.operands.layout.queries_per_state());
        self.operands.q.window(turn.rows.clone(), head * group..(head + 1) * group)
    }

    #[inline(always)]
    pub fn k_and_v(&self, turn: &Turn) -> [Window<'_>; 2] {
        let (Operands { k, v, .. }, head) = (self.operands, self.key_head(turn));
        [k.window(turn.rows.clone(), head..head + 1), v.window(turn.rows.clone(), turn.heads.clone())]
    }

    /// The turn's part of the task's output.
    #[inline(always)]
    pub fn out<'o>(&self, turn: &Turn, out: &'o mut HeadsMut<'_>) -> HeadsMut<'o> {
        let group = self.operands.layout.queries_per_state();
        out.slice_tokens(turn.tokens.clone()).split_heads(turn.index * group).1.split_heads(group).0
    }
}
