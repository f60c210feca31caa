//! Divides the operator among threads: by sequences, then by heads, and only then within a head.
//!
//! No sum is ever divided, and chunks count from the start of a sequence, so the division does
//! not change a bit of the result.

use std::ops::Range;

use linattn_kernels::{HeadsMut, Keys, MatMut, MatRef, Rule, StateShape};

use super::{
    AttentionState, LinearAttention, Mode, Operands,
    head::{Head, Sums},
};
use crate::exec::{Exec, MIN_TASK_FLOPS, Scratch};

/// Without scores to compute, a larger chunk costs nothing.
const BIDIRECTIONAL_CHUNK: usize = 64;

/// Spare tasks even out sequences of unequal length and cores of unequal speed.
const TASKS_PER_THREAD: usize = 4;

/// Heads take turns on this many tokens, so that each page of the input is visited once.
const WINDOW_TOKENS: usize = 64;

impl LinearAttention {
    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub(crate) fn chunk(&self, exec: Exec) -> usize {
        if self.mode == Mode::Bidirectional { BIDIRECTIONAL_CHUNK } else { exec.chunk_size }
    }

    /// Runs on checked inputs. `pick` finds the attention state in each of `states`.
    pub(crate) fn run<S: Send>(
        &self,
        exec: Exec,
        operands: Operands<'_>,
        states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut AttentionState + Sync),
        out: &mut [f32],
    ) {
        let rule = Rule {
            feature_map: self.feature_map.activation(),
            eps: self.normalize.then_some(self.eps),
            strict: self.mode == Mode::Strict,
            chunk: self.chunk(exec),
        };
        let flops_per_thread = (operands.flops(0..operands.sequences) / exec.threads).max(MIN_TASK_FLOPS);
        let plan = Plan { exec, rule, bidirectional: self.mode == Mode::Bidirectional, operands, flops_per_thread };
        let heads = operands.layout.output_heads();
        let out = HeadsMut::new(MatMut::new(out, heads * operands.layout.shape.value_dim), heads);
        plan.sequences(0..operands.sequences, states, pick, out);
    }
}

struct Plan<'a> {
    exec: Exec,
    rule: Rule,
    bidirectional: bool,
    operands: Operands<'a>,
    flops_per_thread: usize,
}

impl Plan<'_> {
    /// How many tasks `flops` of the work should become.
    fn tasks(&self, flops: usize) -> usize {
        if self.exec.threads == 1 { 1 } else { flops / (self.flops_per_thread / TASKS_PER_THREAD).max(MIN_TASK_FLOPS) }
    }

    fn sequences<S: Send>(
        &self,
        range: Range<usize>,
        mut states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut AttentionState + Sync),
        mut out: HeadsMut<'_>,
    ) {
        let rows = |sequences| self.operands.query_offsets.rows(sequences).len();
        if range.len() > 1 && self.tasks(self.operands.flops(range.clone())) > 1 {
            let middle = range.start.midpoint(range.end);
            let (front_states, back_states) = states.map(|states| states.split_at_mut(middle - range.start)).unzip();
            let (front, back) = out.split_tokens(rows(range.start..middle));
            rayon::join(
                || self.sequences(range.start..middle, front_states, pick, front),
                || self.sequences(middle..range.end, back_states, pick, back),
            );
            return;
        }
        for (i, sequence) in range.enumerate() {
            let own;
            (own, out) = out.split_tokens(rows(sequence..sequence + 1));
            self.sequence(sequence, states.as_mut().map(|states| pick(&mut states[i])), own);
        }
    }

    fn sequence(&self, sequence: usize, mut state: Option<&mut AttentionState>, out: HeadsMut<'_>) {
        let Operands { q, k, v, key_mask, layout, query_offsets, key_offsets, .. } = self.operands;
        let q = q.slice_rows(query_offsets.rows(sequence..sequence + 1));
        let keys = Keys { k, v, mask: key_mask }.slice(key_offsets.rows(sequence..sequence + 1));

        let flops = self.operands.flops(sequence..sequence + 1);
        // Dividing a head repeats work, so it is done only to occupy threads that would be idle.
        let threads = ((flops / layout.value_heads + self.flops_per_thread / 2) / self.flops_per_thread).max(1);
        let parts = if threads > 1 { layout.value_heads } else { self.tasks(flops) };

        let sums = state.as_deref_mut().map(Sums::of);
        let cut = |(sums, out), heads: usize| {
            let sums = Option::map(sums, |sums: Sums<'_>| sums.split(heads * layout.shape.head_len())).unzip();
            let out = HeadsMut::split_heads(out, heads * layout.queries_per_state());
            ((sums.0, out.0), (sums.1, out.1))
        };
        self.exec.split((0..layout.value_heads, 1), parts, (sums, out), &cut, &|exec, heads, (sums, out)| {
            let exec = Exec { threads, ..exec };
            match sums {
                Some(sums) => self.heads(exec, heads, (q, keys), sums, out),
                None => {
                    let mut scratch = Scratch::new(2 * heads.len() * layout.shape.head_len());
                    self.heads(exec, heads, (q, keys), Sums::zeros(&mut scratch, keys.k.rows()), out);
                }
            }
        });
        if let Some(state) = state {
            state.tokens += keys.k.rows() as u64;
        }
    }

    /// A run of one sequence's value heads. `sums` and `out` are theirs alone.
    fn heads(
        &self,
        exec: Exec,
        heads: Range<usize>,
        (q, keys): (MatRef<'_>, Keys<'_>),
        mut sums: Sums<'_>,
        mut out: HeadsMut<'_>,
    ) {
        let (layout, rule) = (self.operands.layout, self.rule);
        let (shape @ StateShape { key_dim, value_dim }, group) = (layout.shape, layout.queries_per_state());
        let window = if heads.len() > 1 { WINDOW_TOKENS.next_multiple_of(rule.chunk) } else { usize::MAX };
        let turns = |tokens: usize| {
            let windows = (0..tokens).step_by(window).map(move |start| start..start + window.min(tokens - start));
            windows.flat_map(|rows| (0..heads.len()).map(move |index| (index, rows.clone())))
        };
        let columns = |index: usize, width: usize| index * width..(index + 1) * width;
        let key_head = |index: usize| (heads.start + index) / (layout.value_heads / layout.key_heads);
        let q_of = |index, rows| q.slice_cols(columns(key_head(index), group * key_dim)).slice_rows(rows);
        let keys_of = |index, rows| {
            let (k, v) = (columns(key_head(index), key_dim), columns(heads.start + index, value_dim));
            Keys { k: keys.k.slice_cols(k), v: keys.v.slice_cols(v), ..keys }.slice(rows)
        };

        let head = Head { exec, rule, shape };
        if self.bidirectional {
            for (index, rows) in turns(keys.k.rows()) {
                head.update(keys_of(index, rows.clone()), sums.head(shape, index, rows.start));
            }
        }
        for (index, rows) in turns(q.rows()) {
            let out = out.slice_tokens(rows.clone()).split_heads(index * group).1.split_heads(group).0;
            let (q, sums) = (q_of(index, rows.clone()), sums.head(shape, index, rows.start));
            if self.bidirectional { head.query(q, &sums, out) } else { head.scan(q, keys_of(index, rows), sums, out) }
        }
    }
}
