//! Every field is honoured, ignored or refused.

use linattn::{Batch, Output};
use serde_json::{Value, json};

use crate::{
    checkpoint::{Checkpoint, MODEL_TYPES, ids},
    common::{assert_close, assert_fails, engines},
};

fn check(model_type: &str, variants: Value) {
    let (ids, mut fingerprints) = (ids(0, 35), Vec::new());
    for fields in variants.as_array().unwrap() {
        println!("{model_type} with {fields}");
        let mut checkpoint = Checkpoint::new(model_type, fields.clone());
        let (model, batch) = (checkpoint.load().unwrap(), Batch::new(&ids, 1, ids.len()));
        let expected = checkpoint.logits(&ids);
        let reference: Vec<_> = model.forward_reference(batch).unwrap().iter().map(|&value| value as f32).collect();
        assert_close(&reference, &expected, 1e-6);
        for engine in engines() {
            assert_close(&model.forward(&engine, batch, Output::Logits).unwrap(), &expected, 3e-5);
        }
        assert!(!fingerprints.contains(&model.fingerprint()), "another model would take this one's states");
        fingerprints.push(model.fingerprint());
    }
}

#[test]
fn fields_of_every_architecture() {
    for model_type in MODEL_TYPES {
        let variants = json!([
            {},
            {"tie_word_embeddings": true},
            {"norm_eps": 0.01},
            {"rms_norm_eps": 0.02},
            {"intermediate_size": null, "num_hidden_layers": 1, "hidden_ratio": 17},
            {"num_heads": 3, "expand_v": 1.5},
        ]);
        check(model_type, variants);
    }
}

#[test]
fn linear_attn() {
    let variants = json!([
        {"tie_feature_map_qk": true, "num_heads": 4, "num_kv_heads": 2},
        {"feature_map": "identity", "expand_k": 0.5, "elementwise_affine": false},
        {"feature_map": "relu", "norm_feature_map": true, "elementwise_affine": null},
        {"feature_map": "elu", "norm_feature_map": true, "num_kv_heads": 1, "norm_eps": 0.01},
        {"feature_map": "elu", "norm_q": true, "norm_eps": 0.01},
        {"feature_map": "elu", "norm_k": true},
    ]);
    check("linear_attn", variants);
}

#[test]
fn gla() {
    let mut variants = vec![
        json!({"use_short_conv": true, "num_heads": 4, "num_kv_heads": 2, "expand_k": 1}),
        json!({"use_short_conv": true, "conv_size": 2, "feature_map": "relu"}),
        json!({"use_output_gate": false}),
        json!({"fuse_norm": false}),
        json!({"elementwise_affine": false}),
        json!({"clamp_min": -0.04}),
    ];
    variants.extend(["swish", "sigmoid", "logsigmoid", "sqrelu", "gelu"].map(|name| json!({"feature_map": name})));
    check("gla", variants.into());
}

#[test]
fn delta_net() {
    let variants = json!([
        {"use_short_conv": false},
        {"use_gate": true, "conv_size": 7, "conv_bias": true},
        {"allow_neg_eigval": true, "conv_size": 1},
        {"use_beta": false, "qk_activation": "identity"},
        {"use_beta": false, "allow_neg_eigval": true, "qk_norm": "sum"},
        {"qk_activation": "relu", "use_short_conv": false, "expand_k": 2},
        {"qk_activation": "elu", "qk_norm": "sum"},
    ]);
    check("delta_net", variants);
}

#[test]
fn gated_deltanet() {
    let variants = json!([
        {"use_short_conv": false, "use_gate": false},
        {"num_v_heads": 6, "expand_v": 0.5},
        {"allow_neg_eigval": true},
        {"output_gate_activation": "sigmoid"},
    ]);
    check("gated_deltanet", variants);
}

fn with_fields(model_type: &str, fields: Value) -> linattn::Result<linattn::LanguageModel> {
    let mut checkpoint = Checkpoint::new(model_type, json!({}));
    fields.as_object().unwrap().iter().for_each(|(name, value)| checkpoint.config[name] = value.clone());
    checkpoint.load()
}

