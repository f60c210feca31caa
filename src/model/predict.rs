//! What a language model does with one block of tokens, before and after its stack.

use linattn_kernels::{Epilogue, MatMut, MatRef};

use super::{
    LanguageModel, Output, Stack,
    schedule::{Task, Widths},
};
use crate::{
    Linear,
    exec::{Exec, Scratch},
    nn::{Input, Sequences, Target, work},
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

    fn run_block(&self, exec: Exec, ids: &[u32], y: &mut [f32], sequences: &mut Sequences) {
        let (model, width) = (self.model, self.model.d_model());
        let mut hidden = model.embeddings.look_up(exec, ids);
        scale(&mut hidden, model.adjustments.embedding_scale);
        model.adjustments.embedding_norm.iter().for_each(|norm| norm.apply_in_place(exec, &mut hidden));
        model.stack.forward(exec, None, &mut hidden, sequences);
        if self.output == Output::Hidden {
            y.copy_from_slice(&hidden);
        }
        scale(&mut hidden, model.adjustments.logit_scale);
        if self.output == Output::Logits {
            model.head.write(exec, &hidden, Target::Overwrite(y));
        }

        for sequence in 0..sequences.count {
            let rows = sequences.rows_of(sequence);
            let stream = sequences.streams.as_mut().map(|streams| &mut *streams[sequence]);
            let own = &mut hidden[rows.start * width..rows.end * width];
            if self.output == Output::LogLikelihoods && !own.is_empty() {
                // Each token is predicted from the row before it, and the first from the stream.
                own.rotate_right(width);
                stream.into_iter().for_each(|stream| stream.readout.swap_with_slice(&mut own[..width]));
                continue;
            }
            let mut last = own.rchunks(width).next();
            if let Some(stream) = stream {
                last.inspect(|last| stream.readout.copy_from_slice(last));
                last = Some(&stream.readout);
            }
            if self.output == Output::LastLogits {
                y[sequence * width..][..width].copy_from_slice(last.expect("every stream has had a token"));
            }
        }

        if self.output == Output::LogLikelihoods && !ids.is_empty() {
            log_likelihoods(exec, &model.head, &hidden, ids, y);
            for (sequence, rows) in (0..sequences.count).map(|sequence| sequences.rows_of(sequence)).enumerate() {
                // The streams have moved on by now.
                if !rows.is_empty() && sequences.position(sequence) <= rows.len() as u64 {
                    y[rows.start] = 0.0;
                }
            }
        }
    }
}

fn scale(values: &mut [f32], factor: f32) {
    if factor != 1.0 {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

/// `y[t] = log_softmax(head(hidden[t]))[ids[t]]`.
fn log_likelihoods(exec: Exec, head: &Linear, hidden: &[f32], ids: &[u32], y: &mut [f32]) {
    let (tokens, tiles) = (ids.len(), head.outputs().div_ceil(LOGITS_PER_TILE));
    let hidden = Input::new(exec, MatRef::new(hidden, head.inputs()), [head]);
    let block = tokens.div_ceil(tokens.div_ceil(hidden.block_rows(exec)));

    // For each tile: the log-sum-exp of each token's logits, and then each token's own logit if it is there.
    let mut results = Scratch::new(tiles * 2 * tokens);
    let workers = exec.threads_for(work(tokens, head.flops_per_row()));
    exec.share(workers, results.chunks_mut(2 * tokens).enumerate(), |exec, (tile, results)| {
        let outputs = tile * LOGITS_PER_TILE..head.outputs().min((tile + 1) * LOGITS_PER_TILE);
        for rows in (0..tokens).step_by(block).map(|start| start..tokens.min(start + block)) {
            let mut logits = Scratch::new(rows.len() * outputs.len());
            let tile = MatMut::new(&mut logits, outputs.len());
            head.write_tile(exec, (&hidden, rows.clone()), outputs.start, Epilogue::default(), tile);
            for (token, logits) in rows.zip(logits.chunks(outputs.len())) {
                results[token] = exec.kernels.log_sum_exp(logits);
                if outputs.contains(&(ids[token] as usize)) {
                    results[tokens + token] = logits[ids[token] as usize - outputs.start];
                }
            }
        }
    });
    let mut totals = Scratch::new(tiles);
    for (token, (y, &id)) in y.iter_mut().zip(ids).enumerate() {
        totals.iter_mut().zip(results.chunks(2 * tokens)).for_each(|(total, results)| *total = results[token]);
        *y = results[(2 * (id as usize / LOGITS_PER_TILE) + 1) * tokens + token] - exec.kernels.log_sum_exp(&totals);
    }
}
