//! The log-likelihoods of tokens, without holding all their logits.

use linattn_kernels::{Epilogue, MatMut, row_runs};

use crate::{
    Linear,
    exec::{Exec, Scratch},
    nn::{Input, work},
};

/// Logits that are computed at a time for a log-likelihood. For a block of tokens, they stay in the
/// second-level cache. The number is fixed, so that the bits do not depend on the threads.
const LOGITS_PER_TILE: usize = 512;

/// `y[t] = log_softmax(head(hidden[t]))[ids[t]]`.
pub(super) fn log_likelihoods(exec: Exec, head: &Linear, hidden: &[f32], ids: &[u32], y: &mut [f32]) {
    let (tokens, tiles) = (ids.len(), head.outputs().div_ceil(LOGITS_PER_TILE));
    let hidden = Input::from(hidden).prepare(exec, head.inputs(), head.rounding(exec));
    let hidden = Input::from(&hidden);

    // For each tile: the log-sum-exp of each token's logits, and then each token's own logit if it is there.
    let mut results = Scratch::new(tiles * 2 * tokens);
    exec.for_work(work(tokens, head.flops_per_row())).for_each(
        results.chunks_mut(2 * tokens).enumerate(),
        |exec, (tile, results)| {
            let outputs = tile * LOGITS_PER_TILE..head.outputs().min((tile + 1) * LOGITS_PER_TILE);
            for rows in row_runs(tokens, tokens.div_ceil(hidden.block_rows(exec))) {
                let mut logits = Scratch::new(rows.len() * outputs.len());
                let tile = MatMut::new(&mut logits, outputs.len());
                head.write_tile(
                    exec,
                    hidden.rows(rows.clone(), head.inputs()),
                    outputs.start,
                    Epilogue::default(),
                    tile,
                );
                for (token, logits) in rows.zip(logits.chunks(outputs.len())) {
                    results[token] = exec.kernels.log_sum_exp(logits);
                    if outputs.contains(&(ids[token] as usize)) {
                        results[tokens + token] = logits[ids[token] as usize - outputs.start];
                    }
                }
            }
        },
    );
    let mut totals = Scratch::new(tiles);
    for (token, (y, &id)) in y.iter_mut().zip(ids).enumerate() {
        totals.iter_mut().zip(results.chunks(2 * tokens)).for_each(|(total, results)| *total = results[token]);
        *y = results[(2 * (id as usize / LOGITS_PER_TILE) + 1) * tokens + token] - exec.kernels.log_sum_exp(&totals);
    }
}
