//! Kimi Linear: three layers of delta attention to each of latent attention, which has no positions.

use super::{
    attention::{LatentConfig, LatentDefaults},
    delta::{DeltaConfig, LayerLists},
    ffn::{FfnConfig, FfnDefaults},
    hybrid::Hybrid,
};
use crate::{
    Result,
    arch::{
        Decoder, Fields,
        decoder::{layer_count, layer_types},
    },
};

const LATENT: LatentDefaults = LatentDefaults { heads: 32, q_rank: None, direct: 64, head_dim: 128 };
const FFN: FfnDefaults = FfnDefaults {
    dense_layers: 1,
    d_ff: 9216,
    experts: 256,
    expert_d_ff: 1024,
    groups: 1,
    top_groups: 1,
    scale: 2.446,
};

pub(in crate::arch) fn read(fields: &mut Fields) -> Result<Decoder> {
    fields.prefer("model_max_length", "max_position_embeddings");
    fields.expect("mla_use_nope", true)?;
    // Nothing reads these.
    fields.ignore(&["head_dim", "rope_parameters", "rope_scaling", "rope_theta", "use_grouped_topk"]);

    let (d_model, n_layers) = (fields.size("hidden_size", 2304)?, layer_count(fields, 27)?);
    LayerLists::read(fields, &[])?.fill_in(fields, n_layers, 1)?;
    let hybrid = Hybrid {
        d_model,
        eps: fields.eps("rms_norm_eps", 1e-5)?,
        layer_types: layer_types(fields, n_layers, |layer| layer > 0 && layer.is_multiple_of(4))?,
        draft_layers: Hybrid::draft_layers(fields, 0)?,
        delta: DeltaConfig::read(fields, 32, 128, 4)?,
        latent: LatentConfig::read(fields, LATENT)?,
        ffn: FfnConfig::read(fields, n_layers, FFN)?,
    };
    Ok(Decoder {
        vocab_size: fields.size("vocab_size", 163_840)?,
        d_model,
        n_layers,
        tied: fields.flag("tie_word_embeddings", false)?,
        embeddings: "embed_tokens",
        default_token_ids: [Some(163_584), Some(163_586)],
        context_length: Some(fields.context_length(1 << 20)?),
        blocks: Box::new(hybrid),
    })
}
