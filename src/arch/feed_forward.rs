//! The feed-forward layers, under the names that most architectures give them.

use super::{Fields, Size, attention::check_groups};
use crate::{
    Error, Result,
    nn::{
        Ffn,
        ffn::{Experts, Mlp, Router, Scoring},
    },
    weights::{Matrix, Weights},
};

pub(super) fn pack_swiglu(weights: &mut Weights<'_>, [gate, up, down]: [Matrix; 3]) -> Result<Mlp> {
    Ok(Mlp::SwiGlu { gate: weights.pack(gate)?, up: weights.pack(up)?, down: weights.pack(down)?, limits: None })
}

/// The SwiGLU layer in the module `at`.
pub(super) fn swiglu(weights: &mut Weights<'_>, at: &str, d_model: usize, d_ff: usize) -> Result<Mlp> {
    let names =
        if weights.has(&format!("{at}.w2")) { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
    let [gate, up, down] = names.map(|name| format!("{at}.{name}"));
    // Early releases of fla stored the gate and then `up` as one matrix.
    let [gate, up] = match !weights.has(&up) && weights.shape(&format!("{gate}.weight")) == Some(&[2 * d_ff, d_model]) {
        true => weights.matrix(&gate, [2 * d_ff, d_model])?.split([d_ff; 2]),
        false => [weights.matrix(&gate, [d_ff, d_model])?, weights.matrix(&up, [d_ff, d_model])?],
    };
    let down = weights.matrix(&down, [d_model, d_ff])?;
    pack_swiglu(weights, [gate, up, down])
}

/// The layer with a squared ReLU in the module `at`.
pub(super) fn squared_relu(weights: &mut Weights<'_>, at: &str, d_model: usize, d_ff: usize) -> Result<Mlp> {
    let up = weights.linear(&format!("{at}.up_proj"), [d_ff, d_model])?;
    Ok(Mlp::SquaredRelu { up, down: weights.linear(&format!("{at}.down_proj"), [d_model, d_ff])? })
}

/// The sizes of the experts that a router picks from. Files have a module for each, or stack them all.
#[derive(Clone, Copy)]
pub(super) struct RoutedExperts {
    pub count: usize,
    pub top_k: usize,
    pub d_ff: usize,
}

impl RoutedExperts {
    /// `top_k` is the default of `num_experts_per_tok`.
    pub fn read(fields: &mut Fields, Size { name, value: count }: Size, top_k: usize, d_ff: usize) -> Result<Self> {
        let top_k = fields.size("num_experts_per_tok", top_k)?;
        if top_k > count {
            return Err(Error::invalid(format!("num_experts_per_tok {top_k} is more than {name} {count}")));
        }
        Ok(Self { count, top_k, d_ff })
    }

    /// Those in the module `at`. Stacked ones may have the gates and `up` apart or together.
    pub fn swiglu(self, weights: &mut Weights<'_>, at: &str, width: usize) -> Result<Vec<Mlp>> {
        let [gate, up, gate_up, down] = ["gate", "up", "gate_up", "down"].map(|name| format!("{at}.{name}_proj"));
        if weights.shape(&down).is_none() && !weights.is_gguf() {
            return self.each(weights, |weights, expert| swiglu(weights, &format!("{at}.{expert}"), width, self.d_ff));
        }
        if weights.shape(&gate).is_none() {
            return self.merged_swiglu(weights, [&gate_up, &down], width);
        }
        let [gate, up] = [gate, up].map(|name| weights.stacked_matrices(&name, [self.count, self.d_ff, width]));
        let down = weights.stacked_matrices(&down, [self.count, width, self.d_ff])?;
        self.unstack_swiglu(weights, [gate?, up?, down])
    }

    /// From two stacked tensors, by their whole names.
    pub fn merged_swiglu(
        self,
        weights: &mut Weights<'_>,
        [gate_up, down]: [&str; 2],
        width: usize,
    ) -> Result<Vec<Mlp>> {
        let down = weights.stacked_matrices(down, [self.count, width, self.d_ff])?;
        let [gate, up] = weights.stacked_matrices(gate_up, [self.count, 2 * self.d_ff, width])?.split([self.d_ff; 2]);
        self.unstack_swiglu(weights, [gate, up, down])
    }

    fn unstack_swiglu(self, weights: &mut Weights<'_>, stacks: [Matrix; 3]) -> Result<Vec<Mlp>> {
        self.each(weights, |weights, expert| {
            pack_swiglu(weights, stacks.each_ref().map(|all| all.part(expert, self.count)))
        })
    }

    /// Those in the module `at`.
    pub fn squared_relu(self, weights: &mut Weights<'_>, at: &str, width: usize) -> Result<Vec<Mlp>> {
        let Self { count, d_ff, .. } = self;
        let [up, down] = ["up", "down"].map(|name| format!("{at}.{name}_proj"));
        if weights.shape(&down).is_none() && !weights.is_gguf() {
            return self.each(weights, |weights, expert| squared_relu(weights, &format!("{at}.{expert}"), width, d_ff));
        }
        let up = weights.stacked_matrices(&up, [count, d_ff, width])?;
        let down = weights.stacked_matrices(&down, [count, width, d_ff])?;
        self.each(weights, |weights, expert| {
            Ok(Mlp::SquaredRelu {
                up: weights.pack(up.part(expert, count))?,
                down: weights.pack(down.part(expert, count))?,
            })
        })
    }

    /// Builds every expert. A token reads only some of their bytes.
    fn each(
        self,
        weights: &mut Weights<'_>,
        build: impl Fn(&mut Weights<'_>, usize) -> Result<Mlp>,
    ) -> Result<Vec<Mlp>> {
        let before = weights.summary.bytes_per_token;
        let experts = (0..self.count).map(|expert| build(weights, expert)).collect::<Result<_>>()?;
        weights.summary.bytes_per_token = before + (weights.summary.bytes_per_token - before) / self.count * self.top_k;
        Ok(experts)
    }
}

/// DeepSeek's router, which picks by sigmoids and a bias, from the best groups of experts.
#[derive(Clone, Copy)]
pub(super) struct SigmoidRouting {
    routed: RoutedExperts,
    groups: usize,
    top_groups: usize,
    renormalize: bool,
    scale: f32,
}

impl SigmoidRouting {
    pub fn read(fields: &mut Fields, routed: RoutedExperts) -> Result<Self> {
        let (count, groups, top_groups) = (routed.count, fields.size("n_group", 1)?, fields.size("topk_group", 1)?);
        check_groups(Size::of("n_routed_experts", count), Size::of("n_group", groups))?;
        if top_groups > groups
            || top_groups * (count / groups) < routed.top_k
            || (top_groups < groups && count == groups)
        {
            let reason = format!("topk_group {top_groups} of n_group {groups} cannot pick {} experts", routed.top_k);
            return Err(Error::invalid(reason));
        }
        let (renormalize, scale) =
            (fields.flag("norm_topk_prob", true)?, fields.factor("routed_scaling_factor")? as f32);
        Ok(Self { routed, groups, top_groups, renormalize, scale })
    }

    /// That of the mixture in the module `at`.
    pub fn build(self, weights: &mut Weights<'_>, at: &str, d_model: usize) -> Result<Router> {
        let Self { routed, groups, top_groups, renormalize, scale } = self;
        let bias = weights.tensor(&format!("{at}.gate.e_score_correction_bias"), &[routed.count])?;
        let gate = weights.unquantized_linear(&format!("{at}.gate"), [routed.count, d_model])?;
        let scoring = Scoring::Sigmoid { bias, groups, top_groups, scale, eps: 1e-20 };
        Ok(Router { gate, top_k: routed.top_k, scoring, renormalize })
    }
}

/// Qwen's mixture of experts.
#[derive(Clone, Copy)]
pub(super) struct ExpertsConfig {
    routed: RoutedExperts,
    shared_d_ff: usize,
    renormalize: bool,
}

impl ExpertsConfig {
    /// `count` and `top_k` are the defaults of `num_experts` and `num_experts_per_tok`.
    pub fn read(fields: &mut Fields, count: usize, top_k: usize, renormalize: bool) -> Result<Self> {
        let (count, d_ff) = (fields.size("num_experts", count)?, fields.size("moe_intermediate_size", 512)?);
        let routed = RoutedExperts::read(fields, Size::of("num_experts", count), top_k, d_ff)?;
        Ok(Self { routed, shared_d_ff: fields.size("shared_expert_intermediate_size", 512)?, renormalize })
    }

    /// The mixture in the module `at`.
    pub fn build(self, weights: &mut Weights<'_>, at: &str, d_model: usize) -> Result<Ffn> {
        let Self { routed, shared_d_ff, renormalize } = self;
        let experts = routed.swiglu(weights, &format!("{at}.experts"), d_model)?;
        let gate = weights.unquantized_linear(&format!("{at}.gate"), [routed.count, d_model])?;
        Ok(Ffn::Experts(Box::new(Experts {
            router: Router { gate, top_k: routed.top_k, scoring: Scoring::Softmax, renormalize },
            experts,
            latent: None,
            shared: Some(swiglu(weights, &format!("{at}.shared_expert"), d_model, shared_d_ff)?),
            shared_gate: Some(weights.unquantized_linear(&format!("{at}.shared_expert_gate"), [1, d_model])?),
        })))
    }
}
