//! A bidirectional sequence that spans blocks of tokens.

use std::{ops::Range, slice};

use super::forward::Pass;
use crate::{
    error::try_zeros,
    exec::{Exec, Scratch},
    nn::{Role, Sequences, Stream, ends::Tokens},
    ops::Offsets,
};

/// The most hidden values that are kept for one sequence: 64 MB, or few enough for the tests to pass it.
const KEPT_VALUES: usize = if cfg!(test) { 1 << 12 } else { 1 << 24 };

impl Pass<'_> {
    /// Each block must see every key before any query. So sweep N over the sequence takes it through the blocks before
    /// N, and gives block N its keys. Between sweeps, the hidden rows stay in the output if that has their shape, or
    /// else in a buffer. If they are too many for one, each sweep computes them again from the input.
    ///
    /// `runs` divides the tokens for one sweep, and gives each run its threads.
    pub fn run_bidirectional<'e, I: Iterator<Item = (Exec<'e>, Range<usize>)>>(
        self,
        runs: impl Fn() -> I,
        x: Tokens<'_>,
        y: &mut [f32],
        mut stream: &mut Stream,
    ) {
        let network = self.network;
        let (width, blocks, in_output) = (network.width(), network.blocks.len(), network.output.ends_with_norm());
        let len = x.len() / network.input.width() * width;
        let mut kept = (!in_output && len <= KEPT_VALUES).then(|| try_zeros::<f32>(len).ok()).flatten();
        for sweep in 0..=blocks {
            let first_block = if in_output || kept.is_some() { sweep.saturating_sub(1) } else { 0 };
            for (exec, rows) in runs() {
                let (x, y) = (x.rows(rows.clone(), network.input.width()), &mut y[self.result_of(1, rows.clone())]);
                let mut room = Scratch::default();
                let mut scratch;
                let hidden = match &mut kept {
                    Some(kept) => &mut kept[rows.start * width..rows.end * width],
                    None if in_output => &mut *y,
                    None => {
                        scratch = Scratch::new(rows.len() * width);
                        &mut scratch[..]
                    }
                };
                stream.tokens = rows.start as u64;
                let mut sequences = Sequences::new(1, Offsets::Even(rows.len()), Some(slice::from_mut(&mut stream)));
                let mut input = (first_block == 0).then(|| network.input.forward(exec, x, &sequences, &mut room));
                for (index, block) in network.blocks.iter().enumerate().take(sweep + 1) {
                    sequences.role = if index == sweep { Role::Keys } else { Role::Queries };
                    for branch in &block.branches {
                        if index >= first_block {
                            branch.forward(exec, input.take(), hidden, &mut sequences);
                        }
                        sequences.layer += 1;
                    }
                }
                if sweep == blocks {
                    self.end_layers(exec, hidden, &mut sequences);
                    if !in_output {
                        self.read_out(exec, x, &mut Scratch::copy_of(hidden), y, &mut sequences);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use linattn_kernels::Random;

    use crate::{Batch, Config, Engine, Model};

    #[test]
    fn hidden_rows_that_are_computed_again_have_the_same_bits() {
        let config = r#"{"model_type": "linattn", "format_version": 2, "d_model": 8, "n_heads": 2, "n_layers": 3,
            "block": {"mlp": "relu"}, "mode": "bidirectional", "positions": {"kind": "sinusoidal"}, "pooling": "mean"}"#;
        let (model, x) =
            (Model::seeded(&Config::from_json(config).unwrap(), 0).unwrap(), Random::new(0).uniform(8000, 1.0));
        assert!(x.len() > super::KEPT_VALUES);
        let [whole, in_blocks] = [1000, 64].map(|block| {
            let engine = Engine::builder().block_size(block).threads(1).build().unwrap();
            model.forward(&engine, Batch::new(&x, 1, 1000)).unwrap()
        });
        assert_eq!(whole, in_blocks);
    }
}
