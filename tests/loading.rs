//! Model folders, as people have them and as they break.

mod common;

use std::fs;

use common::{
    Random, assert_fails, engine,
    files::{LAYER_CONFIG, Named, in_memory, layer, named, renamed, write_model},
    values,
};
use linattn::{
    Batch, BlockConfig, Config, Error, LanguageModel, Loader, MlpKind, Model, NormKind, Placement, Result, Tensors,
};
use safetensors::Dtype;
use tempfile::{TempDir, tempdir};

fn folder(config: &str, tensors: &[Named], dtype: Dtype) -> TempDir {
    let folder = tempdir().unwrap();
    write_model(folder.path(), config, tensors, dtype);
    folder
}

fn load(tensors: &[Named]) -> Result<Model> {
    Model::load(folder(LAYER_CONFIG, tensors, Dtype::F32))
}

/// The same output, and each other's states.
#[track_caller]
fn assert_is_the_plain_layer(model: Result<Model>) {
    let (model, plain) = (model.unwrap(), Model::from_tensors(&Config::new(8, 2), &in_memory(&layer(8)), "").unwrap());
    let x = values(0, 5 * 8);
    let resumed = model.advance(&engine(), Batch::new(&x, 1, 5), &mut [plain.new_state().unwrap()]);
    assert_eq!(resumed.unwrap(), plain.forward(&engine(), Batch::new(&x, 1, 5)).unwrap());
}

fn kizzasi_layer(shape: &[usize]) -> Vec<Named> {
    let transposed = |weight: &Named| Named {
        name: format!("w_{}", &weight.name[..1]),
        shape: shape.into(),
        values: (0..64).map(|i| weight.values[i % 8 * 8 + i / 8]).collect(),
    };
    layer(8).iter().map(transposed).collect()
}

#[test]
fn every_float_type_and_every_way_to_name_the_folder() {
    for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::F64] {
        let folder = folder(LAYER_CONFIG, &layer(8), dtype);
        ["", "config.json", "model.safetensors"]
            .iter()
            .for_each(|name| assert_is_the_plain_layer(Model::load(folder.path().join(name))));
    }
    assert_fails(
        Model::load(folder(LAYER_CONFIG, &layer(8), Dtype::I32)),
        &["model.safetensors", "q_proj.weight", "I32"],
    );
}

#[test]
fn kizzasi_matrices_square_or_flat() {
    assert_is_the_plain_layer(load(&kizzasi_layer(&[8, 8])));
    assert_is_the_plain_layer(load(&kizzasi_layer(&[64])));
    let prefixed = in_memory(&renamed(&kizzasi_layer(&[64]), |name| format!("attn_{name}")));
    assert_is_the_plain_layer(Model::from_tensors(&Config::new(8, 2), &prefixed, "attn_"));
    assert_fails(load(&kizzasi_layer(&[4, 16])), &["w_q", "[8, 8]", "[4, 16]"]);
    assert_fails(load(&kizzasi_layer(&[64])[..3]), &["\"w_o\"", "missing"]);
}

#[test]
fn pytorch_wrappers_are_ignored() {
    for wrapper in ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."] {
        assert_is_the_plain_layer(load(&renamed(&layer(8), |name| format!("{wrapper}{name}"))));
    }
    let twice = [layer(8), renamed(&layer(8), |name| format!("module.{name}"))].concat();
    assert_fails(load(&twice), &["same weight"]);
}

#[test]
fn a_prefix_picks_one_layer_from_a_larger_file() {
    let wanted = renamed(&layer(8), |name| format!("module.blocks.1._orig_mod.{name}"));
    let others = renamed(&layer(4), |name| format!("module.blocks.10.{name}"));
    let folder = folder("not read", &[wanted, others].concat(), Dtype::F32);
    for prefix in ["blocks.1", "blocks.1.", "module.blocks.1"] {
        assert_is_the_plain_layer(Loader::new().config(Config::new(8, 2)).prefix(prefix).load(&folder));
    }
    assert_fails(
        Loader::new().config(Config::new(8, 2)).prefix("blocks.2.").load(&folder),
        &["blocks.2.q_proj.weight"],
    );
    assert_fails(load(&renamed(&layer(8), |name| format!("attn.{name}"))), &["under the prefix \"attn.\""]);
}

#[test]
fn faulty_tensors_are_named() {
    let missing =
        assert_fails(load(&layer(8)[1..]), &["model.safetensors", "\"q_proj.weight\"", "[8, 8]", "k_proj.weight"]);
    assert!(matches!(missing.root(), Error::MissingTensor { .. }));
    assert_fails(load(&layer(6)), &["q_proj.weight", "expected shape [8, 8], found [6, 6]"]);
    assert_fails(load(&[layer(8), vec![named("v_proj.bias", &[7])]].concat()), &["v_proj.bias", "[8]", "[7]"]);
    let unused = assert_fails(load(&[layer(8), vec![named("gate.weight", &[2])]].concat()), &["gate.weight"]);
    assert!(matches!(unused.root(), Error::UnusedTensors { .. }));
    for (value, word) in [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "-inf")] {
        let mut tensors = layer(8);
        tensors[2].values[21] = value;
        assert_fails(load(&tensors), &["v_proj.weight", word, "[2, 5]"]);
    }
}

#[test]
fn configs_have_defaults_and_survive_editors() {
    let text = r#"{"model_type": "linattn", "format_version": 1, "d_model": 8, "n_heads": 2, "n_layers": 3,
        "block": {"norm": "layer", "placement": "post", "mlp": "swiglu", "d_ff": 20}}"#;
    let block = BlockConfig::new(NormKind::Layer, Placement::Post).with_mlp(MlpKind::SwiGlu, 20);
    for text in [text.into(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
        assert_eq!(Config::from_json(&text).unwrap(), Config::new(8, 2).with_blocks(3, block.clone()));
    }
}

