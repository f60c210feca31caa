//! `linattn`: our own format, for a bare attention layer or a stack of blocks on vectors.

use linattn_kernels::{Activation, StateShape};

use super::{BlockConfig, Config, Layers, MlpKind, NormKind};
use crate::{
    FeatureMap, Linear, Mode, Norm, Placement, Result, Tensors,
    exec::memory,
    nn::{Block, Ffn, Mixer, Residual, ffn::Mlp, mixer::LinearMixer},
    ops::HeadLayout,
    weights::{Fingerprint, LoadOptions, Weights},
};

impl Config {
    /// The layers that `tensors` hold or, with a `seed`, made-up ones.
    pub(crate) fn build(&self, tensors: &Tensors, options: &LoadOptions, seed: Option<u64>) -> Result<Layers> {
        self.check()?;
        if seed.is_some() {
            memory::check("the model's weights", self.weights() * size_of::<f32>() as u64)?;
        }
        tensors.naming_file(|| {
            let weights = Weights::new(tensors, options, fingerprint(self))?.with_seed(seed);
            let mut model = Assembler { config: self, weights };
            model.weights.check_room()?;
            let (blocks, final_norm) = match &self.block {
                None => (vec![Block { mixer: model.mixer("")?, residual: None }], None),
                Some(block) => (
                    (0..self.n_layers).map(|i| model.block(&format!("layers.{i}"), block)).collect::<Result<_>>()?,
                    block.final_norm.then(|| model.norm("norm", block)).transpose()?,
                ),
            };
            Ok(Layers { blocks, final_norm, summary: model.weights.finish()? })
        })
    }
}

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
    hash.by_value = true;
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
    weights: Weights<'a>,
}

impl Assembler<'_> {
    fn norm(&mut self, module: &str, block: &BlockConfig) -> Result<Norm> {
        let gain = self.weights.gain(module, self.config.d_model)?;
        if block.norm == NormKind::Rms {
            return Norm::rms(&gain, block.norm_eps());
        }
        let bias = self.weights.bias(module, gain.len())?;
        Norm::layer(&gain, bias.as_deref(), block.norm_eps())
    }

    /// One of q, k, v and o. kizzasi-model calls those of a bare layer `w_q` and so on, and stores them transposed.
    fn projection(&mut self, prefix: &str, letter: &str) -> Result<Linear> {
        let (module, shape) = (format!("{prefix}{letter}_proj"), [self.config.d_model; 2]);
        let matrix = match prefix.is_empty() && !self.weights.has(&module) && self.weights.has_had("w_") {
            true => self.weights.transposed_matrix(&format!("w_{letter}"), &module, shape),
            false => self.weights.matrix(&module, shape),
        }?;
        self.weights.pack(matrix)
    }

    fn mixer(&mut self, prefix: &str) -> Result<Mixer> {
        let shape = StateShape { key_dim: self.config.head_dim(), value_dim: self.config.head_dim() };
        Ok(Mixer::Linear(Box::new(LinearMixer {
            operator: self.config.attention,
            layout: HeadLayout::new([self.config.n_heads; 3], shape),
            q_proj: self.projection(prefix, "q")?,
            k_proj: self.projection(prefix, "k")?,
            v_proj: self.projection(prefix, "v")?,
            rope: None,
            features: None,
            norm: None,
            o_proj: self.projection(prefix, "o")?,
        })))
    }

    fn mlp(&mut self, layer: &str, block: &BlockConfig) -> Result<Option<(Ffn, Norm)>> {
        let (d_model, d_ff) = (self.config.d_model, block.d_ff(self.config.d_model));
        let mut linear = |name, shape| self.weights.linear(&format!("{layer}.mlp.{name}_proj"), shape);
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
        Ok(Some((mlp.into(), self.norm(&format!("{layer}.mlp_norm"), block)?)))
    }

    fn block(&mut self, layer: &str, block: &BlockConfig) -> Result<Block> {
        let mixer = self.mixer(&format!("{layer}.attn."))?;
        let mixer_norm = self.norm(&format!("{layer}.attn_norm"), block)?;
        let residual = Residual { placement: block.placement, mixer_norm, ffn: self.mlp(layer, block)? };
        Ok(Block { mixer, residual: Some(residual) })
    }
}
