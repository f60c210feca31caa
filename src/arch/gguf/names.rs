//! What a GGUF file calls the tensors of transformers.

/// Within a block: the name in transformers, and in GGUF. `in_proj_qkv_z`, `in_proj_b_a` and `qkv_proj` are our names
/// for matrices that only GGUF files have.
const BLOCK_TENSORS: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("norm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("linear_attn.in_proj", "ssm_in"),
    ("linear_attn.D", "ssm_d"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.fc1_latent_proj", "ffn_latent_down"),
    ("mlp.fc2_latent_proj", "ffn_latent_up"),
    // Mamba-1 and Jamba.
    ("mamba.x_proj", "ssm_x"),
    ("mamba.dt_proj", "ssm_dt"),
    ("mamba.dt_layernorm", "ssm_dt_norm"),
    ("mamba.b_layernorm", "ssm_b_norm"),
    ("mamba.c_layernorm", "ssm_c_norm"),
    ("pre_ff_layernorm", "ffn_norm"),
    ("mlp.router", "ffn_gate_inp"),
    // LFM.
    ("operator_norm", "attn_norm"),
    ("post_operator_norm", "post_attention_norm"),
    ("post_ffn_norm", "post_ffw_norm"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("self_attn.gate_proj", "attn_gate"),
    ("mlp.expert_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    // Delta attention and latent attention.
    ("self_attn.b_proj", "ssm_beta"),
    ("self_attn.f_a_proj", "ssm_f_a"),
    ("self_attn.f_b_proj", "ssm_f_b"),
    ("self_attn.g_a_proj", "ssm_g_a"),
    ("self_attn.g_b_proj", "ssm_g_b"),
    ("self_attn.q_conv1d", "ssm_conv1d_q"),
    ("self_attn.k_conv1d", "ssm_conv1d_k"),
    ("self_attn.v_conv1d", "ssm_conv1d_v"),
    ("self_attn.dt_bias", "ssm_dt.bias"),
    ("self_attn.A_log", "ssm_a"),
    ("self_attn.o_norm", "ssm_norm"),
    ("self_attn.g_proj", "attn_gate"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    // Indexers.
    ("self_attn.indexer.q_proj", "indexer.q_proj"),
    ("self_attn.indexer.k_proj", "indexer.k_proj"),
    ("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    ("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("self_attn.indexer.compress_gate", "indexer_compressor_gate"),
    ("self_attn.indexer.compress_ape", "indexer_compressor_ape"),
    // Qwen's residual streams and n-grams.
    ("attn_hyper_connection.hc_norm", "hc_attn_norm"),
    ("attn_hyper_connection.input_mix_weight_down", "hc_attn_down"),
    ("attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
    ("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
    ("attn_hyper_connection.down_inject", "hc_attn_down_inject"),
    ("mlp_hyper_connection.hc_norm", "hc_ffn_norm"),
    ("mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"),
    ("mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
    ("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
    ("mlp_hyper_connection.down_inject", "hc_ffn_down_inject"),
    ("ple.key_proj", "ple_key"),
    ("ple.value_proj", "ple_value"),
    ("ple.norm_key", "ple_norm_key"),
    ("ple.norm_query", "ple_norm_query"),
    ("ple.norm_conv", "ple_norm_conv"),
    ("ple.conv1d", "ple_conv1d"),
];

/// The same for RWKV-7, but for its low-rank projections.
const RWKV_TENSORS: &[(&str, &str)] = &[
    ("attn.x_x", "time_mix_lerp_fused.weight"),
    ("attn.r_proj", "time_mix_receptance"),
    ("attn.k_proj", "time_mix_key"),
    ("attn.v_proj", "time_mix_value"),
    ("attn.o_proj", "time_mix_output"),
    ("attn.g_norm", "time_mix_ln"),
    ("attn.k_k", "time_mix_k_k.weight"),
    ("attn.k_a", "time_mix_k_a.weight"),
    ("attn.r_k", "time_mix_r_k.weight"),
    ("ffn.x_k", "channel_mix_lerp_k.weight"),
    ("ffn.key", "channel_mix_key"),
    ("ffn.value", "channel_mix_value"),
];

const OUTER_TENSORS: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.embeddings", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.norm_f", "output_norm"),
    ("model.final_layernorm", "output_norm"),
    ("model.embedding_norm", "output_norm"),
    ("model.hyper_connection_mixer.hc_norm", "output_hc_norm"),
    ("model.hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
    ("model.hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
    ("lm_head", "output"),
];

/// What a GGUF file calls the tensor that transformers calls `name`.
pub(in crate::arch) fn tensor_name(name: &str) -> String {
    let translate = |table: &[(&str, &str)], name: &str| {
        let module = name.strip_suffix(".weight").or(name.strip_suffix(".bias")).unwrap_or(name);
        // Mamba-2 and its hybrids call a layer of any kind by one of these two names.
        let in_layer = module.strip_prefix("mixer.").or(module.strip_prefix("mamba."));
        let is_ours = |ours: &str| {
            in_layer.map_or(ours == module, |name| ours.split_once('.').is_some_and(|(_, own)| own == name))
        };
        let found = table.iter().find(|&&(ours, _)| is_ours(ours));
        found.map_or(name.into(), |(_, theirs)| format!("{theirs}{}", &name[module.len()..]))
    };
    match name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((block, rest)) if rest.starts_with("attn.") || rest.starts_with("ffn.") => {
            format!("blk.{block}.{}", rwkv_low_rank(rest).unwrap_or_else(|| translate(RWKV_TENSORS, rest)))
        }
        Some((block, rest)) => {
            format!("blk.{block}.{}", translate(BLOCK_TENSORS, &rest.replace("feed_forward.", "mlp.")))
        }
        None => translate(OUTER_TENSORS, name),
    }
}

/// A GGUF file numbers the bias and the two matrices of each.
fn rwkv_low_rank(name: &str) -> Option<String> {
    let (letter, part) = name.strip_prefix("attn.")?.split_once("_lora.lora.")?;
    let number = ["2.bias", "0.weight", "2.weight"].iter().position(|&own| own == part)?;
    Some(format!("time_mix_{letter}{number}.weight"))
}

/// Whether a tensor belongs to a draft block, which follows the model's own `blocks`.
pub(in crate::arch) fn is_past_block(name: &str, blocks: usize) -> bool {
    let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
    block.is_some_and(|block| block >= blocks)
}
