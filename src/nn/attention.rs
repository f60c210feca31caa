use super::{Linear, Norm};
use crate::{
    AttentionState, LinearAttention,
    attention::{HeadLayout, Offsets, Operands, Rows},
    exec::{Exec, Scratch},
};

/// Multi-head attention with its four projections, which are all square.
#[derive(Clone, Debug)]
pub(crate) struct AttentionLayer {
    pub operator: LinearAttention,
    pub layout: HeadLayout,
    pub q: Linear,
    pub k: Linear,
    pub v: Linear,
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
    pub fn width(&self) -> usize {
        self.q.inputs()
    }

    /// What the output projection takes, for `norm(x)`. It is empty if the pass has no queries.
    pub fn attend<S: Send>(
        &self,
        exec: Exec,
        (norm, x): (Option<&Norm>, &[f32]),
        pass: Pass<'_>,
        states: Option<&mut [S]>,
        pick: &(impl Fn(&mut S) -> &mut AttentionState + Sync),
    ) -> Scratch {
        let width = self.width();
        let [query_len, key_len] = [pass.queries, pass.keys].map(|rows| rows.rows(0..pass.sequences).len() * width);
        let mut attended = Scratch::new(query_len);
        let mut projected = Scratch::new(query_len + 2 * key_len);
        let (q, keys) = projected.split_at_mut(query_len);
        let (k, v) = keys.split_at_mut(key_len);

        let cut = |outputs, rows| cut_each(outputs, rows * width);
        exec.row_blocks(x.len() / width, 3 * self.q.flops_per_row(), [&mut *q, k, v], cut, |exec, rows, outputs| {
            let x = &x[rows.start * width..rows.end * width];
            let normed = norm.map(|norm| norm.to_scratch(exec, x));
            for (linear, output) in [&self.q, &self.k, &self.v].into_iter().zip(outputs) {
                if !output.is_empty() {
                    linear.write(exec, normed.as_deref().unwrap_or(x), output);
                }
            }
        });

        let operands = Operands {
            q: Rows::dense(q, self.layout.key_heads, self.layout.shape.key_dim),
            k: Rows::dense(k, self.layout.key_heads, self.layout.shape.key_dim),
            v: Rows::dense(v, self.layout.key_heads, self.layout.shape.key_dim),
            key_mask: None,
            layout: self.layout,
            sequences: pass.sequences,
            query_offsets: pass.queries,
            key_offsets: pass.keys,
        };
        self.operator.run(exec, operands, states, pick, &mut attended);
        attended
    }
}

type Outputs<'a> = [&'a mut [f32]; 3];

/// Splits each slice at `at`. An empty one gives two empty ones.
fn cut_each(outputs: Outputs<'_>, at: usize) -> (Outputs<'_>, Outputs<'_>) {
    let [q, k, v] = outputs.map(|output| output.split_at_mut(at.min(output.len())));
    ([q.0, k.0, v.0], [q.1, k.1, v.1])
}
