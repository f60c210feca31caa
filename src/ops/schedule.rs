//! Divides an operator among threads: by sequences, then by heads, and only then within a head.
//!
//! No sum is ever divided, and chunks count from the start of a sequence, so the division does
//! not change a bit of the result.

use std::ops::Range;

use linattn_kernels::{HeadsMut, even_runs};

use super::{Operands, Patch, tensor::Window};
use crate::exec::{Exec, cut_into, runs_of_work};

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

pub(crate) struct Plan<'a> {
    exec: Exec<'a>,
    pub(super) operands: Operands<'a>,
    flops: usize,
}

/// A run of one sequence's value heads.
pub(super) struct Task<'a> {
    /// With several threads only if there is one head, and they would otherwise be idle.
    pub exec: Exec<'a>,
    pub operands: &'a Operands<'a>,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(exec: Exec<'a>, operands: Operands<'a>) -> Self {
        let flops = operands.flops(0..operands.sequences);
        Self { exec: exec.for_work(flops), operands, flops }
    }

    /// Calls `run` with each sequence's number, state and output.
    pub(super) fn for_each_sequence<T: Divide>(
        &self,
        states: T,
        out: Patch<'_>,
        run: &(dyn Fn(usize, T, Patch<'_>) + Sync),
    ) {
        let Self { exec, operands, flops } = self;
        let runs = runs_of_work(operands.sequences, exec.tasks_for(*flops), *flops, |run| operands.flops(run));
        let cut = |(first, states, out): (usize, T, _), count| {
            let (states, rows) = (states.divide(count), operands.query_offsets.rows(first..first + count));
            let out = Patch::split_rows(out, rows.len());
            ((first, states.0, out.0), (first + count, states.1, out.1))
        };
        exec.for_each_run(runs, (0, states, out), cut, |_, sequences, own| {
            let each = cut_into(sequences.map(|sequence| sequence..sequence + 1), own, cut);
            each.for_each(|(_, (sequence, state, out))| run(sequence, state, out));
        });
    }

    /// Calls `run` with runs of a sequence's value heads, and their parts of `state` and `out`.
    pub(super) fn for_each_task<T: Divide>(
        &self,
        sequence: usize,
        state: T,
        out: Patch<'_>,
        run: &(dyn Fn(Task<'_>, T, Patch<'_>) + Sync),
    ) {
        let (operands, layout, sequence) = (&self.operands, self.operands.layout, sequence..sequence + 1);
        let (flops, flops_per_thread) = (operands.flops(sequence.clone()), (self.flops / self.exec.threads).max(1));
        // Dividing a head repeats work, so it is done only to occupy threads that would be idle.
        let threads = ((flops / layout.value_heads + flops_per_thread / 2) / flops_per_thread).max(1);
        let parts = match threads {
            1 => flops / (self.flops / self.exec.tasks_for(self.flops)).max(1),
            _ => layout.value_heads,
        };
        let cut = |(state, out), heads: usize| {
            let columns = heads * layout.queries_per_state() * layout.shape.value_dim;
            let (state, out) = (T::divide(state, heads), Patch::split_cols(out, columns));
            ((state.0, out.0), (state.1, out.1))
        };
        let exec = if parts > 1 { self.exec.for_share(flops, self.flops) } else { self.exec.with_threads(1) };
        let runs = even_runs(layout.value_heads, if exec.threads > 1 { parts } else { 1 }, 1);
        exec.for_each_run(runs, (state, out), cut, |exec, heads, (state, out)| {
            let [queries, keys] =
                [operands.query_offsets, operands.key_offsets].map(|rows| rows.rows(sequence.clone()));
            run(Task { exec: exec.with_threads(threads), operands, heads, queries, keys }, state, out);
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
            self.exec.checkpoint();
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
