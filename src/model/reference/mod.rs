//! The whole model in plain `f64`, token by token, with none of the kernels or their scheduling.

mod attention;
mod ends;
mod hyper;
mod layers;
mod memory;
mod mixers;
mod state_space;

use linattn_kernels::reference::widen;

use self::{
    layers::{Rows, combine, experts, linear, mlp, norm},
    memory::Memory,
    mixers::Passed,
};
use super::{Network, State, batch::AnyBatch};
use crate::{
    Result, exec,
    nn::{Ffn, Layer, NormOn, ends::Tokens},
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
    pub fn new(network: &Network, state: Option<&State>) -> Result<Self> {
        let fresh = state.is_none().then(|| network.new_stream()).transpose()?;
        let stream = state.map(|state| &state.stream).or(fresh.as_ref()).expect("one of the two is there");
        check_room(network, stream.tokens, 0, 0)?;
        let layers =
            network.branches().zip(&stream.layers).map(|(branch, state)| Memory::new(branch, state, stream.tokens));
        Ok(Self { tokens: stream.tokens, layers: layers.collect(), pooled: widen(&stream.readout) })
    }
}

/// Fails unless there is memory for the state of a stream of `tokens`, and for `rows` rows with `outputs` each.
fn check_room(network: &Network, tokens: u64, rows: usize, outputs: usize) -> Result<()> {
    // Every step makes new rows, and the last few are alive together.
    let working = rows as u64 * (2 * network.scratch_per_token + 3 * outputs) as u64;
    let values = 2 * network.state_len() as u64 + 2 * network.cache_len(tokens) + working;
    exec::memory::check("the f64 reference", values.saturating_mul(size_of::<f64>() as u64))
}

impl Network {
    /// What [`run`](Self::run) should give as the model's usual output.
    pub fn forward_reference(&self, batch: AnyBatch<'_>) -> Result<Vec<f64>> {
        let mut y = self.zeroed_output(batch, self.usual_output())?;
        self.prepare(batch.spans, None)?;
        for (sequence, rows) in batch.spans.iter().enumerate() {
            let first_row = if self.output.is_pooled { sequence } else { rows.start };
            let x = batch.x.rows(rows, self.input.width());
            let own = self.advance_reference(x, &mut ReferenceState::new(self, None)?)?;
            y[first_row * self.output_width()..][..own.len()].copy_from_slice(&own);
        }
        Ok(y)
    }

    /// Continues one sequence of checked tokens.
    pub fn advance_reference(&self, x: Tokens<'_>, state: &mut ReferenceState) -> Result<Vec<f64>> {
        let (end, first, tokens) = (&self.output, state.tokens, x.len() / self.input.width());
        check_room(self, first + tokens as u64, tokens, self.input.width().max(self.output_width()))?;
        state.tokens += tokens as u64;
        let rows = self.reference_layers(x, first, &mut state.layers);
        let mut rows = ends::scale(&end.norm.iter().fold(rows, |rows, last| norm(last, &rows)), end.scale);
        if let Some(pooling) = end.pooling.filter(|_| end.is_pooled) {
            if state.tokens == 0 {
                return Ok(vec![0.0; self.output_width()]);
            }
            while end
                .unpooled_token
                .is_some_and(|padding| rows.len() > usize::from(first == 0) && x.ids()[rows.len() - 1] == padding)
            {
                rows.pop();
            }
            rows = vec![ends::pool(pooling, &rows, first, &mut state.pooled)];
        }
        Ok(end.head.iter().fold(rows, |rows, head| linear(head, &rows)).concat())
    }

    fn reference_layers(&self, tokens: Tokens<'_>, position: u64, memories: &mut [Memory]) -> Rows {
        let (mut x, mut passed, mut shared_input) =
            (ends::input(&self.input, tokens, position), Passed::default(), None);
        if let Some(streams) = &self.output.streams {
            x.iter_mut().for_each(|row| *row = row.repeat(streams.count));
        }
        for (branch, memory) in self.branches().zip(memories) {
            let mut f = |x: &Rows| match &branch.layer {
                Layer::Mixer(mixer) => memory.mix(mixer, x, position, &mut passed),
                Layer::Ffn(ffn) => memory.feed_forward(ffn, x, tokens),
            };
            x = match &branch.norm {
                None => match &branch.connection {
                    Some(connection) => hyper::connect(connection, &x, f),
                    None => f(&x),
                },
                Some((NormOn::Input, weights)) => {
                    let y = branch.output_norm.iter().fold(f(&norm(weights, &x)), |y, after| norm(after, &y));
                    combine(&x, &y, |x, y| x + y)
                }
                Some((NormOn::SharedInput, weights)) => {
                    let input = shared_input.take().unwrap_or_else(|| shared_input.insert(x.clone()).clone());
                    combine(&x, &f(&norm(weights, &input)), |x, y| x + y)
                }
                Some((NormOn::Output, weights)) => combine(&x, &norm(weights, &f(&x)), |x, y| x + y),
                Some((NormOn::Sum, weights)) => norm(weights, &combine(&x, &f(&x), |x, y| x + y)),
            };
        }
        self.output.streams.iter().fold(x, |x, streams| hyper::merge(streams, &x))
    }
}

impl Memory {
    fn feed_forward(&mut self, ffn: &Ffn, x: &Rows, tokens: Tokens<'_>) -> Rows {
        match ffn {
            Ffn::Dense(weights) => mlp(weights, x),
            Ffn::Experts(weights) => experts(weights, x),
            Ffn::Ngrams(layer) => self.ngrams(layer, x, tokens.ids()),
            Ffn::Shifted(parts) => mlp(&parts.1, &self.shift(&parts.0, x)[0]),
        }
    }
}
