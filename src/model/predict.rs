//! What a language model does with one block of tokens, before and after its stack.

use std::borrow::BorrowMut;

use linattn_kernels::MatMut;

use super::{LanguageModel, Output, Stack, State, Task, Widths};
use crate::{
    Linear,
    exec::{Exec, Scratch},
    nn::Pass,
};

/// Logits that are computed at a time for a log-likelihood. For a block of tokens, they stay in the
/// second-level cache. The number is fixed, so that the bits do not depend on the threads.
const LOGITS_PER_TILE: usize = 512;

/// For [`Output::LastLogits`], it stops short of the head.
pub(super) struct Prediction<'a> {
    pub model: &'a LanguageModel,
    pub output: Output,
}

impl Task for Prediction<'_> {
    type Value = u32;

    fn stack(&self) -> &Stack {
        &self.model.stack
    }

    fn widths(&self) -> Widths {
        let output = match self.output {
            Output::Logits => self.model.vocab_size(),
            Output::LastLogits | Output::Hidden => self.model.d_model(),
            Output::LogLikelihoods => 1,
        };
        Widths { input: 1, output, per_sequence: self.output == Output::LastLogits }
    }

    fn run_block<S>(&self, exec: Exec, ids: &[u32], y: &mut [f32], pass: Pass<'_>, mut states: Option<&mut [S]>)
    where
        S: BorrowMut<State> + Send,
    {
        let (model, width) = (self.model, self.model.d_model());
        let mut hidden = Scratch::new(ids.len() * width);
        hidden.chunks_mut(width).zip(ids).for_each(|(row, &id)| model.embeddings.weight_row(id as usize, row));
        model.stack.run_block(exec, (None, &mut hidden), pass, states.as_deref_mut());
        match self.output {
            Output::Logits => model.head.write(exec, &hidden, y),
            Output::Hidden => y.copy_from_slice(&hidden),
            Output::LastLogits | Output::LogLikelihoods => {}
        }

        let rows_of = |sequence: usize| pass.keys.rows(sequence..sequence + 1);
        for sequence in 0..pass.sequences {
            let (rows, state) = (rows_of(sequence), states.as_mut().map(|states| states[sequence].borrow_mut()));
            let own = &mut hidden[rows.start * width..rows.end * width];
            if self.output == Output::LogLikelihoods && !own.is_empty() {
                // Each token is predicted from the row before it, and the first from the state.
                own.rotate_right(width);
                state.into_iter().for_each(|state| state.last_hidden.swap_with_slice(&mut own[..width]));
                continue;
            }
            let mut last = own.rchunks(width).next();
            if let Some(state) = state {
                last.inspect(|last| state.last_hidden.copy_from_slice(last));
                last = Some(&state.last_hidden);
            }
            if self.output == Output::LastLogits {
                y[sequence * width..][..width].copy_from_slice(last.expect("every stream has had a token"));
            }
        }

        if self.output == Output::LogLikelihoods && !ids.is_empty() {
            log_likelihoods(exec, &model.head, &hidden, ids, y);
            for (sequence, rows) in (0..pass.sequences).map(rows_of).enumerate().filter(|(_, rows)| !rows.is_empty()) {
                if states.as_ref().is_none_or(|states| states[sequence].borrow().tokens == rows.len() as u64) {
                    y[rows.start] = 0.0;
                }
            }
        }
    }
}

/// `y[t] = log_softmax(head(hidden[t]))[ids[t]]`.
fn log_likelihoods(exec: Exec, head: &Linear, hidden: &[f32], ids: &[u32], y: &mut [f32]) {
    let (width, tiles) = (head.inputs(), head.outputs().div_ceil(LOGITS_PER_TILE));
    exec.slice_blocks(y, 1, head.flops_per_row(), |exec, rows, y| {
        let (hidden, ids) = (&hidden[rows.start * width..rows.end * width], &ids[rows]);
        // For each token and tile: the log-sum-exp of the logits, and the token's own if it is there.
        let mut scratch = Scratch::new(2 * ids.len() * tiles);
        let (totals, picked) = scratch.split_at_mut(ids.len() * tiles);
        let parts = exec.threads_for(Stack::work(ids.len(), head.flops_per_row()));
        let columns = (MatMut::new(totals, tiles), MatMut::new(picked, tiles));
        exec.split((0..tiles, 1), parts, columns, &split_both, &|exec, tiles, (mut totals, mut picked)| {
            let mut logits = Scratch::new(ids.len() * LOGITS_PER_TILE.min(head.outputs()));
            for (column, tile) in tiles.enumerate() {
                let outputs = tile * LOGITS_PER_TILE..head.outputs().min((tile + 1) * LOGITS_PER_TILE);
                let logits = &mut logits[..ids.len() * outputs.len()];
                head.write_outputs(exec, hidden, outputs.clone(), logits);
                for (row, (logits, &id)) in logits.chunks(outputs.len()).zip(ids).enumerate() {
                    totals.row(row)[column] = exec.kernels.log_sum_exp(logits);
                    if outputs.contains(&(id as usize)) {
                        picked.row(row)[column] = logits[id as usize - outputs.start];
                    }
                }
            }
        });
        for (((y, &id), totals), picked) in y.iter_mut().zip(ids).zip(totals.chunks(tiles)).zip(picked.chunks(tiles)) {
            *y = picked[id as usize / LOGITS_PER_TILE] - exec.kernels.log_sum_exp(totals);
        }
    });
}

type Pair<'a> = (MatMut<'a>, MatMut<'a>);

fn split_both((a, b): Pair<'_>, at: usize) -> (Pair<'_>, Pair<'_>) {
    let (a, b) = (a.split_cols(at), b.split_cols(at));
    ((a.0, b.0), (a.1, b.1))
}
