//! The attention layer of every architecture: branches, an operator, and an output projection.

use linattn_kernels::{Buffer, MatMut, MatRef};

use super::{
    Branch, Convolution, LayerState, Linear, Memory, Norm,
    branches::{Branches, Each},
    norm::FLOPS_PER_VALUE,
};
use crate::{
    AttentionState, GatedAttention, LinearAttention,
    attention::{GateRows, HeadLayout, Offsets, Operands, Rows},
    exec::{Exec, Scratch},
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operator {
    Linear(LinearAttention),
    Gated(GatedAttention),
}

/// Multi-head attention: `o(head_norm(operator(q, k, v, decay, beta)) · output_gate)`.
#[derive(Clone, Debug)]
pub(crate) struct AttentionLayer {
    pub operator: Operator,
    pub layout: HeadLayout,
    pub q: Branch,
    pub k: Branch,
    pub v: Branch,
    /// For a gated operator: the log of the decay, per value head or per key channel of each.
    pub decay: Option<Branch>,
    /// For a gated operator: the delta rule's rate, per value head.
    pub beta: Option<Branch>,
    /// As wide as one head.
    pub head_norm: Option<Norm>,
    pub output_gate: Option<Branch>,
    pub o: Linear,
}

/// How the rows of a block divide into sequences, and what they serve as.
///
/// A bidirectional sequence that spans blocks goes through once as keys, and then as queries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pass<'a> {
    pub sequences: usize,
    pub queries: Offsets<'a>,
    pub keys: Offsets<'a>,
}

impl<'a> Pass<'a> {
    pub fn both(sequences: usize, offsets: Offsets<'a>) -> Self {
        Self { sequences, queries: offsets, keys: offsets }
    }

    pub fn one(queries: usize, keys: usize) -> Self {
        Self { sequences: 1, queries: Offsets::Even(queries), keys: Offsets::Even(keys) }
    }
}

impl AttentionLayer {
    /// A layer with no gates and no norm.
    pub fn new(operator: Operator, layout: HeadLayout, [q, k, v]: [Branch; 3], o: Linear) -> Self {
        Self { operator, layout, q, k, v, decay: None, beta: None, head_norm: None, output_gate: None, o }
    }

    pub fn width(&self) -> usize {
        self.o.outputs()
    }

    pub fn branches(&self) -> Each<Option<&Branch>> {
        let Self { q, k, v, decay, beta, output_gate, .. } = self;
        [Some(q), Some(k), Some(v), decay.as_ref(), beta.as_ref(), output_gate.as_ref()]
    }

    /// Without the output projection.
    pub fn flops_per_token(&self) -> usize {
        // The delta rule also queries the state with the key.
        let recurrence = self.layout.flops(1, 1 + usize::from(self.beta.is_some()));
        self.branches().into_iter().flatten().map(Branch::flops_per_row).sum::<usize>() + recurrence
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub fn chunk(&self, exec: Exec) -> usize {
        match &self.operator {
            Operator::Linear(operator) => operator.chunk(exec),
            Operator::Gated(operator) => operator.chunk(exec),
        }
    }

    pub fn zero_state(&self) -> LayerState {
        let memory = match self.operator {
            Operator::Linear(_) => Memory::Linear(AttentionState::zeros(self.layout.value_heads, self.layout.shape)),
            Operator::Gated(_) => Memory::Gated(Buffer::zeros(self.layout.state_dims().iter().product())),
        };
        LayerState { memory, history: vec![0.0; self.history_len()] }
    }

    /// The number of floats in the plain form of a state.
    pub fn state_len(&self) -> usize {
        let dims = self.layout.state_dims();
        let memory: usize = match self.operator {
            Operator::Linear(_) => AttentionState::plain_shape(dims).iter().product(),
            Operator::Gated(_) => dims.iter().product(),
        };
        memory + self.history_len()
    }

    fn history_len(&self) -> usize {
        self.branches().into_iter().flatten().filter_map(Branch::convolution).map(Convolution::history_len).sum()
    }

    /// What the output projection takes, for `norm(x)`. It is empty if the pass has no queries.
    pub fn attend<S: Send>(
        &self,
        exec: Exec,
        (norm, x): (Option<&Norm>, &[f32]),
        pass: Pass<'_>,
        mut states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut LayerState + Sync),
    ) -> Scratch {
        let [queries, keys] = [pass.queries, pass.keys].map(|rows| rows.rows(0..pass.sequences).len());
        let mut branches = self.branches();
        for (branch, rows) in branches.iter_mut().zip([queries, keys, keys, keys, keys, queries]) {
            branch.take_if(|_| rows == 0);
        }
        let branches = Branches { branches, rows: x.len() / self.width(), pass };

        let mut attended = Scratch::new(queries * self.o.inputs());
        let mut scratch = Scratch::new(branches.scratch_len());
        let histories = states.as_deref_mut().map(|states| states.iter_mut().map(|state| &mut pick(state).history[..]));
        let [q, k, v, decay, beta, gate] = branches.run(exec, (norm, x), histories, &mut scratch);
        self.operate(exec, [q, k, v, decay, beta], pass, states, pick, &mut attended);
        if self.head_norm.is_some() || self.output_gate.is_some() {
            self.norm_and_gate(exec, gate, &mut attended);
        }
        attended
    }

    fn operate<S: Send>(
        &self,
        exec: Exec,
        [q, k, v, decay, beta]: [&[f32]; 5],
        pass: Pass<'_>,
        states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut LayerState + Sync),
        out: &mut [f32],
    ) {
        let layout @ HeadLayout { query_heads, key_heads, value_heads, shape } = self.layout;
        let operands = Operands {
            q: Rows::dense(q, query_heads, shape.key_dim),
            k: Rows::dense(k, key_heads, shape.key_dim),
            v: Rows::dense(v, value_heads, shape.value_dim),
            key_mask: None,
            layout,
            sequences: pass.sequences,
            query_offsets: pass.queries,
            key_offsets: pass.keys,
        };
        match &self.operator {
            Operator::Linear(operator) => operator.run(exec, operands, states, &|state| pick(state).linear(), out),
            Operator::Gated(operator) => {
                let [decay, beta] = [(&self.decay, decay), (&self.beta, beta)].map(|(branch, values)| {
                    branch.as_ref().map(|branch| Rows::dense(values, value_heads, branch.outputs() / value_heads))
                });
                operator.run(exec, operands, GateRows { decay, beta }, states, &|state| pick(state).gated(), out);
            }
        }
    }

    fn norm_and_gate(&self, exec: Exec, gate: &[f32], attended: &mut [f32]) {
        let width = self.o.inputs();
        exec.slice_blocks(attended, width, width * FLOPS_PER_VALUE, |exec, rows, attended| {
            if let Some(norm) = &self.head_norm {
                norm.apply(exec, None, attended);
            }
            if self.output_gate.is_some() {
                exec.kernels.multiply(MatMut::new(attended, width), MatRef::new(gate, width).slice_rows(rows));
            }
        });
    }
}
