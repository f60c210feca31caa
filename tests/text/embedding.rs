//! Embedding models are read as their files declare.

use std::fs;

use linattn::{
    Batch, Output,
    text::{Pooling, TextModel},
};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{
    FOLDER,
    common::{assert_close, assert_fails, engine},
};

const TEXT: &str = "Amen.";
const START: u32 = 256;
const END: u32 = 257;

/// The built-in model with more files, or other ones.
fn folder(files: &[(&str, Value)]) -> TempDir {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("1")).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::copy(format!("{FOLDER}/{file}"), folder.path().join(file)).unwrap();
    }
    files.iter().for_each(|(file, json)| fs::write(folder.path().join(file), json.to_string()).unwrap());
    folder
}

fn modules(kinds: &[&str]) -> (&'static str, Value) {
    let module = |(at, kind)| json!({"path": format!("{at}"), "type": format!("sentence_transformers.models.{kind}")});
    ("modules.json", ["Transformer", "Pooling"].iter().chain(kinds).enumerate().map(module).collect())
}

fn embed(files: &[(&str, Value)], pooling: Pooling) -> linattn::Result<Vec<f32>> {
    TextModel::load(folder(files)).unwrap().embed(&engine(), &[TEXT], pooling)
}

/// The last hidden state of `text` and `end`.
fn last_state(text: &str, end: &[u32]) -> Vec<f32> {
    let (text_model, bytes) = (TextModel::load(FOLDER).unwrap(), text.bytes().map(u32::from));
    let ids: Vec<_> = [START].into_iter().chain(bytes).chain(end.iter().copied()).collect();
    let hidden = text_model.model().forward(&engine(), Batch::new(&ids, 1, ids.len()), Output::Hidden).unwrap();
    hidden[hidden.len() - text_model.model().d_model()..].into()
}

#[test]
fn the_declared_pooling_and_normalising_apply() {
    for (config, text) in [
        (json!({"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true}), TEXT),
        (json!({"pooling_mode": "lasttoken", "pooling_mode_max_tokens": true}), TEXT),
        (json!({"pooling_mode": ["cls"]}), ""),
    ] {
        let (config, state) = (("1/config.json", config), last_state(text, &[]));
        assert_close(&embed(&[modules(&[]), config.clone()], Pooling::Auto).unwrap(), &state, 1e-5);
        let length = state.iter().map(|value| value * value).sum::<f32>().sqrt();
        let unit: Vec<_> = state.iter().map(|value| value / length).collect();
        assert_close(&embed(&[modules(&["Normalize"]), config], Pooling::Auto).unwrap(), &unit, 1e-5);
    }
    let fingerprint = |mode| {
        let files = [modules(&[]), ("1/config.json", json!({"pooling_mode": mode}))];
        TextModel::load(folder(&files)).unwrap().tokenizer_fingerprint()
    };
    assert_ne!(fingerprint("max"), fingerprint("lasttoken"));
    assert_eq!(embed(&[], Pooling::Auto).unwrap(), embed(&[], Pooling::Mean).unwrap());
}

#[test]
fn a_text_has_the_prompt_the_length_and_the_end_token_that_are_declared() {
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(format!("{FOLDER}/tokenizer.json")).unwrap()).unwrap();
    let piece = |kind: &str, id: &str| json!({kind: {"id": id, "type_id": 0}});
    let token = |name: &str, id: u32| json!({"id": name, "ids": [id], "tokens": [name]});
    tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "pair": [],
        "single": [piece("SpecialToken", "<s>"), piece("Sequence", "A"), piece("SpecialToken", "</s>")],
        "special_tokens": {"<s>": token("<s>", START), "</s>": token("</s>", END)}});
    let flags = json!({"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": true, "add_eos_token": true});
    for end in [("tokenizer.json", tokenizer), ("tokenizer_config.json", flags)] {
        assert_close(&embed(std::slice::from_ref(&end), Pooling::Last).unwrap(), &last_state(TEXT, &[END]), 1e-5);
        let files = [
            end,
            modules(&[]),
            ("1/config.json", json!({"pooling_mode": "lasttoken"})),
            ("sentence_bert_config.json", json!({"max_seq_length": 8})),
            ("config_sentence_transformers.json", json!({"prompts": {"a": "Q: "}, "default_prompt_name": "a"})),
        ];
        assert_close(&embed(&files, Pooling::Auto).unwrap(), &last_state("Q: Ame", &[END]), 1e-5);
    }
}

#[test]
fn what_cannot_be_followed_is_refused_by_name() {
    let weighted = [modules(&[]), ("1/config.json", json!({"pooling_mode_weightedmean_tokens": true}))];
    assert_fails(embed(&weighted, Pooling::Auto), &["weightedmean"]);
    assert_eq!(embed(&weighted, Pooling::Max).unwrap(), embed(&[], Pooling::Max).unwrap());
    assert_fails(embed(&[modules(&["Dense"]), ("1/config.json", json!({}))], Pooling::Mean), &["Dense"]);
    assert_fails(embed(&[modules(&[])], Pooling::Auto), &["1/config.json", "missing"]);
}
