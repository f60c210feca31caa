//! The whole model in plain `f64`, token by token, with none of the kernels or their scheduling.

mod layers;
mod memory;
mod mixers;
mod whole;

use linattn_kernels::reference::widen;

use self::{
    layers::{Rows, combine, linear, map, norm},
    memory::Memory,
};
use super::{Batch, LanguageModel, Stack, State};
use crate::{
    Norm, Result,
    error::try_zeros,
    exec,
    nn::{Mixer, NormOn},
};

/// The reference's own state of a stream.
pub(crate) struct ReferenceState {
    tokens: u64,
    layers: Vec<Memory>,
    /// What a model with pooling has made of its rows so far.
    pooled: Vec<f64>,
}

impl ReferenceState {
    /// Starts from `state`, or from nothing.
    pub fn new(stack: &Stack, state: Option<&State>) -> Result<Self> {
        let fresh = state.is_none().then(|| stack.new_stream()).transpose()?;
        let stream = state.map(|state| &state.stream).or(fresh.as_ref()).expect("one of the two is there");
        check_room(stack, stream.tokens, 0, 0)?;
        let layers =
            stack.blocks.iter().zip(&stream.layers).map(|(block, state)| Memory::new(block, state, stream.tokens));
        Ok(Self { tokens: stream.tokens, layers: layers.collect(), pooled: widen(&stream.readout) })
    }
}

/// Fails unless there is memory for the state of a stream of `tokens`, and for `rows` rows with `outputs` each.
fn check_room(stack: &Stack, tokens: u64, rows: usize, outputs: usize) -> Result<()> {
    let cached = |mixer: &Mixer| match mixer {
        Mixer::Softmax(mixer) => (tokens - mixer.operator.kept(tokens).start) * 2 * mixer.operator.kv_width() as u64,
        _ => 0,
    };
    // Every step makes new rows, and the last few are alive together.
    let working = rows as u64 * (2 * stack.scratch_per_token() + 3 * outputs) as u64;
    let values = 2 * stack.state_len() as u64 + stack.mixers().map(cached).sum::<u64>() + working;
    exec::memory::check("the f64 reference", values.saturating_mul(size_of::<f64>() as u64))
}

impl LanguageModel {
    /// The logits that [`forward`](Self::forward) should give at [`Precision::Exact`](crate::Precision::Exact), from
    /// plain `f64` loops that share no arithmetic with it. It is far slower.
    pub fn forward_reference(&self, batch: Batch<'_, u32>) -> Result<Vec<f64>> {
        self.check_batch(batch)?;
        self.stack.prepare(batch, None)?;
        each_sequence(&self.stack, batch, [1, self.vocab_size()], |ids, state| self.advance_reference(ids, state))
    }

    /// Continues one sequence of checked ids.
    pub(crate) fn advance_reference(&self, ids: &[u32], state: &mut ReferenceState) -> Result<Vec<f64>> {
        check_room(&self.stack, state.tokens + ids.len() as u64, ids.len(), self.vocab_size())?;
        let x = ids.iter().map(|&id| layers::weight_row(&self.embeddings, id as usize)).collect();
        let scale = |x: &Rows, factor: f32| map(x, |_, x| x * f64::from(factor));
        let x = self
            .adjustments
            .embedding_norm
            .iter()
            .fold(scale(&x, self.adjustments.embedding_scale), |x, first| norm(first, &x));
        Ok(scale(&linear(&self.head, &stack(&self.stack, x, state)), self.adjustments.logit_scale).concat())
    }
}

fn each_sequence<T>(
    stack: &Stack,
    batch: Batch<'_, T>,
    [input, output]: [usize; 2],
    advance: impl Fn(&[T], &mut ReferenceState) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    let mut y = try_zeros(batch.rows().saturating_mul(output))?;
    for rows in (0..batch.sequences).map(|sequence| batch.real_rows(sequence)) {
        let own = advance(&batch.x[rows.start * input..rows.end * input], &mut ReferenceState::new(stack, None)?)?;
        y[rows.start * output..rows.end * output].copy_from_slice(&own);
    }
    Ok(y)
}

fn stack(stack: &Stack, mut x: Rows, state: &mut ReferenceState) -> Rows {
    let (position, mut first_values) = (state.tokens, None);
    state.tokens += x.len() as u64;
    for (block, memory) in stack.blocks.iter().zip(&mut state.layers) {
        let mut mix = |x: &Rows| memory.mix(&block.mixer, x, position, &mut first_values);
        let Some(block) = &block.residual else { return mix(&x) };
        x = residual(block.norm_on, &block.mixer_norm, &x, mix);
        for (weights, norm) in &block.ffns {
            x = residual(block.norm_on, norm, &x, |x| memory.feed_forward(weights, x));
        }
    }
    stack.final_norm.iter().fold(x, |x, last| norm(last, &x))
}

fn residual(norm_on: NormOn, weights: &Norm, x: &Rows, mut f: impl FnMut(&Rows) -> Rows) -> Rows {
    match norm_on {
        NormOn::Input => combine(x, &f(&norm(weights, x)), |x, y| x + y),
        NormOn::Output => combine(x, &norm(weights, &f(x)), |x, y| x + y),
        NormOn::Sum => norm(weights, &combine(x, &f(x), |x, y| x + y)),
    }
}
