//! Either kind of model, as the commands that take both see it.

use super::model_args::{ModelArgs, show_warnings};
use crate::{
    Batch, Engine, LanguageModel, Model, Output, Result, State,
    model::{ReferenceState, Stack},
};

/// Both take rows of floats. For a language model, a row is one checked token id, which an `f32`
/// holds exactly, and the output is logits.
pub(super) enum AnyModel {
    Plain(Box<Model>),
    Language(LanguageModel),
}

impl AnyModel {
    pub fn from_args(args: &ModelArgs) -> Result<Option<Self>> {
        let Some(path) = args.path()? else { return Ok(None) };
        let loader = args.loader();
        // If the config cannot be read, the loader says why, or finds a likelier cause.
        Ok(Some(match loader.is_language_model(&path) {
            Ok(true) => Self::Language(loader.load_language_model(path).inspect(show_warnings)?),
            _ => Self::Plain(loader.load(path)?.into()),
        }))
    }

    pub fn stack(&self) -> &Stack {
        match self {
            Self::Plain(model) => &model.stack,
            Self::Language(model) => &model.stack,
        }
    }

    pub fn vocab_size(&self) -> Option<usize> {
        if let Self::Language(model) = self { Some(model.vocab_size()) } else { None }
    }

    /// Of a row of input, and of a row of output.
    pub fn widths(&self) -> [usize; 2] {
        self.vocab_size().map_or([self.stack().width(); 2], |vocab_size| [1, vocab_size])
    }

    pub fn flops_per_token(&self) -> usize {
        match self {
            Self::Plain(model) => model.flops_per_token(),
            Self::Language(model) => model.flops_per_token(),
        }
    }

    /// Runs packed sequences, from `states` or else from their start.
    pub fn run(
        &self,
        engine: &Engine,
        (x, cu_seqlens): (&[f32], &[usize]),
        states: Option<&mut [State]>,
        y: &mut [f32],
    ) -> Result<()> {
        match (self, states) {
            (Self::Plain(model), None) => model.forward_into(engine, Batch::packed(x, cu_seqlens), y),
            (Self::Plain(model), Some(states)) => model.advance_into(engine, Batch::packed(x, cu_seqlens), states, y),
            (Self::Language(model), None) => {
                model.forward_into(engine, Batch::packed(&ids(x), cu_seqlens), Output::Logits, y)
            }
            (Self::Language(model), Some(states)) => {
                model.advance_into(engine, Batch::packed(&ids(x), cu_seqlens), Output::Logits, states, y)
            }
        }
    }

    /// Continues one sequence in `f64`.
    pub fn advance_reference(&self, x: &[f32], state: &mut ReferenceState) -> Result<Vec<f64>> {
        match self {
            Self::Plain(model) => model.advance_reference(x, state),
            Self::Language(model) => model.advance_reference(&ids(x), state),
        }
    }
}

fn ids(x: &[f32]) -> Vec<u32> {
    x.iter().map(|&id| id as u32).collect()
}
