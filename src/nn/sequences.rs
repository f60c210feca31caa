//! The sequences in a block of tokens, as one layer sees them, and the operators that run along them.

use std::{array, ops::Range};

use linattn_kernels::{MatMut, MatRef};
use smallvec::SmallVec;

use super::{Activations, LayerState, Linear, Stream};
use crate::{
    GatedAttention, LinearAttention,
    exec::{Exec, FLOPS_PER_VALUE, Scratch, cut_into, runs_of_work},
    ops::{Divide, Finish, GateRows, HeadLayout, Offsets, Operands, Plan, Rows, Selection, SoftmaxAttention, Sparsity},
};

/// What the tokens of a block serve as. A bidirectional sequence that spans blocks goes through a layer twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Both,
    Keys,
    Queries,
}

/// The rows of a block lie sequence after sequence, without padding. Any sequence may be empty.
pub(crate) struct Sequences<'a, 's> {
    pub count: usize,
    pub offsets: Offsets<'a>,
    /// One for each sequence. Without them, each starts from nothing and leaves nothing.
    pub streams: Option<&'a mut [&'s mut Stream]>,
    /// The branch that is running, counted through all the blocks.
    pub layer: usize,
    pub role: Role,
    /// The first layer's values, which RWKV-7's later layers blend into theirs.
    pub first_values: Option<Scratch>,
    /// The residual stream before the first of two branches that share it, until the second has run.
    pub(super) shared_input: Option<Scratch>,
    /// Those of the last rotary embedding, which the next layer's is likely to equal.
    pub(super) angles: Option<Angles>,
    /// The tokens themselves, in a model with several residual streams. A layer of n-grams reads them.
    pub ids: Option<Scratch<u32>>,
    /// What the last indexer chose. The softmax layers after it see only that.
    chosen: Option<(Sparsity, Scratch<u32>)>,
}

/// The cosines and sines of a block's tokens, and the rotary embedding that they are for.
pub(super) struct Angles {
    pub frequencies: Scratch,
    pub magnitude: f32,
    pub table: Scratch,
}

/// The inputs of gated attention, each with a row for every token.
pub(super) struct Gated<'a> {
    pub operator: GatedAttention,
    pub layout: HeadLayout,
    pub qkv: [&'a [f32]; 3],
    /// In log space, with a value for each value head or for each key channel of one.
    pub decay: Option<&'a [f32]>,
    pub beta: Option<&'a [f32]>,
    /// a and b, for the transition `exp(decay) + b ⊗ a`.
    pub rank_one: Option<[&'a [f32]; 2]>,
}

impl<'a> Gated<'a> {
    /// Without any gate.
    pub fn new(operator: GatedAttention, layout: HeadLayout, qkv: [&'a [f32]; 3]) -> Self {
        Self { operator, layout, qkv, decay: None, beta: None, rank_one: None }
    }
}

/// One of the [`Sequences`].
pub(super) struct Sequence<'a> {
    pub rows: Range<usize>,
    /// That of its first row in the stream.
    pub position: u64,
    pub state: Option<&'a mut LayerState>,
}

impl Sequence<'_> {
    /// Its part of a block's values.
    pub fn of<'v>(&self, values: &'v [f32], width: usize) -> &'v [f32] {
        &values[self.rows.start * width..self.rows.end * width]
    }
}

/// The sequences from `first` on, as one task has them.
struct Share<'a, 's, const N: usize> {
    first: usize,
    streams: Option<&'a mut [&'s mut Stream]>,
    y: [Option<MatMut<'a>>; N],
}

impl<const N: usize> Share<'_, '_, N> {
    fn split(self, count: usize, offsets: Offsets<'_>) -> (Self, Self) {
        let Self { first, streams, mut y } = self;
        let rows = offsets.rows(first..first + count).len();
        let back = array::from_fn(|index| {
            let back;
            (y[index], back) = y[index].take().map(|y| y.split_rows(rows)).unzip();
            back
        });
        let streams = streams.divide(count);
        (Self { first, streams: streams.0, y }, Self { first: first + count, streams: streams.1, y: back })
    }
}

