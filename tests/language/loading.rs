//! Checkpoints as people save them.

use std::{fs, path::Path};

use allocation_counter::measure;
use linattn::{Batch, Config, LanguageModel, Loader, Model, Output};
use safetensors::Dtype;
use serde_json::json;
use tempfile::tempdir;

use crate::{
    checkpoint::{Checkpoint, VOCAB, WIDTH, ids},
    common::{
        assert_close, assert_fails, engine,
        files::{Named, named, renamed, write_model},
    },
};

fn fingerprint(checkpoint: &Checkpoint) -> u128 {
    checkpoint.load().unwrap().fingerprint()
}

fn add(checkpoint: &mut Checkpoint, name: &str, tensor: Named) {
    checkpoint.tensors.insert(name.into(), Named { name: name.into(), ..tensor });
}

#[test]
fn every_float_type_gives_the_same_model() {
    let (mut checkpoint, folder, ids) = (Checkpoint::new("gated_deltanet", json!({})), tempdir().unwrap(), ids(0, 9));
    for dtype in [Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::F64] {
        checkpoint.write(folder.path(), dtype);
        let weights = fs::read(folder.path().join("model.safetensors")).unwrap();
        let model = LanguageModel::from_bytes(&format!("\u{feff}{}", checkpoint.config), &weights).unwrap();
        assert_eq!(model.fingerprint(), fingerprint(&checkpoint));
        let logits = model.forward(&engine(), Batch::new(&ids, 1, 9), Output::Logits).unwrap();
        assert_close(&logits, &checkpoint.logits(&ids), 1e-5);
    }
}

