//! The sequences in a block of tokens, as one layer sees them, and the operators that run along them.

use std::ops::Range;

use super::{LayerState, Stream};
use crate::{
    GatedAttention, LinearAttention,
    exec::{Exec, Scratch},
    ops::{Divide, GateRows, HeadLayout, Offsets, Operands, Rows, SoftmaxAttention},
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

impl<'a, 's> Sequences<'a, 's> {
    pub fn new(count: usize, offsets: Offsets<'a>, streams: Option<&'a mut [&'s mut Stream]>) -> Self {
        Self { count, offsets, streams, layer: 0, role: Role::Both, first_values: None }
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

    /// A new result with rows of `width`, of which `run` fills each sequence's. It is about `flops` of work in all.
    pub(super) fn map(
        &mut self,
        exec: Exec,
        (width, flops): (usize, usize),
        run: impl Fn(Sequence<'_>, &mut [f32]) + Sync,
    ) -> Scratch {
        // Spare parts even out sequences of unequal length.
        const PARTS_PER_THREAD: usize = 4;
        let (offsets, layer, mut result) = (self.offsets, self.layer, Scratch::new(self.rows() * width));
        let parts = 1 + (exec.threads_for(flops) - 1) * PARTS_PER_THREAD;
        let cut = |(first, streams, y), count| {
            let streams = Option::<&mut [&mut Stream]>::divide(streams, count);
            let y = <[f32]>::split_at_mut(y, offsets.rows(first..first + count).len() * width);
            ((first, streams.0, y.0), (first + count, streams.1, y.1))
        };
        let all = (0, self.streams.as_deref_mut(), &mut result[..]);
        exec.split((0..self.count, 1), parts, all, &cut, &|_, sequences, (first, mut streams, mut y)| {
            for sequence in sequences {
                let (rows, own) = (offsets.rows(sequence..sequence + 1), sequence - first);
                let stream = streams.as_mut().map(|streams| &mut *streams[own]);
                let position = stream.as_ref().map_or(0, |stream| stream.tokens);
                let y = y.split_off_mut(..rows.len() * width).expect("the result has every row");
                if !rows.is_empty() {
                    run(Sequence { rows, position, state: stream.map(|stream| &mut stream.layers[layer]) }, y);
                }
            }
        });
        result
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
        (operator, layout): (LinearAttention, HeadLayout),
        qkv: [&[f32]; 3],
    ) -> Scratch {
        let (operands, layer) = (self.operands(layout, qkv), self.layer);
        let mut out = Scratch::new(qkv[0].len() / layout.query_width() * layout.output_width());
        operator.run(exec, operands, self.streams.as_deref_mut(), &|stream| stream.layers[layer].linear(), &mut out);
        out
    }

    /// `decay` is in log space, with a value for each value head or for each key channel of one.
    pub(super) fn gated_attention(
        &mut self,
        exec: Exec,
        (operator, layout): (GatedAttention, HeadLayout),
        qkv: [&[f32]; 3],
        decay: Option<&[f32]>,
        beta: Option<&[f32]>,
    ) -> Scratch {
        let [decay, beta] = [decay, beta].map(|gate| gate.map(|gate| self.gate(layout, gate)));
        self.run_gated(exec, (operator, layout), qkv, GateRows { decay, beta, rank_one: None })
    }

    /// Gated attention with the transition `exp(decay) + b ⊗ a`.
    pub(super) fn dplr_attention(
        &mut self,
        exec: Exec,
        (operator, layout): (GatedAttention, HeadLayout),
        qkv: [&[f32]; 3],
        decay: &[f32],
        a_and_b: [&[f32]; 2],
    ) -> Scratch {
        let rank_one = Some(a_and_b.map(|factor| self.gate(layout, factor)));
        let gates = GateRows { decay: Some(self.gate(layout, decay)), beta: None, rank_one };
        self.run_gated(exec, (operator, layout), qkv, gates)
    }

    fn gate<'v>(&self, layout: HeadLayout, values: &'v [f32]) -> Rows<'v> {
        Rows::dense(values, layout.value_heads, values.len() / self.rows() / layout.value_heads)
    }

    fn run_gated(
        &mut self,
        exec: Exec,
        (operator, layout): (GatedAttention, HeadLayout),
        qkv: [&[f32]; 3],
        gates: GateRows<'_>,
    ) -> Scratch {
        let (operands, layer, rows) = (self.operands(layout, qkv), self.layer, self.rows());
        let (streams, mut out) = (self.streams.as_deref_mut(), Scratch::new(rows * layout.output_width()));
        operator.run(exec, operands, gates, streams, &|stream| stream.layers[layer].matrices(), &mut out);
        out
    }

    pub(super) fn softmax_attention(
        &mut self,
        exec: Exec,
        operator: SoftmaxAttention,
        [q, k, v]: [&[f32]; 3],
    ) -> Scratch {
        let (wide, narrow) = (operator.query_width(), operator.kv_width());
        let work = |sequence| operator.work(self.position(sequence), self.rows_of(sequence).len());
        let flops = (0..self.count).map(work).fold(0, usize::saturating_add);
        self.map(exec, (wide, flops), |sequence, out| {
            let qkv = [sequence.of(q, wide), sequence.of(k, narrow), sequence.of(v, narrow)];
            operator.run(exec, qkv, sequence.position, sequence.state.map(LayerState::cache), out);
        })
    }
}
