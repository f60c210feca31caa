//! `mamba` and `falcon_mamba`: Mamba-1 layers alone, with nothing between them. Jamba takes its layer from here.

use std::sync::Arc;

use linattn_kernels::StateShape;

use super::{Blocks, Decoder, Fields, attention, decoder::layer_count};
use crate::{
    Norm, Result,
    nn::{
        Block, Branch, Mixer, NormOn,
        mixer::{Mamba, SelectiveScan},
    },
    ops::HeadLayout,
    weights::{Weights, transposed},
};

/// The sizes and settings of a Mamba-1 layer.
pub(super) struct SelectiveLayer {
    d_model: usize,
    layout: HeadLayout,
    taps: usize,
    dt_rank: usize,
    norms: SelectionNorms,
}

/// The RMSNorms of dt, B and C, with their eps.
#[derive(Clone, Copy)]
pub(super) enum SelectionNorms {
    None,
    WithoutWeights(f32),
    WithWeights(f32),
}

/// What a config calls each size of the layer.
pub(super) struct SelectiveFields {
    pub expand: &'static str,
    pub width: &'static str,
    pub state_size: &'static str,
    pub taps: &'static str,
    pub dt_rank: &'static str,
}

struct PureMamba {
    layer: SelectiveLayer,
    eps: f32,
}

pub(super) fn read(fields: &mut Fields) -> Result<Decoder> {
    read_with(fields, SelectionNorms::None)
}

pub(super) fn read_falcon(fields: &mut Fields) -> Result<Decoder> {
    let norms = SelectionNorms::WithoutWeights(fields.eps("mixer_rms_eps", 1e-6)?);
    read_with(fields, norms)
}

fn read_with(fields: &mut Fields, norms: SelectionNorms) -> Result<Decoder> {
    // The first two rows steer training, and transformers does not read the last.
    #[rustfmt::skip]
    fields.ignore(&[
        "rescale_prenorm_residual", "residual_in_fp32", "time_step_floor", "time_step_init_scheme", "time_step_max",
        "time_step_min", "time_step_scale", "use_falcon_mambapy",
        "d_inner", "d_model", "fused_add_norm", "n_layer", "pad_vocab_size_multiple", "rms_norm",
    ]);
    let (d_model, eps) = (fields.size("hidden_size", 768)?, fields.eps("layer_norm_epsilon", 1e-5)?);
    let names = SelectiveFields {
        expand: "expand",
        width: "intermediate_size",
        state_size: "state_size",
        taps: "conv_kernel",
        dt_rank: "time_step_rank",
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 50280)?,
        d_model,
        n_layers: layer_count(fields, 32)?,
        tied: fields.flag("tie_word_embeddings", true)?,
        embeddings: "embeddings",
        default_token_ids: [Some(0), Some(0)],
        context_length: None,
        blocks: Box::new(PureMamba { layer: names.read(fields, d_model, norms)?, eps }),
    })
}

impl Blocks for PureMamba {
    fn block(&self, weights: &mut Weights<'_>, layer: &str, _: usize) -> Result<Block> {
        let norm = self.norm(weights, &format!("{layer}.norm"))?;
        Ok(Block::new([Branch::new(NormOn::Input, norm, self.layer.build(weights, &format!("{layer}.mixer"))?)]))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        Norm::rms(&weights.gain(module, self.layer.d_model)?, self.eps)
    }

    fn final_norm(&self) -> &'static str {
        "norm_f"
    }
}

impl SelectiveFields {
    pub fn read(self, fields: &mut Fields, d_model: usize, norms: SelectionNorms) -> Result<SelectiveLayer> {
        fields.choice("hidden_act", &[("silu", ()), ("swish", ())])?;
        // Biases are used where they are stored. The rest pick a kernel.
        #[rustfmt::skip]
        fields.ignore(&[
            "mamba_conv_bias", "mamba_proj_bias", "use_bias", "use_conv_bias",
            "use_associative_scan", "use_mamba_kernels", "use_mambapy",
        ]);
        let expanded = fields.size(self.expand, 2)?.saturating_mul(d_model);
        let shape =
            StateShape { key_dim: fields.size(self.state_size, 16)?, value_dim: fields.size(self.width, expanded)? };
        Ok(SelectiveLayer {
            d_model,
            layout: attention::check_layout(HeadLayout::new([1; 3], shape))?,
            taps: fields.size(self.taps, 4)?,
            dt_rank: fields.size_or_auto(self.dt_rank, d_model.div_ceil(16))?,
            norms,
        })
    }
}

impl SelectiveLayer {
    /// The layer in the module `at`.
    pub fn build(&self, weights: &mut Weights<'_>, at: &str) -> Result<Mixer> {
        let Self { d_model, layout, taps, dt_rank, .. } = *self;
        let StateShape { key_dim: state_size, value_dim: width } = layout.shape;
        let [x, z] = weights.matrix(&format!("{at}.in_proj"), [2 * width, d_model])?.split([width; 2]);
        let [conv] = weights.convolutions(&format!("{at}.conv1d"), [width], taps)?;
        let selected = [dt_rank, state_size, state_size];
        let [dt, b, c] = weights.matrix(&format!("{at}.x_proj"), [selected.iter().sum(), width])?.split(selected);
        Ok(Mixer::Mamba(Box::new(Mamba {
            layout,
            x_proj: weights.pack(x)?,
            z_proj: weights.pack(z)?,
            conv,
            selections: [weights.pack(dt)?, weights.pack(b)?, weights.pack(c)?],
            selection_norms: self.selection_norms(weights, at, selected)?,
            dt_proj: weights.linear(&format!("{at}.dt_proj"), [width, dt_rank])?,
            scan: Arc::new(SelectiveScan {
                decay_rates: transposed(
                    &attention::decay_rates_of_shape(weights, at, &[width, state_size])?,
                    state_size,
                ),
                skip: weights.tensor(&format!("{at}.D"), &[width])?,
            }),
            o_proj: weights.linear(&format!("{at}.out_proj"), [d_model, width])?,
        })))
    }

    fn selection_norms(&self, weights: &mut Weights<'_>, at: &str, widths: [usize; 3]) -> Result<Option<[Norm; 3]>> {
        let (eps, has_weights) = match self.norms {
            SelectionNorms::None => return Ok(None),
            SelectionNorms::WithoutWeights(eps) => (eps, false),
            SelectionNorms::WithWeights(eps) => (eps, true),
        };
        let mut norm = |name: &str, width| match has_weights {
            true => Norm::rms(&weights.gain(&format!("{at}.{name}_layernorm"), width)?, eps),
            false => Norm::rms(&vec![1.0; width], eps),
        };
        Ok(Some([norm("dt", widths[0])?, norm("b", widths[1])?, norm("c", widths[2])?]))
    }
}
