//! Builds a `linattn` model from its config and named weights.

use linattn_kernels::{Activation, Random, StateShape};

use super::{
    BlockConfig, Config, MlpKind, Model, NormKind, WeightSource,
    parts::{Fingerprint, Parts},
};
use crate::{
    FeatureMap, Mode, Norm, Placement, Result,
    attention::HeadLayout,
    nn::{AttentionLayer, Branch, Layer, Mlp, Operator, Residual},
};

fn fingerprint(config: &Config) -> Fingerprint {
    let attention = config.attention;
    let mode = match attention.mode {
        Mode::Causal => 0,
        Mode::Strict => 1,
        Mode::Bidirectional => 2,
    };
    let feature_map = match attention.feature_map {
        FeatureMap::Elu => 0,
        FeatureMap::Relu => 1,
        FeatureMap::Identity => 2,
    };
    let sizes = [config.d_model, config.n_heads, config.n_layers].map(|size| size as u32);
    let mut hash = Fingerprint::default();
    hash.words(sizes.into_iter().chain([mode, feature_map, attention.normalize.into(), attention.eps.to_bits()]));
    if let Some(block) = &config.block {
        let norm = match block.norm {
            NormKind::Rms => 0,
            NormKind::Layer => 1,
        };
        let placement = match block.placement {
            Placement::Pre => 0,
            Placement::Post => 1,
        };
        let mlp = match block.mlp {
            MlpKind::None => 0,
            MlpKind::Relu => 1,
            MlpKind::Gelu => 2,
            MlpKind::SwiGlu => 3,
        };
        hash.words([norm, placement, mlp, block.norm_eps().to_bits(), block.final_norm.into()]);
    }
    hash
}

struct Assembler<'a> {
    config: &'a Config,
    parts: Parts<'a>,
}

impl Assembler<'_> {
    fn norm(&mut self, module: &str, block: &BlockConfig) -> Result<Norm> {
        let gain = self.parts.gain(module, self.config.d_model)?;
        if block.norm == NormKind::Rms {
            return Norm::rms(&gain, block.norm_eps());
        }
        let bias = self.parts.bias(module, gain.len())?;
        Norm::layer(&gain, bias.as_deref(), block.norm_eps())
    }

    fn attention(&mut self, prefix: &str) -> Result<AttentionLayer> {
        let Config { d_model, n_heads: heads, attention: operator, .. } = *self.config;
        let shape = StateShape { key_dim: self.config.head_dim(), value_dim: self.config.head_dim() };
        let layout = HeadLayout { query_heads: heads, key_heads: heads, value_heads: heads, shape };
        let mut linear = |name| self.parts.linear(&format!("{prefix}{name}_proj"), [d_model; 2]);
        let qkv = [linear("q")?, linear("k")?, linear("v")?].map(Branch::from);
        Ok(AttentionLayer::new(Operator::Linear(operator), layout, qkv, linear("o")?))
    }

    fn mlp(&mut self, layer: &str, block: &BlockConfig) -> Result<Option<(Mlp, Norm)>> {
        let (d_model, d_ff) = (self.config.d_model, block.d_ff(self.config.d_model));
        let mut linear = |name, shape| self.parts.linear(&format!("{layer}.mlp.{name}_proj"), shape);
        let (wide, narrow) = ([d_ff, d_model], [d_model, d_ff]);
        let mlp = match block.mlp {
            MlpKind::None => return Ok(None),
            MlpKind::Relu | MlpKind::Gelu => {
                let activation = if block.mlp == MlpKind::Relu { Activation::Relu } else { Activation::Gelu };
                Mlp::Plain { up: linear("up", wide)?, activation, down: linear("down", narrow)? }
            }
            MlpKind::SwiGlu => {
                Mlp::SwiGlu { gate: linear("gate", wide)?, up: linear("up", wide)?, down: linear("down", narrow)? }
            }
        };
        Ok(Some((mlp, self.norm(&format!("{layer}.mlp_norm"), block)?)))
    }

    fn block(&mut self, layer: &str, block: &BlockConfig) -> Result<Layer> {
        let attention = self.attention(&format!("{layer}.attn."))?;
        let attention_norm = self.norm(&format!("{layer}.attn_norm"), block)?;
        let residual = Residual { placement: block.placement, attention_norm, mlp: self.mlp(layer, block)? };
        Ok(Layer { attention, residual: Some(residual) })
    }
}

impl Model {
    /// A model with Xavier-uniform matrices, unit gains and no biases. A seed gives the same
    /// weights on every machine and in every release.
    pub fn seeded(config: &Config, seed: u64) -> Result<Self> {
        Self::assemble(config, &mut Random::new(seed))
    }

    pub(crate) fn assemble(config: &Config, source: &mut dyn WeightSource) -> Result<Self> {
        config.check()?;
        let mut model = Assembler { config, parts: Parts::new(source, fingerprint(config)) };
        let (layers, final_norm) = match &config.block {
            None => (vec![Layer { attention: model.attention("")?, residual: None }], None),
            Some(block) => (
                (0..config.n_layers).map(|i| model.block(&format!("layers.{i}"), block)).collect::<Result<_>>()?,
                block.final_norm.then(|| model.norm("norm", block)).transpose()?,
            ),
        };
        Ok(Self { config: config.clone(), stack: model.parts.into_stack(layers, final_norm) })
    }
}
