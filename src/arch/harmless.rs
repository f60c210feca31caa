//! The fields of any config that are known to change no result. A name counts only as a whole: a fork may give any
//! meaning to one that merely looks like these.

use serde_json::Value;

#[rustfmt::skip]
const WHATEVER_THEIR_VALUE: &[&str] = &[
    // Records.
    "_commit_hash", "_from_model_config", "_name_or_path", "architectures", "auto_map", "custom_pipelines", "dtype",
    "finetuning_task", "id2label", "is_decoder", "is_llama_config", "label2id", "model_name", "model_type",
    "name_or_path", "num_labels", "prefix", "problem_type", "task_specific_params", "tokenizer_class", "torch_dtype",
    "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_fixed_mtp", "unsloth_version",
    // Training.
    "attention_dropout", "attn_pdrop", "classifier_dropout", "dropout", "embd_pdrop", "gradient_checkpointing",
    "hidden_dropout", "hidden_dropout_prob", "initializer_range", "loss_type", "pretraining_tp", "resid_pdrop",
    "router_aux_loss_coef", "tf_legacy_loss", "use_l2warp",
    // Kernels, and what a call returns.
    "_attn_implementation", "_attn_implementation_autoset", "_attn_implementation_internal", "_experts_implementation",
    "attn_implementation", "attn_mode", "chunk_size_feed_forward", "fuse_cross_entropy", "fuse_linear_cross_entropy",
    "fuse_norm", "fuse_swiglu", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict",
    "torchscript", "use_bfloat16", "use_cache",
    // Biases are used where they are stored, and a model with no softmax layer has no limit on its positions.
    "conv_bias", "max_position_embeddings",
    // Images, which are never given.
    "image_token_id", "language_model_only", "video_token_id", "vision_config", "vision_end_token_id",
    "vision_start_token_id",
    // Other tokens, and the settings of generation, which transformers takes from `generation_config.json`.
    "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id", "mask_token_id", "pad_token_id",
    "sep_token_id", "unk_token_id",
    "bad_words_ids", "begin_suppress_tokens", "diversity_penalty", "do_sample", "early_stopping",
    "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "length_penalty", "max_length", "min_length",
    "no_repeat_ngram_size", "num_beam_groups", "num_beams", "num_return_sequences", "output_scores",
    "remove_invalid_values", "repetition_penalty", "return_dict_in_generate", "suppress_tokens", "temperature", "top_k",
    "top_p", "typical_p",
];

/// Each switches on what the model does not do anyway. Any other flag might switch off something that it does.
#[rustfmt::skip]
const WHEN_FALSE: &[&str] = &[
    "add_cross_attention", "attention_bias", "is_encoder_decoder", "mlp_bias", "rope_interleaved", "share_conv_kernel",
    "tie_encoder_decoder", "use_bidirectional_attention", "use_sliding_window",
];

const WHEN_TRUE: &[&str] = &["is_causal"];

/// Null and an empty object set nothing.
pub(super) fn is_harmless(name: &str, value: &Value) -> bool {
    WHATEVER_THEIR_VALUE.contains(&name)
        || match value {
            Value::Null => true,
            Value::Bool(flag) => if *flag { WHEN_TRUE } else { WHEN_FALSE }.contains(&name),
            other => other.as_object().is_some_and(|fields| fields.is_empty()),
        }
}
