//! `rwkv7`, whose blocks have LayerNorms, and a token shift before both of their layers.

use linattn_kernels::{Divisor, StateShape};
use serde::Deserialize;

use crate::{
    Error, Norm, Result,
    arch::{
        Adjustments, Blocks, Decoder, Fields, Size,
        attention::{check_groups, check_layout},
        decoder::layer_count,
    },
    limits,
    nn::{Block, Ffn, LowRank, Mixer, Pointwise, TokenShift, ffn::Mlp, mixer::Rwkv7},
    ops::HeadLayout,
    weights::Weights,
};

struct Rwkv {
    d_model: usize,
    d_ff: usize,
    eps: f32,
    layout: HeadLayout,
    /// Of the low-rank projections of w, v, a and g. For a null, fla picks one, which the weights show.
    ranks: [Option<usize>; 4],
    key_divisor: Divisor,
    normalizes_embeddings: bool,
}

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.choice("hidden_act", &[("sqrelu", ())])?;
    // Biases are used where they are stored.
    fields.ignore(&["norm_bias"]);
    let (d_model, n_layers) = (fields.size("hidden_size", 2048)?, layer_count(fields, 24)?);
    let by_ratio = ((d_model as f64 * fields.number("hidden_ratio", 4.0)?) as usize).div_ceil(32).saturating_mul(32);
    let rwkv = Rwkv {
        d_model,
        d_ff: fields.size("intermediate_size", by_ratio)?,
        eps: fields.eps("norm_eps", 1e-5)?,
        layout: heads(fields, d_model)?,
        ranks: [
            fields.optional_size("decay_low_rank_dim", Some(64))?,
            fields.optional_size("v_low_rank_dim", Some(16))?,
            fields.optional_size("a_low_rank_dim", Some(64))?,
            fields.optional_size("gate_low_rank_dim", Some(128))?,
        ],
        // fla's fused norm adds an eps under its root. PyTorch's only keeps the length above 1e-12, as ours does.
        key_divisor: Divisor::Length(if fields.flag("fuse_norm", true)? { 1e-6 } else { 0.0 }),
        normalizes_embeddings: fields.flag("norm_first", true)?,
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 32000)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embeddings",
        default_token_ids: [Some(1), Some(2)],
        context_length: None,
        blocks: Box::new(rwkv),
    })
}

fn heads(fields: &mut Fields, d_model: usize) -> Result<HeadLayout> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a width or a list of them")]
    enum Widths {
        One(usize),
        Each(Vec<usize>),
    }

    // As in fla, `num_heads` counts only without a `head_dim`.
    let (head_dim, heads) = (fields.optional_size("head_dim", Some(64))?, fields.optional_size("num_heads", None)?);
    let key_dim = head_dim.or(heads.map(|heads| d_model / heads)).filter(|&width| width > 0);
    let key_dim = key_dim.ok_or_else(|| Error::invalid("head_dim or num_heads must give a head of some width"))?;
    check_groups(Size::of("hidden_size", d_model), Size::of("head_dim", key_dim))?;
    let value_width = match fields.take("value_dim")?.flatten().unwrap_or(Widths::One(d_model)) {
        Widths::One(width @ 1..) => width,
        Widths::Each(all) if all.first().is_some_and(|&first| first > 0 && all.iter().all(|&width| width == first)) => {
            all[0]
        }
        _ => return Err(Error::invalid("value_dim must be positive, and the same for every layer")),
    };
    check_groups(Size::of("value_dim", value_width), Size::of("hidden_size", d_model))?;
    let heads = d_model / key_dim;
    check_layout(HeadLayout::new([heads; 3], StateShape { key_dim, value_dim: value_width / heads }))
}

impl Blocks for Rwkv {
    fn prepare(&mut self, weights: &mut Weights<'_>) -> Result<()> {
        if weights.is_gguf() {
            // The first layer blends no values, but llama.cpp wants the tensors.
            weights.skip(None, |name| {
                ["0", "1", "2"].map(|part| format!("blk.0.time_mix_v{part}.weight")).contains(&name.into())
            });
        }
        Ok(())
    }

