//! Multi-head latent attention (DeepSeek-AI, 2024): every head's keys and values are projections of one latent.
//!
//! They are never made. A query goes through the transpose of its keys' projection instead, attends to the latents
//! themselves, and its result goes through the values' projection. So a token's cache is one latent for all heads.

use linattn_kernels::{MatMut, MatRef};

use super::{Indexer, flops_of};
use crate::{
    Linear, Norm,
    exec::{Exec, Scratch, cut_into},
    nn::{
        Input, Pointwise, Residual, Rope, Sequences,
        project::{Projection, plain, project_each},
        work,
    },
    ops::SoftmaxAttention,
};

/// Each head of q, and the cached key, start with a *direct* part, which no head projects and which may be rotated.
#[derive(Clone, Debug)]
pub(crate) struct LatentAttention {
    /// It has one key head: the direct part, and then the latent.
    pub operator: SoftmaxAttention,
    /// What comes before `q_proj`, if the queries have a latent too.
    pub q_down: Option<(Linear, Norm)>,
    pub q_proj: Linear,
    pub kv_proj: Linear,
    pub latent_norm: Norm,
    /// For each head: from the rest of its query to the latent.
    pub absorb: Vec<Linear>,
    /// For each head: from the latent to its values.
    pub expand: Vec<Linear>,
    pub rope: Option<Rope>,
    /// The output gate, with one value for each head.
    pub gate_proj: Option<Linear>,
    /// It reads the queries' latent. A sparse layer without one sees what the last indexer chose.
    pub indexer: Option<Indexer>,
    pub o_proj: Linear,
}

impl LatentAttention {
    pub fn direct_width(&self) -> usize {
        self.operator.head_dim - self.latent_norm.width()
    }

    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let (heads, width, direct) = (self.operator.query_heads, self.operator.head_dim, self.direct_width());
        let (rows, [mut q, mut key, gate]) = (sequences.rows(), project_each(exec, residual.input(), self.inputs()));
        if let Some((_, norm)) = &self.q_down {
            let q_latent = Input::normed(&q, Some(norm));
            self.indexer.iter().for_each(|indexer| indexer.forward(exec, residual.input(), q_latent, sequences));
            q = self.q_proj.apply(exec, q_latent);
        }
        exec.map_rows(&mut key, width, |_, key| {
            self.latent_norm.write(exec, None, MatMut::new(key, width).slice_cols(direct..width));
        });

        let mut q = each_head(exec, &self.absorb, &q, rows, width, &|_, q, absorbed, y| {
            let (mut y_direct, mut y_latent) = y.split_cols(direct);
            y_direct.copy_from(q.slice_cols(0..direct));
            y_latent.copy_from(absorbed);
        });
        if let Some(rope) = &self.rope {
            rope.apply(exec, sequences, width, [&mut q, &mut key]);
        }

        // mixed = softmax(scale · q·keyᵀ) · key, over the cached keys too
        let mixed = sequences.softmax_attention(exec, self.operator, [&q, &key, &key]);

        // out = expand(mixed) · sigmoid(gate)
        let out = each_head(exec, &self.expand, &mixed, rows, self.expand[0].outputs(), &|head, _, values, mut y| {
            for row in 0..y.rows() {
                let factor = if gate.is_empty() { 1.0 } else { gate[row * heads + head] };
                y.row(row).iter_mut().zip(values.row(row)).for_each(|(y, value)| *y = factor * value);
            }
        });
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 3] {
        let q = self.q_down.as_ref().map_or(&self.q_proj, |(down, _)| down);
        let gate = self.gate_proj.as_ref().map(|gate| Projection::Through(gate, Pointwise::SIGMOID));
        [plain(q), plain(&self.kv_proj), gate]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let q_up = self.q_down.as_ref().map(|_| &self.q_proj);
        let later = self.absorb.iter().chain(&self.expand).chain(q_up).chain([&self.o_proj]);
        let indexer = self.indexer.as_ref().map_or(0, Indexer::flops_per_token);
        flops_of(self.inputs()) + later.map(Linear::flops_per_row).sum::<usize>() + indexer
    }
}

/// Given a head's number, its input and its projection, it fills the head's output.
type Store<'a> = &'a (dyn Fn(usize, MatRef<'_>, MatRef<'_>, MatMut<'_>) + Sync);

/// Projects the last columns of each head of `x` with that head's own matrix. Each head of the result is `width` wide.
fn each_head(exec: Exec, matrices: &[Linear], x: &[f32], rows: usize, width: usize, store: Store<'_>) -> Scratch {
    let (heads, inputs) = (matrices.len(), matrices[0].inputs());
    let (x, mut y) = (MatRef::new(x, x.len() / rows), Scratch::new(rows * heads * width));
    let columns = (0..heads).map(|head| head * width..(head + 1) * width);
    let tasks = cut_into(columns, MatMut::new(&mut y, heads * width), MatMut::split_cols).enumerate();
    exec.for_work(work(rows, heads * matrices[0].flops_per_row())).for_each(tasks, |exec, (head, (_, y))| {
        let (own, mut read) = (x.cols() / heads, Scratch::new(rows * inputs));
        let x = x.slice_cols(head * own..(head + 1) * own);
        MatMut::new(&mut read, inputs).copy_from(x.slice_cols(own - inputs..own));
        store(head, x, MatRef::new(&matrices[head].apply(exec, &read), matrices[head].outputs()), y);
    });
    y
}
