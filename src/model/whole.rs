//! What a [`Model`] does with a block of tokens, and with a sequence of many blocks, from its input to its output.

use std::{marker::PhantomData, slice};

use super::{
    Model, Stack,
    schedule::{Blocks, Task, Widths},
};
use crate::{
    error::try_zeros,
    exec::{Exec, Scratch},
    nn::{Role, Sequences, Stream, ends::Token},
    ops::Offsets,
};

/// The most hidden values that are kept for one bidirectional sequence: 64 MB.
const KEPT_VALUES: usize = 1 << 24;

/// A model whose input is made of `T`.
pub(super) struct Whole<'a, T> {
    model: &'a Model,
    kept_values: usize,
    input: PhantomData<T>,
}

impl<'a, T: Token> Whole<'a, T> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, kept_values: KEPT_VALUES, input: PhantomData }
    }

    /// Each layer must see every key before any query. So pass N over the sequence takes it through the layers before
    /// N, and gives layer N its keys. Between passes, the hidden rows stay in the output if that has their shape, or
    /// else in a buffer. If they are too many for one, each pass computes them again from the input.
    fn run_bidirectional(&self, blocks: &Blocks<'_>, x: &[T], y: &mut [f32], mut stream: &mut Stream) {
        let (Model { stack, ends, .. }, widths) = (self.model, self.widths());
        let (width, layers, in_output) = (stack.width(), stack.blocks.len(), ends.ends_with_stack());
        let len = blocks.tokens * width;
        let mut kept = (!in_output && len <= self.kept_values).then(|| try_zeros::<f32>(len).ok()).flatten();
        for pass in 0..=layers {
            let first_layer = if in_output || kept.is_some() { pass.saturating_sub(1) } else { 0 };
            for (exec, rows) in blocks.iter() {
                let (x, y) = (&x[widths.input_of(rows.clone())], &mut y[widths.output_of(1, rows.clone())]);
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
                let prepared = (first_layer == 0).then(|| ends.before_stack(exec, x, &sequences)).flatten();
                for (layer, block) in stack.blocks.iter().enumerate().take(pass + 1).skip(first_layer) {
                    (sequences.layer, sequences.role) = (layer, if layer == pass { Role::Keys } else { Role::Queries });
                    block.forward(exec, (layer == 0).then(|| stack_input(&prepared, x)), hidden, &mut sequences);
                }
                if pass < layers {
                    continue;
                }
                stack.final_norm.iter().for_each(|norm| norm.apply_in_place(exec, hidden));
                sequences.streams.iter_mut().for_each(|streams| streams[0].tokens = rows.end as u64);
                if !in_output {
                    ends.after_stack(exec, &Scratch::copy_of(hidden), y, &mut sequences);
                }
            }
        }
    }
}

fn stack_input<'a, T: Token>(prepared: &'a Option<Scratch>, x: &'a [T]) -> &'a [f32] {
    prepared.as_deref().unwrap_or(bytemuck::cast_slice(x))
}

impl<T: Token> Task for Whole<'_, T> {
    type Value = T;

    fn stack(&self) -> &Stack {
        &self.model.stack
    }

    fn widths(&self) -> Widths {
        let config = self.model.config();
        Widths { input: config.input_width(), output: config.output_width(), per_sequence: config.is_pooled() }
    }

    fn run_block(&self, exec: Exec, x: &[T], y: &mut [f32], sequences: &mut Sequences) {
        let Model { stack, ends, .. } = self.model;
        let prepared = ends.before_stack(exec, x, sequences);
        let x = stack_input(&prepared, x);
        if ends.ends_with_stack() {
            return stack.forward(exec, Some(x), y, sequences);
        }
        let mut hidden = Scratch::new(x.len());
        stack.forward(exec, Some(x), &mut hidden, sequences);
        ends.after_stack(exec, &hidden, y, sequences);
    }

    fn run_long(&self, blocks: &Blocks<'_>, x: &[T], y: &mut [f32], stream: &mut Stream) {
        match self.model.stack.is_bidirectional() {
            true => self.run_bidirectional(blocks, x, y, stream),
            false => blocks.stream(self, x, y, stream),
        }
    }
}

#[cfg(test)]
mod tests {
    use linattn_kernels::Random;

    use super::*;
    use crate::{Batch, Config, Engine, model::schedule};

    #[test]
    fn hidden_rows_that_are_computed_again_have_the_same_bits() {
        let config = r#"{"model_type": "linattn", "format_version": 2, "d_model": 8, "n_heads": 2, "n_layers": 3,
            "block": {"mlp": "relu"}, "mode": "bidirectional", "positions": {"kind": "sinusoidal"}, "pooling": "mean"}"#;
        let model = Model::seeded(&Config::from_json(config).unwrap(), 0).unwrap();
        let (engine, x) =
            (Engine::builder().block_size(64).threads(1).build().unwrap(), Random::new(0).uniform(8000, 1.0));
        let (batch, task, mut y) = (Batch::new(&x, 1, 1000), Whole { kept_values: 0, ..Whole::new(&model) }, [0.0; 8]);
        engine.run(0, |exec| schedule::run(&task, exec, batch, None, &mut y)).unwrap();
        assert_eq!(model.forward(&engine, batch).unwrap(), y);
    }
}
