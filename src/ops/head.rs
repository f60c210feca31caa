//! Runs one head of plain linear attention, on several threads if there are too few heads to go round.

use std::ops::Range;

use linattn_kernels::{HeadsMut, Keys, MatRef, PANEL, Rule, StateMut, StateRef, StateShape, even_runs, scratch_len};

use super::{AttentionState, schedule::Divide};
use crate::exec::{Exec, Scratch, cut_into};

/// The share of a scan's time that goes to updating the state, as measured by the kernel benches.
const UPDATE_SHARE: f32 = 0.4;

/// The most threads among which the tokens of a scan are divided. Any more would get next to none.
const MAX_STAGES: usize = 8;

/// The chunks of keys that each thread sums before the sums are added up.
const CHUNKS_PER_ROUND: usize = 8;

/// A run of a state's panels.
pub(super) struct Sums<'a> {
    sums: &'a mut [f32],
    residues: &'a mut [f32],
    tokens: u64,
    /// Floats per head.
    head_len: usize,
}

impl Divide for Sums<'_> {
    fn divide(self, heads: usize) -> (Self, Self) {
        let at = heads * self.head_len;
        self.split(at)
    }
}

impl<'a> Sums<'a> {
    pub fn of(state: &'a mut AttentionState) -> Self {
        Self {
            sums: &mut state.sums,
            residues: &mut state.residues,
            tokens: state.tokens,
            head_len: state.shape.head_len(),
        }
    }

    /// An empty state that will take `tokens` tokens, in the two halves of `scratch`.
    pub fn zeros(scratch: &'a mut [f32], shape: StateShape, tokens: usize) -> Self {
        let (sums, residues) = scratch.split_at_mut(scratch.len() / 2);
        sums.fill(0.0);
        if StateShape::is_compensated(tokens as u64) {
            residues.fill(0.0);
        }
        Self { sums, residues, tokens: 0, head_len: shape.head_len() }
    }

    fn split(self, at: usize) -> (Self, Self) {
        let (sums, residues) = (self.sums.split_at_mut(at), self.residues.split_at_mut(at));
        (Self { sums: sums.0, residues: residues.0, ..self }, Self { sums: sums.1, residues: residues.1, ..self })
    }

    /// One head, once `added` more tokens have gone into it.
    pub fn head(&mut self, index: usize, added: usize) -> Sums<'_> {
        let (at, tokens) = (index * self.head_len..(index + 1) * self.head_len, self.tokens + added as u64);
        Sums { sums: &mut self.sums[at.clone()], residues: &mut self.residues[at], tokens, ..*self }
    }

    fn with_shape(self, shape: StateShape) -> StateMut<'a> {
        StateMut { shape, sums: self.sums, residues: self.residues, tokens: self.tokens }
    }
}

/// The kernels' three operations, on `exec.threads` threads.
#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    pub exec: Exec<'a>,
    pub rule: Rule,
    pub shape: StateShape,
}

impl<'a> Head<'a> {
    /// Divided by chunks while there are enough of them, and then by value columns.
    pub fn update(self, mut keys: Keys<'_>, mut sums: Sums<'_>) {
        let (chunk, threads) = (self.rule.chunk, self.exec.threads);
        while threads > 1 && chunk > 1 && keys.k.rows() >= threads * chunk {
            let tokens = (keys.k.rows() / chunk).min(threads * CHUNKS_PER_ROUND) * chunk;
            self.update_by_chunks(keys.slice(0..tokens), sums.head(0, 0));
            (keys, sums.tokens) = (keys.slice(tokens..keys.k.rows()), sums.tokens + tokens as u64);
        }
        let cut = |sums, columns| self.split_columns(sums, columns);
        self.exec.for_each_run(self.strips(threads), sums, cut, |exec, columns, sums| {
            let (strip, keys) = self.strip(exec, keys, columns);
            exec.kernels.update(self.rule, keys, sums.with_shape(strip.shape), &mut strip.scratch(keys.k));
        });
    }

    /// Threads sum whole chunks apart. Those sums are then added in order, as one thread would have added them.
    fn update_by_chunks(self, keys: Keys<'_>, sums: Sums<'_>) {
        let (Self { exec, rule, shape }, len) = (self, self.shape.head_len());
        let mut terms = Scratch::new(keys.k.rows() / rule.chunk * len);
        exec.for_each(terms.chunks_mut(len).enumerate(), |exec, (index, terms)| {
            let (keys, mut unused) = (keys.slice(index * rule.chunk..(index + 1) * rule.chunk), Scratch::new(len));
            terms.fill(0.0);
            let state = StateMut { shape, sums: terms, residues: &mut unused, tokens: 0 };
            exec.kernels.update(rule, keys, state, &mut self.scratch(keys.k));
        });
        let cut = |sums, columns| self.split_columns(sums, columns);
        exec.for_each_run(self.strips(exec.threads), sums, cut, |exec, columns, sums| {
            let strip = StateShape { value_dim: columns.len(), ..shape };
            let mut sums = Sums { head_len: strip.head_len(), ..sums };
            for (index, terms) in terms.chunks(len).enumerate() {
                let terms = &terms[columns.start / PANEL * shape.panel_len()..][..strip.head_len()];
                exec.kernels.add_chunk(terms, sums.head(0, index * rule.chunk).with_shape(strip));
            }
        });
    }