#[test]
fn fields_that_change_nothing_are_ignored() {
    let everywhere = json!({"attn": {"layers": [], "num_heads": 2}, "attn_mode": "fused_recurrent", "use_l2warp": true,
        "attnres_block_size": null, "fuse_linear_cross_entropy": true, "initializer_range": 0.006, "hidden_act": "swish",
        "torch_dtype": "float32", "_name_or_path": "x", "transformers_version": "4.49.0", "norm_first": true, "chunk_size": 64,
        "hidden_dropout": 0.1, "max_position_embeddings": 8, "pad_token_id": 0, "eos_token_id": 5, "pruned_heads": {}});
    let particular = [
        json!({"num_kv_heads": null}),
        json!({"use_gk": false, "use_gv": true, "share_conv_kernel": true, "conv_size": 3, "feature_map": null}),
        json!({"use_output_norm": false, "elementwise_affine": true}),
        json!({"expand_k": 1, "qk_norm": "l2", "qk_activation": "silu", "use_beta": true, "use_output_norm": true}),
    ];
    for (model_type, particular) in MODEL_TYPES.into_iter().zip(particular) {
        let [plain, a, b] = [json!({}), everywhere.clone(), particular].map(|fields| with_fields(model_type, fields));
        assert_eq!([a.unwrap().fingerprint(), b.unwrap().fingerprint()], [plain.unwrap().fingerprint(); 2]);
    }
}

#[test]
fn other_fields_are_refused_by_name() {
    for (model_type, fields) in [
        ("gla", json!({"attn": {"layers": [9], "num_heads": 2}})),
        ("gla", json!({"attn": {"layers": [1], "num_heads": 2, "window_size": 0}})),
        ("gla", json!({"attn": {"layers": [1], "num_heads": 2, "use_alibi": true}})),
        ("gla", json!({"attn": [{"layers": []}, {"layers": [0]}]})),
        ("gla", json!({"attnres_block_size": 2})),
        ("gla", json!({"use_rope": true})),
        ("gla", json!({"quantization_config": {"bits": 4}})),
        ("gla", json!({"feature_map": "hedgehog"})),
        ("gla", json!({"num_kv_heads": 3})),
        ("gla", json!({"expand_k": 0.3})),
        ("gla", json!({"expand_v": -1})),
        ("gla", json!({"expand_v": 1e30})),
        ("gla", json!({"use_output_gate": "yes"})),
        ("gla", json!({"model_type": "mamba"})),
        ("gla", json!({"model_type": "linattn"})),
        ("linear_attn", json!({"feature_map": "dpfp"})),
        ("linear_attn", json!({"hidden_act": "powlu"})),
        ("linear_attn", json!({"num_heads": 0})),
        ("linear_attn", json!({"num_heads": 5})),
        ("linear_attn", json!({"norm_eps": -1})),
        ("delta_net", json!({"share_conv_kernel": true})),
        ("delta_net", json!({"qk_norm": "max"})),
        ("delta_net", json!({"conv_size": 0})),
        ("delta_net", json!({"vocab_size": 1u64 << 40})),
        ("delta_net", json!({"num_hidden_layers": 100_000})),
        ("gated_deltanet", json!({"num_v_heads": 3})),
        ("gated_deltanet", json!({"expand_v": 1.25})),
        ("gated_deltanet", json!({"output_gate_activation": "tanh"})),
        ("gated_deltanet", json!({"eos_token_id": "</s>"})),
    ] {
        let name = fields.as_object().unwrap().keys().next().unwrap().clone();
        assert_fails(with_fields(model_type, fields), &["config.json", &name]);
    }
}

#[test]
fn special_ids_come_from_the_config() {
    for (fields, bos, eos) in [
        (json!({}), Some(1), &[2][..]),
        (json!({"bos_token_id": null, "eos_token_id": [0, 36, 37]}), None, &[0, 36]),
        (json!({"bos_token_id": -1, "eos_token_id": null}), None, &[]),
    ] {
        let model = with_fields("gla", fields).unwrap();
        assert_eq!((model.bos_token_id(), model.eos_token_ids()), (bos, eos));
    }
}