#[test]
fn faulty_configs_are_explained() {
    for (fields, words) in [
        (r#""d_model": 8, "n_heads": 2, "heads": 1"#, "unknown field `heads`"),
        (r#""d_model": 8, "n_heads": 2, "block": {"dff": 1}"#, "unknown field `dff`"),
        (r#""d_model": 8, "n_heads": 2, "n_heads": 4"#, "duplicate field"),
        (r#""d_model": "8", "n_heads": 2"#, "d_model: invalid type"),
        (r#""d_model": 8, "n_heads": 2, "block": {"d_ff": true}"#, "block.d_ff: invalid type"),
        (r#""d_model": 8, "n_heads": 2, "\u001b[2J": 1"#, r"\u{1b}[2J"),
        (r#""d_model": 8"#, "missing field `n_heads`"),
        (r#""d_model": 8, "n_heads": 3"#, "not a multiple"),
        (r#""d_model": 0, "n_heads": 0"#, "at least 1"),
        (r#""d_model": 99999999999, "n_heads": 1"#, "limit"),
        (r#""d_model": 65536, "n_heads": 4096, "n_layers": 4000, "block": {}"#, "number of weights"),
        (r#""d_model": 8, "n_heads": 2, "mode": "acausal""#, "`bidirectional`"),
        (r#""d_model": 8, "n_heads": 2, "eps": -1"#, "eps must be"),
        (r#""d_model": 8, "n_heads": 2, "n_layers": 2"#, "needs a block"),
        (r#""format_version": 3, "later": true"#, "format_version 3"),
    ] {
        let config = format!(r#"{{"model_type": "linattn", {fields}}}"#);
        assert_fails(Model::load(folder(&config, &layer(8), Dtype::F32)), &["config.json", words]);
    }
    assert_fails(Config::from_json(r#"{"model_type": "gpt2", "hidden_size": 1}"#), &["\"gpt2\" is not supported"]);
}

#[test]
fn a_header_may_start_with_spaces() {
    let folder = folder(LAYER_CONFIG, &layer(8), Dtype::F32);
    let path = folder.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    fs::write(path, [&(u64::from_le_bytes(*length) + 3).to_le_bytes()[..], b"   ", rest].concat()).unwrap();
    assert_is_the_plain_layer(Model::load(&folder));
}

#[test]
fn a_git_lfs_pointer_is_recognised() {
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 739848\n", 0);
    for name in ["config.json", "model.safetensors", "model.gguf"] {
        let folder = folder(LAYER_CONFIG, &layer(8), Dtype::F32);
        let path = folder.path().join(name);
        fs::write(&path, &pointer).unwrap();
        match name {
            "model.gguf" => assert_fails(LanguageModel::load(path), &[name, "git-lfs"]),
            _ => assert_fails(Model::load(&folder), &[name, "git-lfs"]),
        };
    }
}

#[test]
fn control_characters_in_a_path_are_escaped() {
    let message = Model::load("absent\u{1b}[2J\n").unwrap_err().to_string();
    assert!(message.starts_with(r"absent\u{1b}[2J\n: "), "{message:?}");
}

#[test]
fn seeded_weights_that_cannot_fit_are_an_error() {
    let config = Config::new(1 << 16, 1 << 10).with_blocks(100, BlockConfig::default());
    assert_fails(Model::seeded(&config, 0), &["out of memory", "weights"]);
}

#[test]
fn pickles_get_advice() {
    let folder = folder(LAYER_CONFIG, &[], Dtype::F32);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    for start in [&b"PK\x03\x04\0\0\x08\x08\0\0"[..], b"\x80\x02\x8a\nl\xfc\x9cF\xf9 "] {
        let path = folder.path().join("pytorch_model.bin");
        fs::write(&path, start).unwrap();
        assert_fails(Model::load(&path), &["pytorch_model.bin", "pickle", "save_file"]);
        assert_fails(Model::load(&folder), &["pytorch_model.bin", "pickle", "save_file"]);
    }
}

#[test]
fn sizes_are_checked_against_the_file() {
    let folder = folder(LAYER_CONFIG, &layer(8), Dtype::F32);
    let path = folder.path().join("model.safetensors");
    let good = fs::read(&path).unwrap();
    let with_header_len = |len: u64| [&len.to_le_bytes(), &good[8..]].concat();
    for (bytes, words) in [
        (vec![], "not a safetensors file"),
        (with_header_len(u64::MAX), "limit"),
        (with_header_len(50_000_000), "ends inside its header"),
        (good[..good.len() - 1].to_vec(), "1024 bytes of data, but 1023 follow"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_fails(Tensors::open(&path), &["model.safetensors", words]);
    }
}

#[test]
fn damaged_files_give_an_error_or_a_working_model() {
    let folder = folder(LAYER_CONFIG, &layer(8), Dtype::F16);
    let (mut random, mut refused) = (Random::new(0), 0);
    for _ in 0..400 {
        let path = folder.path().join(random.pick(&["config.json", "model.safetensors"]));
        let good = fs::read(&path).unwrap();
        let mut bytes = good.clone();
        let any = random.between(0, 255) as u8;
        bytes[random.between(0, good.len() - 1)] = random.pick(&[any, b'0', b'9', b'-', b'[', 0xff]);
        fs::write(&path, bytes).unwrap();
        match Model::load(&folder) {
            Ok(model) => assert_eq!(model.forward(&engine(), Batch::new(&[1.0; 8], 1, 1)).unwrap().len(), 8),
            Err(error) => refused += usize::from(matches!(error, Error::File { .. })),
        }
        fs::write(&path, good).unwrap();
    }
    assert!(refused > 200);
}
