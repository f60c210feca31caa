//! Either kind of model, as the commands that take both see it.

use super::model_args::{ModelArgs, show_warnings};
use crate::{
    Batch, Engine, LanguageModel, Model, Output, Result, State,
    model::{Network, ReferenceState},
};

/// Both take rows of floats. For a model with a vocabulary, a row is one checked token id, which an `f32`
/// holds exactly. A language model's output is logits.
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

    pub fn stack(&self) -> &Network {
        match self {
            Self::Plain(model) => &model.stack,
            Self::Language(model) => &model.stack,
        }
    }

    pub fn vocab_size(&self) -> Option<usize> {
        match self {
            Self::Plain(model) => model.config().vocab_size(),
            Self::Language(model) => Some(model.vocab_size()),
        }
    }

    /// Whether the output has a row for each sequence, and not for each token.
    pub fn is_pooled(&self) -> bool {
        matches!(self, Self::Plain(model) if model.config().is_pooled())
    }

    /// Of a row of input, and of a row of output.
    pub fn widths(&self) -> [usize; 2] {
        match self {
            Self::Plain(model) => [model.config().input_width(), model.config().output_width()],
            Self::Language(model) => [1, model.vocab_size()],
        }
    }

    pub fn flops_per_token(&self) -> usize {
        match self {
            Self::Plain(model) => model.flops_per_token(),
            Self::Language(model) => model.flops_per_token(),
        }
    }

    /// Runs packed sequences, from `states` or else from their start. Pooled rows go to the front of `y`.
    pub fn run(
        &self,
        engine: &Engine,
        (x, cu_seqlens): (&[f32], &[usize]),
        states: Option<&mut [State]>,
        y: &mut [f32],
    ) -> Result<()> {
        let y = if self.is_pooled() { &mut y[..(cu_seqlens.len() - 1) * self.widths()[1]] } else { y };
        let takes_ids = self.vocab_size().is_some();
        match (self, states) {
            (Self::Plain(model), None) if takes_ids => {
                model.forward_ids_into(engine, Batch::packed(&ids(x), cu_seqlens), y)
            }
            (Self::Plain(model), Some(states)) if takes_ids => {
                model.advance_ids_into(engine, Batch::packed(&ids(x), cu_seqlens), states, y)
            }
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
        match self.vocab_size() {
            Some(_) => self.stack().advance_reference(crate::nn::ends::Tokens::Ids(&ids(x)), state),
            None => self.stack().advance_reference(crate::nn::ends::Tokens::Vectors(x), state),
        }
    }
}

fn ids(x: &[f32]) -> Vec<u32> {
    x.iter().map(|&id| id as u32).collect()
}