    fn block(&self, weights: &mut Weights<'_>, layer: &str, index: usize) -> Result<Block> {
        let Self { d_model, d_ff, .. } = *self;
        let mixer = self.time_mixing(weights, &format!("{layer}.attn"), index == 0)?;
        let shift = TokenShift::new([weights.tensor(&format!("{layer}.ffn.x_k"), &[d_model])?]);
        let up = weights.linear(&format!("{layer}.ffn.key"), [d_ff, d_model])?;
        let mlp = Mlp::SquaredRelu { up, down: weights.linear(&format!("{layer}.ffn.value"), [d_model, d_ff])? };
        let ffn_norm = if weights.is_gguf() { "attn_norm_2" } else { "ffn_norm" };
        let mut norm = |name| self.norm(weights, &format!("{layer}.{name}"));
        Ok(Block::pre_norm(norm("attn_norm")?, mixer, norm(ffn_norm)?, Ffn::Shifted((shift, mlp).into())))
    }

    fn norm(&self, weights: &mut Weights<'_>, module: &str) -> Result<Norm> {
        layer_norm(weights, module, self.d_model, self.eps)
    }

    fn adjustments(&self, weights: &mut Weights<'_>, root: &str) -> Result<Adjustments> {
        let module = if weights.is_gguf() { "token_embd_norm".into() } else { format!("{root}layers.0.pre_norm") };
        let norm = self.normalizes_embeddings.then(|| self.norm(weights, &module));
        Ok(Adjustments { embedding_norm: norm.transpose()?, ..Adjustments::PLAIN })
    }
}

fn layer_norm(weights: &mut Weights<'_>, module: &str, width: usize, eps: f32) -> Result<Norm> {
    Norm::layer(&weights.gain(module, width)?, weights.bias(module, width)?.as_deref(), eps)
}

impl Rwkv {
    fn time_mixing(&self, weights: &mut Weights<'_>, at: &str, is_first: bool) -> Result<Mixer> {
        let Self { d_model, layout, ranks: [w_rank, v_rank, a_rank, g_rank], .. } = *self;
        let (heads, key_dim, values) = (layout.value_heads, layout.shape.key_dim, layout.value_width());
        // A GGUF file has `r_k` flat, and llama.cpp has one eps for every group norm.
        let (r_k_shape, group_eps) = if weights.is_gguf() {
            (&[d_model][..], 64e-5)
        } else {
            (&[heads, key_dim][..], key_dim as f32 * self.eps)
        };
        let mut lora = |name: &str, rank: Option<usize>, activation, outputs| -> Result<_> {
            let down = format!("{at}.{name}_lora.lora.0");
            let stored = weights.shape(&format!("{down}.weight")).and_then(|shape| shape.first().copied());
            let rank = rank.or(stored).unwrap_or_default().clamp(1, limits::MAX_WIDTH);
            let down = weights.linear(&down, [rank, d_model])?;
            Ok(LowRank { down, activation, up: weights.linear(&format!("{at}.{name}_lora.lora.2"), [outputs, rank])? })
        };
        Ok(Mixer::Rwkv7(Box::new(Rwkv7 {
            layout,
            w_lora: lora("w", w_rank, Pointwise::TANH, d_model)?,
            v_lora: (!is_first).then(|| lora("v", v_rank, Pointwise::IDENTITY, values)).transpose()?,
            a_lora: lora("a", a_rank, Pointwise::IDENTITY, d_model)?,
            g_lora: lora("g", g_rank, Pointwise::SIGMOID, values)?,
            shift: self.shift(weights, at)?,
            r_proj: weights.linear(&format!("{at}.r_proj"), [d_model; 2])?,
            k_proj: weights.linear(&format!("{at}.k_proj"), [d_model; 2])?,
            v_proj: weights.linear(&format!("{at}.v_proj"), [values, d_model])?,
            k_k: weights.tensor(&format!("{at}.k_k"), &[d_model])?,
            k_a: weights.tensor(&format!("{at}.k_a"), &[d_model])?,
            r_k: weights.tensor(&format!("{at}.r_k"), r_k_shape)?,
            key_divisor: self.key_divisor,
            norm: layer_norm(weights, &format!("{at}.g_norm"), values, group_eps)?.in_groups(heads),
            o_proj: weights.linear(&format!("{at}.o_proj"), [d_model, values])?,
        })))
    }

    /// GGUF files and early releases of fla have the six mixes as one tensor.
    fn shift(&self, weights: &mut Weights<'_>, at: &str) -> Result<TokenShift<6>> {
        let (width, joined, mut all) = (self.d_model, format!("{at}.x_x"), Vec::new());
        if weights.shape(&joined).is_some() {
            all = weights.tensor(&joined, &[6, width])?;
        } else {
            for name in ["r", "w", "k", "v", "a", "g"] {
                all.extend(weights.tensor(&format!("{at}.x_{name}"), &[1, 1, width])?);
            }
        }
        Ok(TokenShift::new(std::array::from_fn(|index| all[index * width..][..width].to_vec())))
    }
}
