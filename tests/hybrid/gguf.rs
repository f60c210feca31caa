//! GGUF files give what their folders give.

use linattn::{LanguageModel, Loader, Model, Precision, Quantization, Result};
use linattn_kernels::Storage;
use serde_json::json;
use tempfile::tempdir;

use crate::{
    checkpoint::{Checkpoint, EXPERTS, MODEL_TYPES, WIDTH, ids},
    common::{Random, assert_close, assert_fails, assert_same_bits, files::named, gguf::GgufWriter},
    convert::{convert, merge},
    logits,
};

fn load_with(loader: Loader, file: &GgufWriter) -> Result<LanguageModel> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    file.write(&path);
    loader.load_language_model(path)
}

pub fn load(file: &GgufWriter) -> Result<LanguageModel> {
    load_with(Loader::new(), file)
}

#[track_caller]
pub fn assert_same_model(file: &GgufWriter, checkpoint: &Checkpoint) {
    let ids = ids(0, 30);
    assert_close(&logits(&load(file).unwrap(), &ids), &logits(&checkpoint.load().unwrap(), &ids), 2e-5);
}

#[test]
fn every_architecture_matches_its_folder() {
    for model_type in &MODEL_TYPES[..4] {
        let checkpoint = Checkpoint::new(model_type);
        assert_same_model(&convert(&checkpoint), &checkpoint);
    }
}

#[test]
fn merged_projections_and_draft_blocks_change_nothing() {
    let checkpoint = Checkpoint::new("qwen3_5_text");
    let mut file = convert(&checkpoint);
    merge(&mut file, 0, &["attn_qkv", "attn_gate"], "attn_qkv_gate");
    merge(&mut file, 0, &["ssm_beta", "ssm_alpha"], "ssm_beta_alpha");
    merge(&mut file, 1, &["attn_q", "attn_k", "attn_v"], "attn_qkv");
    file.floats("blk.2.nextn.enorm.weight", &[WIDTH], &[1.0; WIDTH]);
    assert_fails(load(&file), &["block_count is 2", "blk.2"]);
    file.set("qwen35.block_count", 3u32).set("qwen35.nextn_predict_layers", 1u32);
    file.set("qwen35.attention.recurrent_layers", vec![true, false, false]).remove("qwen35.full_attention_interval");
    assert_same_model(&file, &checkpoint);
}

#[test]
fn rope_scaling_matches_the_folder() {
    let plain = Checkpoint::new("llama");
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 100});
    let mut file = convert(&plain);
    file.set("llama.rope.scaling.type", "yarn").set("llama.rope.scaling.factor", 4f32);
    file.set("llama.rope.scaling.original_context_length", 100u32);
    assert_same_model(&file, &plain.clone().with(json!({"rope_parameters": yarn})));

    let mut file = convert(&plain);
    file.floats("rope_freqs.weight", &[4], &[2.0; 4]);
    assert_same_model(&file, &plain.with(json!({"rope_scaling": {"type": "linear", "factor": 2}})));
}

#[test]
fn a_quantised_file_is_its_folder_quantised() {
    let (checkpoint, ids) = (Checkpoint::new("llama"), ids(0, 30));
    let mut file = convert(&checkpoint);
    for tensor in std::mem::take(&mut file.tensors) {
        let storage = if tensor.shape.len() == 2 { Storage::Q4_0 } else { Storage::F32 };
        let mut values = vec![0.0; tensor.bytes.len() / 4];
        let mut bytes = vec![0; storage.row_bytes(values.len())];
        Storage::F32.decode(&tensor.bytes, &mut values);
        storage.encode(&values, &mut bytes);
        file.tensor(&tensor.name, &tensor.shape, storage, bytes);
    }
    let (from_file, rounded) =
        (load(&file).unwrap(), checkpoint.load_with(Loader::new().quantize(Quantization::Q4_0)).unwrap());
    assert_eq!(from_file.precision(), Precision::Fast);
    assert_same_bits(&logits(&from_file, &ids), &logits(&rounded, &ids));
    assert_fails(load_with(Loader::new().quantize(Quantization::Q8_0), &file), &["already q4_0"]);
}

