//! GGUF files on the hub.

use super::{Commit, Hub, files::OFFLINE};
use crate::{assert_exit, common::gguf::GgufWriter};

/// A Llama of one layer, without a tokenizer.
pub fn model() -> GgufWriter {
    let mut file = GgufWriter::new();
    file.set("general.architecture", "llama").set("llama.attention.layer_norm_rms_epsilon", 1e-5f32);
    file.set("llama.block_count", 1u32).set("llama.attention.head_count", 1u32);
    for key in ["context_length", "embedding_length", "feed_forward_length"] {
        file.set(&format!("llama.{key}"), 4u32);
    }
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
        file.floats(&format!("{name}.weight"), &[4], &[1.0; 4]);
    }
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"] {
        file.floats(&format!("blk.0.{name}.weight"), &[4, 4], &[0.5; 16]);
    }
    file.floats("token_embd.weight", &[4, 4], &[0.5; 16]);
    file
}

#[test]
fn a_type_picks_a_gguf_file_with_all_its_parts() {
    let parts = ["Q8_0/my model-Q8_0-00001-of-00002.gguf", "Q8_0/my model-Q8_0-00002-of-00002.gguf"];
    let files = ["config.json", "m-Q4_K_M.gguf", "m-F16.gguf", "mmproj-Q8_0.gguf", parts[0], parts[1]];
    let contents = vec![model(); 4].into_iter().chain(model().split(2)).map(|file| file.to_bytes());
    let hub =
        Hub::of(files.iter().zip(contents).fold(Commit::empty(), |commit, (file, bytes)| commit.with(file, bytes)));
    let opens = |name: &str, settings: &[(&str, &str)]| {
        hub.command(&format!("info {name} --download"))
            .envs(settings.iter().copied())
            .output()
            .unwrap()
            .status
            .success()
    };
    assert_exit(hub.score("owner/name:Q2_K"), 1, &["Q2_K", ":Q8_0, :F16, :Q4_K_M"]);
    let cached = || files.map(|file| hub.snapshot(file).exists());

    assert!(opens("owner/name@v1:q8_0", &[]));
    assert_eq!(cached(), [false, false, false, false, true, true]);
    assert!(opens("owner/name:Q8_0@v1", OFFLINE) && !opens("owner/name@v1", OFFLINE));

    assert!(opens("owner/name", &[]));
    assert_eq!(cached(), [false, true, false, false, true, true]);
    assert!(opens("owner/name", OFFLINE));
}

#[test]
fn what_a_header_rules_out_is_not_downloaded() {
    let mut unknown_type = model();
    unknown_type.tensors[0].ggml_type = 15;
    for (file, cause) in [
        (&*model().set("general.architecture", "made_up"), "made_up"),
        (model().set("llama.made_up", 1u32), "llama.made_up"),
        (model().set("llama.feed_forward_length", 8u32), "ffn_gate"),
        (model().floats("blk.0.made_up", &[1], &[1.0]), "blk.0.made_up"),
        (model().set("tokenizer.ggml.model", "made_up"), "tokenizer \"made_up\""),
        (&unknown_type, "Q8_K"),
    ] {
        let hub = Hub::of(Commit::empty().with("m.gguf", file.to_bytes()));
        assert_exit(hub.score("owner/name"), 1, &[cause]);
        assert!(!hub.cached("blobs").exists());
    }
}
