//! Builds a model from named weights, one tensor at a time, and fingerprints it on the way.

use linattn_kernels::{Activation, Random, StateShape};
use xxhash_rust::xxh3::Xxh3;

use super::{BlockConfig, Config, MlpKind, Model, NormKind};
use crate::{
    FeatureMap, Linear, Mode, Norm, Placement, Result,
    attention::HeadLayout,
    nn::{AttentionLayer, Layer, Mlp, Residual},
};

/// Where weights come from. Names are those of modules, such as `layers.0.attn.q_proj`.
pub(crate) trait WeightSource {
    /// A matrix of shape `[outputs, inputs]`.
    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Vec<f32>>;
    fn gain(&mut self, module: &str, len: usize) -> Result<Vec<f32>>;
    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Vec<f32>>>;
}

/// Xavier-uniform matrices, unit gains and no biases.
impl WeightSource for Random {
    fn matrix(&mut self, _: &str, [outputs, inputs]: [usize; 2]) -> Result<Vec<f32>> {
        Ok(self.uniform(outputs * inputs, (6.0 / (outputs + inputs) as f32).sqrt()))
    }

    fn gain(&mut self, _: &str, len: usize) -> Result<Vec<f32>> {
        Ok(vec![1.0; len])
    }

    fn bias(&mut self, _: &str, _: usize) -> Result<Option<Vec<f32>>> {
        Ok(None)
    }
}

/// Saved states name their model by this hash. What goes into it, and in which order, is part of
/// the state format and is fixed for every model that a release can load.
struct Fingerprint(Xxh3);

impl Fingerprint {
    fn new(config: &Config) -> Self {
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
        let mut hash = Self(Xxh3::new());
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

    fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        self.0.update(bytemuck::cast_slice(&words.into_iter().map(u32::to_le).collect::<Vec<_>>()));
    }

    /// An absent tensor counts as an empty one.
    fn tensor(&mut self, values: &[f32]) {
        self.0.update(&(values.len() as u64).to_le_bytes());
        values.chunks(4096).for_each(|values| self.words(values.iter().map(|value| value.to_bits())));
    }
}

struct Assembler<'a, W> {
    config: &'a Config,
    source: &'a mut W,
    fingerprint: Fingerprint,
}

impl<W: WeightSource> Assembler<'_, W> {
    fn linear(&mut self, module: &str, shape: [usize; 2]) -> Result<Linear> {
        let (weight, bias) = (self.source.matrix(module, shape)?, self.source.bias(module, shape[0])?);
        self.fingerprint.tensor(&weight);
        self.fingerprint.tensor(bias.as_deref().unwrap_or_default());
        Linear::new(&weight, shape, bias.as_deref())
    }

    fn norm(&mut self, module: &str, block: &BlockConfig) -> Result<Norm> {
        let gain = self.source.gain(module, self.config.d_model)?;
        self.fingerprint.tensor(&gain);
        if block.norm == NormKind::Rms {
            return Norm::rms(&gain, block.norm_eps());
        }
        let bias = self.source.bias(module, gain.len())?;
        self.fingerprint.tensor(bias.as_deref().unwrap_or_default());
        Norm::layer(&gain, bias.as_deref(), block.norm_eps())
    }

    fn attention(&mut self, prefix: &str) -> Result<AttentionLayer> {
        let Config { d_model, n_heads: heads, attention: operator, .. } = *self.config;
        let shape = StateShape { key_dim: self.config.head_dim(), value_dim: self.config.head_dim() };
        let layout = HeadLayout { query_heads: heads, key_heads: heads, value_heads: heads, shape };
        let mut linear = |name| self.linear(&format!("{prefix}{name}_proj"), [d_model; 2]);
        Ok(AttentionLayer { operator, layout, q: linear("q")?, k: linear("k")?, v: linear("v")?, o: linear("o")? })
    }

    fn mlp(&mut self, layer: &str, block: &BlockConfig) -> Result<Option<(Mlp, Norm)>> {
        let (d_model, d_ff) = (self.config.d_model, block.d_ff(self.config.d_model));
        let mut linear = |name, shape| self.linear(&format!("{layer}.mlp.{name}_proj"), shape);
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

    pub(crate) fn assemble(config: &Config, source: &mut impl WeightSource) -> Result<Self> {
        config.check()?;
        let mut parts = Assembler { config, source, fingerprint: Fingerprint::new(config) };
        let (layers, final_norm) = match &config.block {
            None => (vec![Layer { attention: parts.attention("")?, residual: None }], None),
            Some(block) => (
                (0..config.n_layers).map(|i| parts.block(&format!("layers.{i}"), block)).collect::<Result<_>>()?,
                block.final_norm.then(|| parts.norm("norm", block)).transpose()?,
            ),
        };
        Ok(Self { config: config.clone(), layers, final_norm, fingerprint: parts.fingerprint.0.digest128() })
    }
}
