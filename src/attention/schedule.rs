//! Divides the operator among threads: by sequences, then heads, then value columns.
//!
//! No sum is ever divided, and chunks count from the start of a sequence, so the division does
//! not change a bit of the result.

use std::ops::Range;

use linattn_kernels::{HeadsMut, Keys, MatMut, MatRef, PANEL, Rule, StateMut, StateRef, StateShape, scratch_len};

use super::{AttentionState, LinearAttention, Mode, Operands};
use crate::exec::{Exec, MIN_TASK_FLOPS, Scratch};

/// Without scores to compute, a larger chunk costs nothing.
const BIDIRECTIONAL_CHUNK: usize = 64;

/// Spare tasks even out sequences of unequal length and cores of unequal speed.
const TASKS_PER_THREAD: usize = 8;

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

/// A run of a state's panels.
struct Sums<'a> {
    sums: &'a mut [f32],
    residues: &'a mut [f32],
    tokens: u64,
}

impl<'a> Sums<'a> {
    fn split(self, at: usize) -> (Self, Self) {
        let ((sums, later_sums), (residues, later_residues)) =
            (self.sums.split_at_mut(at), self.residues.split_at_mut(at));
        (Self { sums, residues, ..self }, Self { sums: later_sums, residues: later_residues, ..self })
    }

    fn reborrow(&mut self) -> Sums<'_> {
        Sums { sums: self.sums, residues: self.residues, tokens: self.tokens }
    }

    fn with_shape(self, shape: StateShape) -> StateMut<'a> {
        StateMut { shape, sums: self.sums, residues: self.residues, tokens: self.tokens }
    }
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
        let Operands { layout, .. } = self.operands;
        let StateShape { key_dim, value_dim } = layout.shape;
        let q = self.operands.q.slice_rows(self.operands.query_offsets.rows(sequence..sequence + 1));
        let keys = Keys { k: self.operands.k, v: self.operands.v, mask: self.operands.key_mask };
        let keys = keys.slice(self.operands.key_offsets.rows(sequence..sequence + 1));

        let flops = self.operands.flops(sequence..sequence + 1);
        // Dividing a head repeats work, so it is done only to occupy threads that would be idle.
        let threads = (flops / layout.value_heads + self.flops_per_thread / 2) / self.flops_per_thread;
        let head_exec = Exec { threads: threads.max(1), ..self.exec };
        let queries_per_state = layout.output_heads() / layout.value_heads;
        let sums = state.as_mut().map(|state| Sums {
            sums: &mut state.sums,
            residues: &mut state.residues,
            tokens: state.tokens,
        });

        let cut = |(sums, out), heads: usize| {
            let (front_sums, back_sums) =
                Option::map(sums, |sums: Sums<'_>| sums.split(heads * layout.shape.head_len())).unzip();
            let (front, back) = HeadsMut::split_heads(out, heads * queries_per_state);
            ((front_sums, front), (back_sums, back))
        };
        self.exec.split((0..layout.value_heads, 1), self.tasks(flops), (sums, out), &cut, &|_, heads, mut rest| {
            for head in heads {
                let (sums, out);
                ((sums, out), rest) = cut(rest, 1);
                let key_head = head / (layout.value_heads / layout.key_heads);
                let columns = |index: usize, width: usize| index * width..(index + 1) * width;
                let (k, v) =
                    (keys.k.slice_cols(columns(key_head, key_dim)), keys.v.slice_cols(columns(head, value_dim)));
                let q = q.slice_cols(columns(key_head, queries_per_state * key_dim));
                self.head(head_exec, q, Keys { k, v, ..keys }, sums, out);
            }
        });
        if let Some(state) = state {
            state.tokens += keys.k.rows() as u64;
        }
    }

    /// One head of state. Without `sums` it starts from zero, in scratch memory.
    fn head(&self, exec: Exec, q: MatRef<'_>, keys: Keys<'_>, sums: Option<Sums<'_>>, out: HeadsMut<'_>) {
        let (shape, rule) = (self.operands.layout.shape, self.rule);
        let Some(mut sums) = sums else {
            let mut scratch = Scratch::new(2 * shape.head_len());
            let (sums, residues) = scratch.split_at_mut(shape.head_len());
            sums.fill(0.0);
            if StateShape::is_compensated(keys.k.rows() as u64) {
                residues.fill(0.0);
            }
            return self.head(exec, q, keys, Some(Sums { sums, residues, tokens: 0 }), out);
        };
        let scratch = |shape, tokens: usize| Scratch::new(scratch_len(shape, rule.chunk.min(tokens)));
        let floats = |columns: usize| columns / PANEL * shape.panel_len();
        let strip = |columns: Range<usize>| {
            (StateShape { value_dim: columns.len(), ..shape }, Keys { v: keys.v.slice_cols(columns), ..keys })
        };
        let columns = (0..shape.value_dim, PANEL);

        if self.bidirectional {
            exec.split(
                columns,
                exec.threads,
                sums.reborrow(),
                &|sums, columns| sums.split(floats(columns)),
                &|_, columns, sums| {
                    let (shape, keys) = strip(columns);
                    exec.kernels.update(rule, keys, sums.with_shape(shape), &mut scratch(shape, keys.k.rows()));
                },
            );
            let state = StateRef { shape, sums: sums.sums };
            exec.split((0..q.rows(), rule.chunk), exec.threads, out, &HeadsMut::split_tokens, &|_, rows, out| {
                exec.kernels.query(rule, q.slice_rows(rows), state, out, &mut scratch(shape, q.rows()));
            });
        } else {
            let cut = |(sums, out), columns| {
                let ((front_sums, back_sums), (front, back)) =
                    (Sums::split(sums, floats(columns)), HeadsMut::split_width(out, columns));
                ((front_sums, front), (back_sums, back))
            };
            exec.split(columns, exec.threads, (sums, out), &cut, &|_, columns, (sums, out)| {
                let (shape, keys) = strip(columns);
                exec.kernels.scan(rule, q, keys, sums.with_shape(shape), out, &mut scratch(shape, q.rows()));
            });
        }
    }
}
