//! Folders as they are published, and fields that are not supported.

use serde_json::json;

use crate::{
    checkpoint::{Checkpoint, D_FF, EXPERTS, WIDTH, ids},
    common::{assert_fails, assert_same_bits, files::Named},
    logits,
};

#[test]
fn a_folder_with_vision_and_draft_tensors_gives_its_language_model() {
    let plain = Checkpoint::new("qwen3_5_text");
    let mut published = plain.clone();
    published.config = json!({"model_type": "qwen3_5", "text_config": plain.config, "vision_config": {"depth": 1}, "image_token_id": 5});
    published
        .tensors
        .iter_mut()
        .for_each(|tensor| tensor.name = tensor.name.replace("model.", "model.language_model."));
    published.add("model.visual.blocks.0.norm1.weight", &[4]);
    published.add("mtp.fc.weight", &[4, 4]);
    assert_same_bits(&logits(&published.load().unwrap(), &ids(0, 9)), &logits(&plain.load().unwrap(), &ids(0, 9)));
    assert_fails(published.with(json!({"quantization_config": {"bits": 4}})).load(), &["quantization_config"]);
}

#[test]
fn stacked_experts_are_the_same_model() {
    let apart = Checkpoint::new("qwen3_5_moe_text");
    let mut stacked = apart.clone();
    stacked.tensors.retain(|tensor| !tensor.name.contains(".experts."));
    for at in ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"] {
        for (name, shape) in [("gate_up_proj", [EXPERTS, 2 * D_FF, WIDTH]), ("down_proj", [EXPERTS, WIDTH, D_FF])] {
            let own = apart
                .tensors
                .iter()
                .filter(|t| t.name.starts_with(at) && t.name.contains("down") == (name == "down_proj"));
            let values = own.flat_map(|tensor| tensor.values.clone()).collect();
            stacked.tensors.push(Named { name: format!("{at}.{name}"), shape: shape.into(), values });
        }
    }
    assert_eq!(stacked.load().unwrap().fingerprint(), apart.load().unwrap().fingerprint());
}

/// Saved states name their models by these.
#[test]
fn fingerprints_never_change() {
    let starts = crate::checkpoint::all_models().map(|model| format!("{:04x}", model.fingerprint() >> 112));
    assert_eq!(
        starts.collect::<Vec<_>>().join(" "),
        "0412 67e4 6392 be04 2ab3 9a74 0cd5 bcaa 3588 1efa b0dc 473e 8c9c 86ac 14cb 1699 fa90 56f3 567d 6f9b 2d76 e0fd \
         8edc b3d4 8dd6 9dfe"
    );
}