    /// Divided by tokens.
    pub fn query(self, q: MatRef<'_>, sums: &Sums<'_>, out: HeadsMut<'_>) {
        let (Self { exec, rule, shape }, sums) = (self, &*sums.sums);
        exec.for_each_run(
            even_runs(q.rows(), exec.threads, rule.chunk),
            out,
            HeadsMut::split_tokens,
            |_, rows, out| {
                exec.kernels.query(rule, q.slice_rows(rows), StateRef { shape, sums }, out, &mut self.scratch(q));
            },
        );
    }

    /// Divided by value columns and by tokens. Columns repeat the feature maps and the scores, and
    /// tokens repeat the update, which costs less for the first two threads.
    pub fn scan(self, q: MatRef<'_>, keys: Keys<'_>, sums: Sums<'_>, out: HeadsMut<'_>) {
        let strips = if self.can_divide(q) { self.exec.threads / 2 } else { self.exec.threads };
        let cut = |(sums, out), columns| {
            let (sums, out) = (self.split_columns(sums, columns), HeadsMut::split_width(out, columns));
            ((sums.0, out.0), (sums.1, out.1))
        };
        self.exec.for_each_run(self.strips(strips), (sums, out), cut, |exec, columns, (sums, out)| {
            let (strip, keys) = self.strip(exec, keys, columns);
            strip.scan_in_stages(q, keys, Sums { head_len: strip.shape.head_len(), ..sums }, out);
        });
    }

    /// Each thread scans a run of the tokens on a copy of the state, or the last run on the state itself. It first adds
    /// the keys before its run, which is quicker than scanning them, so later runs are shorter.
    fn scan_in_stages(self, q: MatRef<'_>, keys: Keys<'_>, mut sums: Sums<'_>, out: HeadsMut<'_>) {
        let Self { exec, rule, shape } = self;
        if exec.threads == 1 || !self.can_divide(q) {
            return exec.kernels.scan(rule, q, keys, sums.with_shape(shape), out, &mut self.scratch(q));
        }
        // With these starts, all stages end together.
        let (stages, reach) =
            (exec.threads.min(MAX_STAGES), |stage: usize| 1.0 - (1.0 - UPDATE_SHARE).powi(stage as i32));
        let start = |stage| match stage < stages {
            true => (q.rows() as f32 * reach(stage) / reach(stages)) as usize / rule.chunk * rule.chunk,
            false => q.rows(),
        };
        let mut copies = Scratch::new((stages - 1) * 2 * shape.head_len());
        for copy in copies.chunks_mut(2 * shape.head_len()) {
            copy[..shape.head_len()].copy_from_slice(sums.sums);
            copy[shape.head_len()..].copy_from_slice(sums.residues);
        }
        let Sums { tokens, head_len, .. } = sums;
        let copies = copies.chunks_mut(2 * head_len).map(|copy| copy.split_at_mut(head_len));
        let states = copies.map(|(sums, residues)| Sums { sums, residues, tokens, head_len }).chain([sums.head(0, 0)]);
        let runs = cut_into((0..stages).map(|stage| start(stage)..start(stage + 1)), out, HeadsMut::split_tokens);
        exec.for_each(runs.zip(states), |exec, ((rows, out), mut sums)| {
            let alone = Self { exec: exec.with_threads(1), ..self };
            alone.update(keys.slice(0..rows.start), sums.head(0, 0));
            alone.scan_in_stages(q.slice_rows(rows.clone()), keys.slice(rows.clone()), sums.head(0, rows.start), out);
        });
    }

    fn strips(self, parts: usize) -> impl Iterator<Item = Range<usize>> {
        even_runs(self.shape.value_dim, parts, PANEL)
    }

    fn can_divide(self, q: MatRef<'_>) -> bool {
        q.rows() >= 8 * self.rule.chunk
    }

    fn split_columns<'s>(self, sums: Sums<'s>, columns: usize) -> (Sums<'s>, Sums<'s>) {
        sums.split(columns.div_ceil(PANEL) * self.shape.panel_len())
    }

    /// The narrower head that some of the value columns make.
    fn strip<'k>(self, exec: Exec<'a>, keys: Keys<'k>, columns: Range<usize>) -> (Self, Keys<'k>) {
        let shape = StateShape { value_dim: columns.len(), ..self.shape };
        (Self { exec, shape, ..self }, Keys { v: keys.v.slice_cols(columns), ..keys })
    }

    fn scratch(self, tokens: MatRef<'_>) -> Scratch {
        Scratch::new(scratch_len(self.shape, self.rule.chunk.min(tokens.rows())))
    }
}