impl<'a, 's> Sequences<'a, 's> {
    pub fn new(count: usize, offsets: Offsets<'a>, streams: Option<&'a mut [&'s mut Stream]>) -> Self {
        Self {
            count,
            offsets,
            streams,
            layer: 0,
            role: Role::Both,
            first_values: None,
            shared_input: None,
            angles: None,
            ids: None,
            chosen: None,
        }
    }

    pub fn rows_of(&self, sequence: usize) -> Range<usize> {
        self.offsets.rows(sequence..sequence + 1)
    }

    pub fn rows(&self) -> usize {
        self.offsets.rows(0..self.count).len()
    }

    /// The position in its stream of a sequence's first row.
    pub fn position(&self, sequence: usize) -> u64 {
        self.streams.as_ref().map_or(0, |streams| streams[sequence].tokens)
    }

    /// Moves each stream's position past its rows.
    pub fn count_tokens(&mut self) {
        for (sequence, stream) in self.streams.iter_mut().flat_map(|all| all.iter_mut()).enumerate() {
            stream.tokens += self.offsets.rows(sequence..sequence + 1).len() as u64;
        }
    }

    /// Whether a draft block follows any of the streams. It needs the hidden row of every token.
    pub fn has_drafting_stream(&self) -> bool {
        self.streams.iter().flat_map(|all| all.iter()).any(|stream| stream.draft.is_some())
    }

    /// New results with rows of these `widths`, of which `run` fills each sequence's, with its share of the threads.
    /// `work(position, rows)` gives the FLOPs of a sequence.
    pub(super) fn map<const N: usize>(
        &mut self,
        exec: Exec,
        widths: [usize; N],
        work: &(dyn Fn(u64, usize) -> usize + Sync),
        run: &(dyn Fn(Exec, Sequence<'_>, [MatMut<'_>; N]) + Sync),
    ) -> [Scratch; N] {
        let work_of = |run: Range<usize>| {
            run.map(|sequence| work(self.position(sequence), self.rows_of(sequence).len()))
                .fold(0, usize::saturating_add)
        };
        let (total, offsets, layer) = (work_of(0..self.count), self.offsets, self.layer);
        let exec = exec.for_work(total);
        let runs: SmallVec<[_; 128]> = runs_of_work(self.count, exec.tasks_for(total), total, work_of).collect();

        let mut results = widths.map(|width| Scratch::new(self.rows() * width));
        let mut places = results.iter_mut().zip(widths).map(|(y, width)| MatMut::new(y, width));
        let all = Share { first: 0, streams: self.streams.as_deref_mut(), y: array::from_fn(|_| places.next()) };
        let cut = |share, count| Share::<N>::split(share, count, offsets);
        exec.for_each_run(runs.into_iter(), all, cut, |inner, sequences, share| {
            for (_, Share { first, streams, y }) in cut_into(sequences.map(|first| first..first + 1), share, cut) {
                let (rows, stream) = (offsets.rows(first..first + 1), streams.map(|streams| &mut *streams[0]));
                let position = stream.as_ref().map_or(0, |stream| stream.tokens);
                let exec = inner.with_threads(exec.for_share(work(position, rows.len()), total).threads);
                if !rows.is_empty() {
                    let state = stream.map(|stream| &mut stream.layers[layer]);
                    run(exec, Sequence { rows, position, state }, y.map(|y| y.expect("each result has a place")));
                }
            }
        });
        results
    }