#[test]
fn nvfp4_matrices_have_a_scale_for_each_expert() {
    let mut checkpoint = Checkpoint::new("qwen3_5_moe_text").with(json!({"moe_intermediate_size": 64}));
    for tensor in checkpoint.tensors.iter_mut().filter(|tensor| tensor.name.contains(".experts.")) {
        *tensor = named(&tensor.name, &if tensor.name.contains("down") { [WIDTH, 64] } else { [64, WIDTH] });
    }
    let (mut file, random) = (convert(&checkpoint), &mut Random::new(0));
    file.set("qwen35moe.expert_feed_forward_length", 64u32);
    file.tensors.retain(|tensor| tensor.name != "blk.1.ffn_down_exps.weight");
    let (shape, scales) = ([EXPERTS, WIDTH, 64], [0.01, 0.003, 0.02, 0.007, 0.001]);
    let bytes: Vec<_> =
        (0..EXPERTS * WIDTH * 36).map(|at| random.between(0, if at % 36 < 4 { 0x40 } else { 255 }) as u8).collect();
    let (mut plain, mut values) = (file.clone(), vec![0.0; EXPERTS * WIDTH * 64]);
    Storage::Nvfp4.decode(&bytes, &mut values);
    values.iter_mut().enumerate().for_each(|(at, value)| *value *= scales[at / (WIDTH * 64)]);
    plain.floats("blk.1.ffn_down_exps.weight", &shape, &values);
    file.tensor("blk.1.ffn_down_exps.weight", &shape, Storage::Nvfp4, bytes);
    file.floats("blk.1.ffn_down_exps.scale", &[EXPERTS], &scales).floats(
        "blk.1.ffn_down_exps.input_scale",
        &[EXPERTS],
        &scales,
    );
    let (ids, exact) = (ids(0, 30), load_with(Loader::new().precision(Precision::Exact), &file).unwrap());
    assert_close(&logits(&exact, &ids), &logits(&load(&plain).unwrap(), &ids), 2e-5);
    assert_close(&logits(&load(&file).unwrap(), &ids[..1]), &logits(&exact, &ids[..1]), 2e-2);
}

#[test]
fn any_part_of_a_split_file_opens_it() {
    let (file, folder) = (convert(&Checkpoint::new("qwen3_next")), tempdir().unwrap());
    for part in file.write_split(folder.path(), "model", 3) {
        assert!(LanguageModel::is_at(&part).unwrap());
        assert_eq!(LanguageModel::load(&part).unwrap().fingerprint(), load(&file).unwrap().fingerprint());
        assert_fails(Model::load(&part), &["LanguageModel"]);
    }
    assert_fails(LanguageModel::load(&folder), &["model-00001-of-00003.gguf"]);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let good = convert(&Checkpoint::new("qwen3_5_text"));
    let changed = |change: &dyn Fn(&mut GgufWriter) -> &mut GgufWriter| load(change(&mut good.clone()));
    assert_fails(changed(&|file| file.set("general.architecture", "gemma3")), &["model.gguf", "gemma3", "qwen35moe"]);
    assert_fails(changed(&|file| file.set("qwen35.attention.scale", 0.5f32)), &["qwen35.attention.scale"]);
    assert_fails(changed(&|file| file.set("qwen35.attention.causal", false)), &["qwen35.attention.causal"]);
    assert_fails(changed(&|file| file.set("qwen35.attention.use_rope", false)), &["qwen35.attention.use_rope"]);
    assert_fails(changed(&|file| file.set("qwen35.first_rotated_layer", 0u32)), &["qwen35.first_rotated_layer"]);
    assert_fails(changed(&|file| file.set("qwen35.attention.sliding_window", 8u32)), &["sliding_window"]);
    changed(&|file| file.set("qwen35.attention.sliding_window", 0u32).set("qwen35.attention.clamp_kqv", 0f32)).unwrap();
    assert_fails(changed(&|file| file.set("qwen35.rope.scaling.type", "longrope")), &["longrope"]);
    assert_fails(changed(&|file| file.remove("qwen35.ssm.group_count")), &["qwen35.ssm.group_count"]);
    assert_fails(changed(&|file| file.set("qwen35.attention.head_count", 0u32)), &["head_count"]);
    assert_fails(changed(&|file| file.set("qwen35.embedding_length", 64u32)), &["token_embd.weight", "64"]);
    assert_fails(changed(&|file| file.set("qwen35.block_count", u32::MAX)), &["blocks", "limit"]);
    assert_fails(changed(&|file| file.floats("blk.0.extra", &[1], &[0.0])), &["no use for", "blk.0.extra"]);

    let mut file = good.clone();
    let tensor = file.tensors.iter_mut().find(|tensor| tensor.name == "blk.1.attn_q.weight").unwrap();
    tensor.bytes[4 * (9 * WIDTH + 2)..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    assert_fails(load(&file), &["blk.1.attn_q.weight", "NaN at position [9, 2]"]);
}
