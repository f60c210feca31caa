//! The feed-forward layers, under the names that most architectures give them.

use super::Fields;
use crate::{
    Error, Result,
    nn::{
        Ffn,
        ffn::{Experts, Mlp},
    },
    weights::{Matrix, Weights},
};

fn pack_swiglu(weights: &mut Weights<'_>, [gate, up, down]: [Matrix; 3]) -> Result<Mlp> {
    Ok(Mlp::SwiGlu { gate: weights.pack(gate)?, up: weights.pack(up)?, down: weights.pack(down)? })
}

/// The SwiGLU layer in the module `at`.
pub(super) fn swiglu(weights: &mut Weights<'_>, at: &str, d_model: usize, d_ff: usize) -> Result<Mlp> {
    let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("{at}.{name}_proj"));
    // Early releases of fla stored the gate and then `up` as one matrix.
    let [gate, up] = match !weights.has(&up) && weights.shape(&format!("{gate}.weight")) == Some(&[2 * d_ff, d_model]) {
        true => weights.matrix(&gate, [2 * d_ff, d_model])?.split([d_ff; 2]),
        false => [weights.matrix(&gate, [d_ff, d_model])?, weights.matrix(&up, [d_ff, d_model])?],
    };
    let down = weights.matrix(&down, [d_model, d_ff])?;
    pack_swiglu(weights, [gate, up, down])
}

/// The sizes of a mixture of experts.
#[derive(Clone, Copy)]
pub(super) struct ExpertsConfig {
    pub count: usize,
    pub top_k: usize,
    pub d_ff: usize,
    pub shared_d_ff: usize,
    pub renormalize: bool,
}

impl ExpertsConfig {
    /// `self` has the defaults.
    pub fn read(self, fields: &mut Fields) -> Result<Self> {
        let (count, top_k) = (fields.size("num_experts", self.count)?, fields.size("num_experts_per_tok", self.top_k)?);
        if top_k > count {
            return Err(Error::invalid(format!("num_experts_per_tok {top_k} is more than num_experts {count}")));
        }
        fields.ignore(&["output_router_logits"]);
        let d_ff = fields.size("moe_intermediate_size", self.d_ff)?;
        Ok(Self {
            count,
            top_k,
            d_ff,
            shared_d_ff: fields.size("shared_expert_intermediate_size", self.shared_d_ff)?,
            ..self
        })
    }

    /// The mixture in the module `at`.
    pub fn build(self, weights: &mut Weights<'_>, at: &str, d_model: usize) -> Result<Ffn> {
        let Self { count, top_k, shared_d_ff, renormalize, .. } = self;
        let before = weights.summary.bytes_per_token;
        let experts = self.experts(weights, &format!("{at}.experts"), d_model)?;
        weights.summary.bytes_per_token = before + (weights.summary.bytes_per_token - before) / count * top_k;
        Ok(Ffn::Experts(Box::new(Experts {
            router: weights.unquantized_linear(&format!("{at}.gate"), [count, d_model])?,
            experts,
            top_k,
            renormalize,
            shared: swiglu(weights, &format!("{at}.shared_expert"), d_model, shared_d_ff)?,
            shared_gate: weights.unquantized_linear(&format!("{at}.shared_expert_gate"), [1, d_model])?,
        })))
    }

    /// Files have a module for each expert, or stack them all, with the gates and `up` apart or together.
    fn experts(self, weights: &mut Weights<'_>, at: &str, d_model: usize) -> Result<Vec<Mlp>> {
        let Self { count, d_ff, .. } = self;
        let [gate, up, gate_up, down] = ["gate", "up", "gate_up", "down"].map(|name| format!("{at}.{name}_proj"));
        if weights.shape(&down).is_none() && !weights.is_gguf() {
            return (0..count).map(|expert| swiglu(weights, &format!("{at}.{expert}"), d_model, d_ff)).collect();
        }
        let mut stacked =
            |name: &str, [outputs, inputs]: [usize; 2]| weights.stacked_matrices(name, [count, outputs, inputs]);
        let down = stacked(&down, [d_model, d_ff])?;
        let [gate, up] = match stacked(&gate, [d_ff, d_model]) {
            Ok(gate) => [gate, stacked(&up, [d_ff, d_model])?],
            Err(Error::MissingTensor { .. }) => stacked(&gate_up, [2 * d_ff, d_model])?.split([d_ff; 2]),
            Err(other) => return Err(other),
        };
        let of = |all: &Matrix, expert: usize, rows: usize| all.pick(expert * rows..(expert + 1) * rows);
        (0..count)
            .map(|e| pack_swiglu(weights, [of(&gate, e, d_ff), of(&up, e, d_ff), of(&down, e, d_model)]))
            .collect()
    }
}
