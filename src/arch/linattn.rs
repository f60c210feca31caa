//! `linattn`: our own format, for a bare attention layer or a stack of blocks, with the ends of a task model.

use linattn_kernels::Activation;

use super::{
    BlockConfig, Config, MlpKind, NormKind, Parts, Size, attention,
    config::{InputKind, MixerKind, PositionKind},
    fingerprint, fla,
};
use crate::{
    Error, Linear, Norm, Result, Tensors,
    exec::memory,
    nn::{
        Block, Branch, Ffn, Mixer,
        ends::{InputEnd, InputLayer, OutputEnd, Positions, Sinusoids},
        ffn::Mlp,
        mixer::{Attention, LinearMixer},
    },
    weights::{LoadOptions, Weights},
};

impl Config {
    /// The layers that `tensors` hold or, with a `seed`, made-up ones.
    pub(crate) fn build(&self, tensors: &Tensors, options: &LoadOptions, seed: Option<u64>) -> Result<Parts> {
        self.check()?;
        if seed.is_some() {
            memory::check("the model's weights", self.weights() * size_of::<f32>() as u64)?;
        }
        tensors.naming_file(|| {
            let weights = Weights::new(tensors, options, fingerprint::of_own_format(self))?.with_seed(seed);
            let mut model = Assembler { config: self, weights };
            model.weights.check_room()?;
            let (blocks, final_norm) = match &self.block {
                None => (vec![Block::new([Branch::bare(model.linear_mixer("")?)])], None),
                Some(block) => (
                    (0..self.n_layers).map(|i| model.block(i, block)).collect::<Result<_>>()?,
                    block.final_norm.then(|| model.norm("norm", block)).transpose()?,
                ),
            };
            let (output, input) = (model.output_end(final_norm)?, model.input_end()?);
            let context_length = self.ends.learned_positions().map(|length| length as u64);
            Ok(Parts { model_type: "linattn", input, blocks, output, context_length, summary: model.weights.finish()? })
        })
    }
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
    fn projection(&mut self, prefix: &str, letter: &str, shape: [usize; 2]) -> Result<Linear> {
        let module = format!("{prefix}{letter}_proj");
        let matrix = match prefix.is_empty() && !self.weights.has(&module) && self.weights.has_had("w_") {
            true => self.weights.transposed_matrix(&format!("w_{letter}"), &module, shape),
            false => self.weights.matrix(&module, shape),
        }?;
        self.weights.pack(matrix)
    }

    fn projections(&mut self, prefix: &str) -> Result<[Linear; 4]> {
        let (d_model, layout) = (self.config.d_model, self.config.layout());
        Ok([
            self.projection(prefix, "q", [layout.query_width(), d_model])?,
            self.projection(prefix, "k", [layout.key_width(), d_model])?,
            self.projection(prefix, "v", [layout.value_width(), d_model])?,
            self.projection(prefix, "o", [d_model, layout.output_width()])?,
        ])
    }

    fn linear_mixer(&mut self, prefix: &str) -> Result<Mixer> {
        let [q_proj, k_proj, v_proj, o_proj] = self.projections(prefix)?;
        Ok(Mixer::Linear(Box::new(LinearMixer {
            operator: self.config.attention,
            layout: self.config.layout(),
            q_proj,
            k_proj,
            v_proj,
            rope: self.config.rope()?,
            features: None,
            norm: None,
            o_proj,
        })))
    }

    fn softmax_mixer(&mut self, prefix: &str) -> Result<Mixer> {
        let (heads, [q_proj, k_proj, v_proj, o_proj]) =
            (Size::of("n_heads", self.config.n_heads), self.projections(prefix)?);
        Ok(Mixer::Softmax(Box::new(Attention {
            operator: attention::operator(heads, heads, self.config.head_dim())?,
            q_proj,
            k_proj,
            v_proj,
            gate_proj: None,
            qk_norms: None,
            rope: self.config.rope()?,
            o_proj,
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
            MlpKind::SwiGlu => Mlp::SwiGlu {
                gate: linear("gate", wide)?,
                up: linear("up", wide)?,
                down: linear("down", narrow)?,
                limits: None,
            },
        };
        Ok(Some((mlp.into(), self.norm(&format!("{layer}.mlp_norm"), block)?)))
    }

    fn block(&mut self, index: usize, block: &BlockConfig) -> Result<Block> {
        let layer = &format!("layers.{index}");
        let mixer = match self.config.mixer_kind(index) {
            MixerKind::Linear => self.linear_mixer(&format!("{layer}.attn.")),
            MixerKind::Softmax => self.softmax_mixer(&format!("{layer}.attn.")),
            kind => fla::single::layer(self.config, kind, &mut self.weights, format!("{layer}.attn"), block.norm_eps()),
        }?;
        let mixer_norm = self.norm(&format!("{layer}.attn_norm"), block)?;
        let norm_on = block.placement.into();
        let ffn = self.mlp(layer, block)?.map(|(ffn, norm)| Branch::new(norm_on, norm, ffn));
        Ok(Block::new([Branch::new(norm_on, mixer_norm, mixer)].into_iter().chain(ffn)))
    }

    fn output_end(&mut self, norm: Option<Norm>) -> Result<OutputEnd> {
        let Config { d_model, ends, .. } = self.config;
        let head =
            ends.d_out.map(|d_out| self.weights.linear("head", [d_out, *d_model]).map(Into::into)).transpose()?;
        Ok(OutputEnd {
            streams: None,
            norm,
            scale: 1.0,
            pooling: ends.pooling,
            unpooled_token: None,
            is_pooled: ends.pooling.is_some(),
            head,
        })
    }

    fn input_end(&mut self) -> Result<InputEnd> {
        let (Config { d_model, ends, .. }, weights) = (self.config, &mut self.weights);
        let d_model = *d_model;
        let mut input = None;
        if let Some(InputKind::Linear { width }) = ends.input {
            input = Some(InputLayer::Projection(weights.linear("input_proj", [d_model, width])?));
        }

        // A token reads only one row of each table.
        let bytes_per_token = weights.summary.bytes_per_token;
        if let Some(InputKind::Embedding { vocab_size }) = ends.input {
            let table = weights.linear("embedding", [vocab_size, d_model]);
            if table.as_ref().is_ok_and(|table| table.bias.is_some()) {
                return Err(Error::UnusedTensors { names: vec!["embedding.bias".into()] });
            }
            input = Some(InputLayer::Embedding(table?.into()));
        }
        let positions = ends.positions.map(|kind| match kind {
            PositionKind::Learned { length } => {
                weights.tensor("positions.weight", &[length, d_model]).map(Positions::Learned)
            }
            PositionKind::Sinusoidal {} => Ok(Positions::Sinusoidal(Sinusoids::new(d_model))),
        });
        weights.summary.bytes_per_token = bytes_per_token;
        Ok(InputEnd { d_model, layer: input, scale: 1.0, norm: None, positions: positions.transpose()? })
    }
}
