//! The feed-forward layers: a few dense ones, and then experts that are chosen by sigmoids.

use serde::Deserialize;

use crate::{
    Error, Result,
    arch::{
        Fields, Size,
        feed_forward::{RoutedExperts, SigmoidRouting, swiglu},
    },
    nn::{Ffn, SwiGluLimits, ffn::Experts},
    weights::Weights,
};

/// The defaults that differ between the types.
pub(super) struct FfnDefaults {
    pub dense_layers: usize,
    pub d_ff: usize,
    pub experts: usize,
    pub expert_d_ff: usize,
    pub groups: usize,
    pub top_groups: usize,
    pub scale: f64,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Dense,
    Sparse,
}

/// One layer's limits on SwiGLU.
#[derive(Clone, Copy, Default)]
struct Limits {
    routed: Option<SwiGluLimits>,
    shared: Option<SwiGluLimits>,
}

pub(super) struct FfnConfig {
    kinds: Vec<Kind>,
    d_ff: usize,
    routed: RoutedExperts,
    routing: SigmoidRouting,
    /// They are one wider network.
    shared_experts: usize,
    /// For each layer.
    limits: Vec<Limits>,
    /// Whether a dense layer has the limits of a shared expert.
    pub limits_dense: bool,
}

impl FfnConfig {
    pub fn read(fields: &mut Fields, n_layers: usize, defaults: FfnDefaults) -> Result<Self> {
        // transformers keeps these under one name, and a config may have both.
        for (winner, name) in [
            ("num_local_experts", "n_routed_experts"),
            ("num_experts", "n_routed_experts"),
            ("num_experts_per_token", "num_experts_per_tok"),
            ("num_shared_experts", "n_shared_experts"),
            ("num_expert_group", "n_group"),
            ("moe_renormalize", "norm_topk_prob"),
        ] {
            fields.prefer(winner, name);
        }
        fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
        for name in ["scoring_func", "score_function", "moe_router_activation_func"] {
            fields.choice(name, &[("sigmoid", ())])?;
        }
        fields.choice("topk_method", &[("noaux_tc", ())])?;
        fields.expect("moe_layer_freq", 1)?;
        // The router is always `f32`, and the shared experts' width shows in their tensors.
        fields.ignore(&["router_dtype", "moe_router_dtype", "moe_shared_expert_intermediate_size", "seq_aux"]);

        let dense_layers = fields.take("first_k_dense_replace")?.flatten().unwrap_or(defaults.dense_layers);
        let by_place = || (0..n_layers).map(|layer| if layer < dense_layers { Kind::Dense } else { Kind::Sparse });
        let kinds = fields.for_each_layer("mlp_layer_types", n_layers)?.unwrap_or_else(|| by_place().collect());
        let count = Size::of("the number of experts", fields.size("n_routed_experts", defaults.experts)?);
        let expert_d_ff = fields.size("moe_intermediate_size", defaults.expert_d_ff)?;
        let routed = RoutedExperts::read(fields, count, 8, expert_d_ff)?;
        fields.provide("n_group", defaults.groups);
        fields.provide("topk_group", defaults.top_groups);
        fields.provide("routed_scaling_factor", defaults.scale);
        Ok(Self {
            kinds,
            d_ff: fields.size("intermediate_size", defaults.d_ff)?,
            routed,
            routing: SigmoidRouting::read(fields, routed)?,
            shared_experts: fields.optional_size("n_shared_experts", Some(1))?.unwrap_or(0),
            limits: vec![Limits::default(); n_layers],
            limits_dense: false,
        })
    }

    /// Reads the lists of limits, in which 0 is none. An absent list has `default` for each layer.
    pub fn read_limits(&mut self, fields: &mut Fields, default: f32, limits: fn(f32) -> SwiGluLimits) -> Result<()> {
        let layers = self.kinds.len();
        let mut read = |name| -> Result<Vec<_>> {
            let listed: Vec<Option<f32>> = fields.for_each_layer(name, layers)?.unwrap_or(vec![Some(default); layers]);
            let listed: Vec<_> = listed.into_iter().map(Option::unwrap_or_default).collect();
            if let Some(limit) = listed.iter().find(|limit| !(0.0..=f32::MAX).contains(*limit)) {
                return Err(Error::invalid(format!("{name} has {limit}, but a limit must be finite and not negative")));
            }
            fields.remember(name, listed.iter().flat_map(|limit| limit.to_le_bytes()));
            Ok(listed.into_iter().map(|limit| (limit > 0.0).then(|| limits(limit))).collect())
        };
        let (routed, shared) = (read("expert_swiglu_limit_list")?, read("share_expert_swiglu_limit_list")?);
        self.limits = routed.into_iter().zip(shared).map(|(routed, shared)| Limits { routed, shared }).collect();
        Ok(())
    }

    /// That of the layer `index`, in the module `at`.
    pub fn build(&self, weights: &mut Weights<'_>, at: &str, d_model: usize, index: usize) -> Result<Ffn> {
        let limits = self.limits[index];
        if self.kinds[index] == Kind::Dense {
            return Ok(swiglu(weights, at, d_model, self.d_ff)?
                .limited(limits.shared.filter(|_| self.limits_dense))
                .into());
        }
        let router = self.routing.build(weights, at, d_model)?;
        let experts = self.routed.swiglu(weights, &format!("{at}.experts"), d_model)?;
        let experts = experts.into_iter().map(|expert| expert.limited(limits.routed)).collect();

        let module = format!("{at}.shared_experts");
        let stored = weights.shape(&format!("{module}.up_proj.weight")).and_then(|shape| shape.first().copied());
        let shared = if self.shared_experts > 0 {
            let d_ff = stored.filter(|&d_ff| d_ff > 0).unwrap_or(self.shared_experts * self.routed.d_ff);
            Some(swiglu(weights, &module, d_model, d_ff)?.limited(limits.shared))
        } else {
            // transformers then saves matrices without rows.
            weights.skip(None, |name| stored == Some(0) && name.starts_with(&module));
            None
        };
        Ok(Experts { shared, ..Experts::unshared(router, experts) }.into())
    }
}