    fn operands<'v>(&self, layout: HeadLayout, [q, k, v]: [&'v [f32]; 3]) -> Operands<'v>
    where
        'a: 'v,
    {
        let rows_unless = |role| if self.role == role { Offsets::Even(0) } else { self.offsets };
        Operands {
            q: Rows::dense(q, layout.query_heads, layout.shape.key_dim),
            k: Rows::dense(k, layout.key_heads, layout.shape.key_dim),
            v: Rows::dense(v, layout.value_heads, layout.shape.value_dim),
            key_mask: None,
            layout,
            sequences: self.count,
            query_offsets: rows_unless(Role::Keys),
            key_offsets: rows_unless(Role::Queries),
        }
    }

    pub(super) fn linear_attention(
        &mut self,
        exec: Exec,
        operator: LinearAttention,
        layout: HeadLayout,
        qkv: [&[f32]; 3],
    ) -> Scratch {
        self.note_recurrence(exec, qkv, move |exec, kept, qkv| {
            drop(kept.linear_attention(exec, operator, layout, qkv))
        });
        let (plan, layer) = (Plan::new(exec, self.operands(layout, qkv)), self.layer);
        let mut out = Scratch::new(qkv[0].len() / layout.query_width() * layout.output_width());
        operator.run(plan, self.streams.as_deref_mut(), &|stream| stream.layers[layer].linear(), &mut out);
        out
    }

    /// Each task applies `finish` to the whole heads that it has written, and leaves them ready for any `reader`.
    pub(super) fn gated_attention(
        &mut self,
        exec: Exec,
        inputs: Gated<'_>,
        reader: Option<&Linear>,
        finish: Finish<'_>,
    ) -> Activations {
        let (Gated { operator, layout, qkv, decay, beta, rank_one }, rows, layer) = (inputs, self.rows(), self.layer);
        let ([q, k, v], [a, b]) = (qkv, rank_one.unwrap_or_default());
        let noted = [q, k, v, decay.unwrap_or_default(), beta.unwrap_or_default(), a, b];
        self.note_recurrence(exec, noted, move |exec, kept, [q, k, v, decay, beta, a, b]| {
            let [decay, beta, a] = [decay, beta, a].map(|gate| Some(gate).filter(|gate| !gate.is_empty()));
            let inputs = Gated { operator, layout, qkv: [q, k, v], decay, beta, rank_one: a.map(|a| [a, b]) };
            kept.gated_attention(exec, inputs, None, &|_| {});
        });
        let gate = |values| Rows::dense(values, layout.value_heads, values.len() / rows / layout.value_heads);
        let gates =
            GateRows { decay: decay.map(gate), beta: beta.map(gate), rank_one: rank_one.map(|both| both.map(gate)) };
        // Heads that cannot be rounded one by one are left for the reader to round.
        let rounding = reader.and_then(|reader| reader.rounding(exec));
        let rounding = rounding.filter(|rounding| layout.shape.value_dim.is_multiple_of(rounding.granule()));
        let mut out = Activations::new(Scratch::new(rows * layout.output_width()), layout.output_width(), rounding);
        let (plan, streams) = (Plan::new(exec, self.operands(layout, qkv)), self.streams.as_deref_mut());
        operator.run(plan, gates, streams, &|stream| stream.layers[layer].matrices(), out.patch(), finish);
        out
    }

    /// Adds keys and values to the streams' caches, and attends to nothing.
    pub(super) fn cache_keys(&mut self, exec: Exec, operator: SoftmaxAttention, key_and_value: [&[f32]; 2]) {
        let width = operator.kv_width();
        self.map(exec, [], &|_, rows| rows * 2 * width * FLOPS_PER_VALUE, &|exec, sequence, []| {
            let own = key_and_value.map(|all| MatRef::new(sequence.of(all, width), width));
            sequence.state.into_iter().for_each(|state| state.cache().append(exec, sequence.position, own));
        });
    }

    /// Has `choose` fill each sequence's rows of a new [`Selection`].
    pub(super) fn select(
        &mut self,
        exec: Exec,
        sparsity: Sparsity,
        choose: &(dyn Fn(Exec, Sequence<'_>, &mut [u32]) + Sync),
    ) {
        let (mut groups, offsets, layer) =
            (Scratch::words(self.rows() * sparsity.top_groups), self.offsets, self.layer);
        let (mut streams, mut rest) = (self.streams.iter_mut().flat_map(|all| all.iter_mut()), &mut groups[..]);
        let tasks = (0..self.count).filter_map(|sequence| {
            let (rows, stream) = (offsets.rows(sequence..sequence + 1), streams.next());
            let own = rest.split_off_mut(..rows.len() * sparsity.top_groups).filter(|own| !own.is_empty())?;
            let position = stream.as_ref().map_or(0, |stream| stream.tokens);
            Some((Sequence { rows, position, state: stream.map(|stream| &mut stream.layers[layer]) }, own))
        });
        exec.for_each(tasks, |exec, (sequence, own)| choose(exec, sequence, own));
        self.chosen = Some((sparsity, groups));
    }

    pub(super) fn softmax_attention(
        &mut self,
        exec: Exec,
        operator: SoftmaxAttention,
        [q, k, v]: [&[f32]; 3],
    ) -> Scratch {
        let (wide, narrow, chosen) = (operator.query_width(), operator.kv_width(), self.chosen.take());
        let [out] =
            self.map(exec, [wide], &|position, rows| operator.work(position, rows), &|exec, sequence, [out]| {
                let qkv = [sequence.of(q, wide), sequence.of(k, narrow), sequence.of(v, narrow)];
                let (position, cache) = (sequence.position, sequence.state.map(LayerState::cache));
                let Some((sparsity, groups)) = &chosen else { return operator.run(exec, qkv, position, cache, out) };
                let selection = Selection { sparsity: *sparsity, groups }.rows(sequence.rows);
                operator.run_sparse(exec, qkv, selection, position, cache, out);
            });
        self.chosen = chosen;
        out
    }
}