#[test]
fn bf16_is_never_held_wide() {
    let fields = json!({"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6});
    let (folder, mut model) = (tempdir().unwrap(), None);
    Checkpoint::new("gla", fields).write(folder.path(), Dtype::BF16);
    let stored = folder.path().join("model.safetensors").metadata().unwrap().len();
    let peak = measure(|| model = Some(LanguageModel::load(&folder).unwrap())).bytes_max;
    assert!(stored < peak && peak < stored * 5 / 4, "{peak} bytes for a file of {stored}");
}

#[test]
fn a_tied_head_may_be_stored_under_either_name_or_both() {
    let mut checkpoint = Checkpoint::new("gla", json!({"tie_word_embeddings": true}));
    let (expected, table) = (fingerprint(&checkpoint), checkpoint.tensors["model.embeddings.weight"].clone());
    add(&mut checkpoint, "lm_head.weight", named("other", &[VOCAB, WIDTH]));
    let (own_head, ids) = (checkpoint.load().unwrap(), ids(0, 9));
    assert!(matches!(own_head.warnings(), [warning] if warning.contains("tie_word_embeddings")));
    checkpoint.config["tie_word_embeddings"] = false.into();
    let [tied, untied] = [own_head, checkpoint.load().unwrap()]
        .map(|model| model.forward(&engine(), Batch::new(&ids, 1, 9), Output::Logits).unwrap());
    assert_eq!(tied, untied);
    checkpoint.config["tie_word_embeddings"] = true.into();
    add(&mut checkpoint, "lm_head.weight", table);
    assert_eq!(fingerprint(&checkpoint), expected);
    checkpoint.tensors.remove("model.embeddings.weight");
    assert_eq!(fingerprint(&checkpoint), expected);
}

#[test]
fn early_checkpoints_load() {
    let mut checkpoint = Checkpoint::new("gated_deltanet", json!({"num_hidden_layers": 1}));
    let expected = fingerprint(&checkpoint);
    let up = checkpoint.tensors.remove("model.layers.0.mlp.up_proj.weight").unwrap();
    assert_fails(checkpoint.load(), &["up_proj", "missing"]);
    let gate = checkpoint.tensors.get_mut("model.layers.0.mlp.gate_proj.weight").unwrap();
    gate.values.extend(up.values);
    gate.shape[0] *= 2;
    add(&mut checkpoint, "model.layers.0.attn.D", named("D", &[2]));
    assert_eq!(fingerprint(&checkpoint), expected);

    for layer in ["attn", "mlp"] {
        let norm = checkpoint.tensors.remove(&format!("model.layers.0.{layer}_norm.weight")).unwrap();
        add(&mut checkpoint, &format!("model.layers.0.{layer}.norm.weight"), norm);
    }
    let heads = checkpoint.config.as_object_mut().unwrap().remove("num_heads").unwrap();
    (checkpoint.config["num_attention_heads"], checkpoint.config["norm_first"]) = (heads, true.into());
    assert_eq!(fingerprint(&checkpoint), expected);
}

#[test]
fn prefixes_and_other_configs_apply() {
    let (checkpoint, folder) = (Checkpoint::new("delta_net", json!({"tie_word_embeddings": true})), tempdir().unwrap());
    let (tensors, config) = (checkpoint.tensors.values().cloned().collect::<Vec<_>>(), folder.path().join("other"));
    fs::write(&config, checkpoint.config.to_string()).unwrap();
    for (root, prefix) in [
        ("", ""),
        ("_orig_mod.model.", ""),
        ("_fsdp_wrapped_module.model._checkpoint_wrapped_module.", ""),
        ("student.model.", "student"),
    ] {
        write_model(folder.path(), "", &renamed(&tensors, |name| name.replacen("model.", root, 1)), Dtype::BF16);
        let model = Loader::new().config_file(&config).prefix(prefix).load_language_model(&folder).unwrap();
        assert_eq!(model.fingerprint(), fingerprint(&checkpoint));
    }
    assert_fails(Loader::new().config(Config::new(8, 2)).load_language_model(&folder), &["Config"]);
    assert_fails(Loader::new().config_file(&config).load(&folder), &["delta_net", "LanguageModel"]);
}

#[test]
fn weights_that_do_not_fit_are_refused() {
    const CONV: &str = "model.layers.1.attn.k_conv1d.weight";
    let good = Checkpoint::new("delta_net", json!({}));
    let damaged = |damage: &dyn Fn(&mut Checkpoint)| {
        let mut checkpoint = good.clone();
        damage(&mut checkpoint);
        checkpoint.load()
    };
    assert_fails(damaged(&|c| drop(c.tensors.remove("lm_head.weight"))), &["lm_head.weight", "missing"]);
    assert_fails(damaged(&|c| add(c, CONV, named(CONV, &[WIDTH, 1, 3]))), &[CONV, "[24, 1, 4]", "[24, 1, 3]"]);
    assert_fails(damaged(&|c| c.config["use_short_conv"] = false.into()), &["no use for", "conv1d"]);
    assert_fails(damaged(&|c| c.config["vocab_size"] = 40.into()), &["embeddings", "[40, 24]"]);
    let poisoned = damaged(&|c| c.tensors.get_mut("lm_head.weight").unwrap().values[WIDTH + 3] = f32::INFINITY);
    assert_fails(poisoned, &["model.safetensors", "lm_head.weight", "inf at position [1, 3]"]);
}

const INDEX: &str = "model.safetensors.index.json";

fn write_shards(folder: &Path, checkpoint: &Checkpoint, shards: &[&[Named]]) {
    let mut weight_map = json!({});
    for (index, tensors) in shards.iter().enumerate() {
        let shard = format!("model-{}-of-{}.safetensors", index + 1, shards.len());
        write_model(folder, &checkpoint.config.to_string(), tensors, Dtype::BF16);
        fs::rename(folder.join("model.safetensors"), folder.join(&shard)).unwrap();
        tensors.iter().for_each(|tensor| weight_map[&tensor.name] = shard.clone().into());
    }
    fs::write(folder.join(INDEX), json!({"metadata": {}, "weight_map": weight_map}).to_string()).unwrap();
}

#[test]
fn shards_load_as_one_file_does() {
    let (checkpoint, folder) = (Checkpoint::new("gla", json!({})), tempdir().unwrap());
    let (tensors, path) = (checkpoint.tensors.values().cloned().collect::<Vec<_>>(), |name| folder.path().join(name));
    write_shards(folder.path(), &checkpoint, &[&tensors[..1], &tensors[1..9], &tensors[9..]]);
    fs::write(path(INDEX), format!("\u{feff}{}", fs::read_to_string(path(INDEX)).unwrap())).unwrap();
    for name in ["", "config.json", INDEX, "model-2-of-3.safetensors"] {
        assert!(LanguageModel::is_at(path(name)).unwrap());
        assert_eq!(LanguageModel::load(path(name)).unwrap().fingerprint(), fingerprint(&checkpoint));
    }

    fs::remove_file(path("model-3-of-3.safetensors")).unwrap();
    assert_fails(LanguageModel::load(&folder), &["model-3-of-3.safetensors"]);
    write_shards(folder.path(), &checkpoint, &[&tensors[..9], &tensors[8..]]);
    assert_fails(LanguageModel::load(&folder), &["model-2-of-2", &tensors[8].name, "another shard"]);
    for (index, words) in [("{}", "weight_map"), (r#"{"weight_map": {"a": "sub/x.safetensors"}}"#, "beside the index")]
    {
        fs::write(path(INDEX), index).unwrap();
        assert_fails(LanguageModel::load(&folder), &[INDEX, words]);
    }
}

#[test]
fn other_models_are_not_language_models() {
    use crate::common::files::{LAYER_CONFIG, layer};

    let folder = tempdir().unwrap();
    assert_fails(LanguageModel::is_at(&folder), &["config.json"]);
    write_model(folder.path(), LAYER_CONFIG, &layer(8), Dtype::F32);
    assert!(!LanguageModel::is_at(&folder).unwrap() && Model::load(&folder).is_ok());
    assert_fails(LanguageModel::load(&folder), &["not a language model"]);
}