#[test]
fn a_field_that_changes_the_maths_changes_the_fingerprint() {
    let fingerprint = |fields| Checkpoint::new("qwen3_next").with(fields).load().unwrap().fingerprint();
    let mut seen = vec![fingerprint(json!({}))];
    assert_eq!(
        fingerprint(json!({"max_position_embeddings": 9, "mtp_num_hidden_layers": 1, "rope_scaling": null})),
        seen[0]
    );
    for fields in [
        json!({"rope_theta": 500}),
        json!({"partial_rotary_factor": 1}),
        json!({"rope_scaling": {"rope_type": "yarn", "factor": 2}}),
        json!({"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}),
        json!({"norm_topk_prob": false}),
        json!({"num_experts_per_tok": 3}),
        json!({"rms_norm_eps": 1e-5}),
    ] {
        let new = fingerprint(fields);
        assert!(!seen.contains(&new));
        seen.push(new);
    }
}

#[test]
fn fields_that_the_library_passes_over_change_no_logit() {
    let theta = json!({"rope_parameters": {"rope_theta": 500}});
    for (checkpoint, fields) in [
        (Checkpoint::new("llama").with(theta), json!({"rope_scaling": {}})),
        (crate::family::member("retnet"), json!({"use_short_conv": true})),
        (crate::family::member("rwkv7"), json!({"decay_low_rank_dim": null, "gate_low_rank_dim": null})),
    ] {
        let logits = |checkpoint: &Checkpoint| {
            let batch = linattn::Batch::new(&[3, 1, 4], 1, 3);
            checkpoint.load().unwrap().forward(&crate::common::engine(), batch, linattn::Output::Logits).unwrap()
        };
        assert_eq!(logits(&checkpoint), logits(&checkpoint.with(fields)));
    }
}

#[test]
fn other_fields_are_refused_by_name() {
    for (model_type, fields) in [
        ("llama", json!({"hidden_act": "gelu"})),
        ("llama", json!({"sliding_window": 16})),
        ("llama", json!({"rope_scaling": {"rope_type": "dynamic", "factor": 2}})),
        ("llama", json!({"rope_parameters": {"rope_type": "llama3", "factor": 2}})),
        ("llama", json!({"rope_parameters": {"rope_type": "linear", "factor": 0}})),
        ("llama", json!({"rope_parameters": {"long_factor": [1]}})),
        ("llama", json!({"rope_theta": -1})),
        ("llama", json!({"partial_rotary_factor": 0.5})),
        ("llama", json!({"num_key_value_heads": 3})),
        ("llama", json!({"max_position_embeddings": 0})),
        ("qwen3_5_text", json!({"attn_output_gate": false})),
        ("qwen3_5_text", json!({"layer_types": ["linear_attention", "sliding_attention"]})),
        ("qwen3_5_text", json!({"layer_types": ["linear_attention"]})),
        ("qwen3_5_text", json!({"linear_num_value_heads": 3})),
        ("qwen3_5_moe_text", json!({"num_experts_per_tok": 6})),
        ("qwen3_next", json!({"use_sliding_window": true})),
        ("qwen3_next", json!({"decoder_sparse_step": "all"})),
    ] {
        let name = fields.as_object().unwrap().keys().next().unwrap().clone();
        assert_fails(Checkpoint::new(model_type).with(fields).load(), &["config.json", &name]);
    }
}

#[test]
#[cfg(unix)]
fn a_model_that_cannot_fit_is_refused_before_it_is_read() {
    use std::fs;

    use linattn::LanguageModel;
    use tempfile::tempdir;

    // 400 billion weights are within the limit. The file is a hole, so it takes no space.
    let (folder, bytes) = (tempdir().unwrap(), 1_600_000_000_000u64);
    Checkpoint::new("llama").write(folder.path());
    let header = json!({"lm_head.weight": {"dtype": "F32", "shape": [400_000, 1_000_000], "data_offsets": [0, bytes]}});
    let (path, header) = (folder.path().join("model.safetensors"), header.to_string());
    fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(8 + header.len() as u64 + bytes).unwrap();
    assert_fails(LanguageModel::load(&folder), &["out of memory", "1600.0 GB"]);
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for (name, fields, words) in [
        ("mamba2", json!({"time_step_limit": [0.2, 0.1]}), "time_step_limit"),
        ("mamba2", json!({"n_groups": 4}), "n_groups 4"),
        ("mamba2", json!({"norm_eps": 1e-5, "norm_before_gate": true}), "flash-linear-attention"),
        ("nemotron", json!({"mamba_dt_limit": [0.2, 0.1], "time_step_limit": [0, 1]}), "time_step_limit"),
        ("granite", json!({"residual_multiplier": 0}), "residual_multiplier"),
        ("granite", json!({"position_embedding_type": "alibi"}), "alibi"),
        ("nemotron", json!({"hybrid_override_pattern": "----"}), "no layer that mixes"),
        ("nemotron", json!({"hybrid_override_pattern": "*M-?"}), "'?'"),
        ("nemotron", json!({"sliding_window": 16}), "sliding_window"),
        ("nemotron-moe", json!({"topk_group": 4}), "topk_group"),
        ("kda", json!({"lower_bound": 1}), "lower_bound"),
        ("rwkv7", json!({"value_dim": [32, 64]}), "value_dim"),
        ("rwkv7", json!({"attn": {"layers": [1], "num_heads": 2}}), "attn"),
    ] {
        assert_fails(crate::family::member(name).with(fields).load(), &[words]);
    }
}

#[test]
fn a_bare_infinity_is_read_but_a_nan_is_not() {
    let (checkpoint, folder) = (crate::family::member("mamba2"), tempfile::tempdir().unwrap());
    checkpoint.write(folder.path());
    let load = |field: &str| {
        let config = checkpoint.config.to_string().replacen('{', &format!("{{{field}, "), 1);
        std::fs::write(folder.path().join("config.json"), config).unwrap();
        linattn::LanguageModel::load(folder.path())
    };
    let unlimited = load(r#""time_step_limit": [0.0, Infinity]"#).unwrap();
    assert_eq!(unlimited.fingerprint(), checkpoint.load().unwrap().fingerprint());
    assert_fails(load(r#""layer_norm_epsilon": Infinity"#), &["layer_norm_epsilon"]);
    assert_fails(load(r#""layer_norm_epsilon": NaN"#), &["not a valid config"]);
}
