//! Start and end tokens, chat templates, and tokenizers from elsewhere.

use std::fs;

use linattn::text::{EncodeOptions, Sampling, TextLoader, TextModel};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{
    checkpoint::Checkpoint,
    common::{assert_fails, engine},
    generate, likeliest, words_tokenizer,
};

/// A model with `fields` in its config, [`words_tokenizer`], and then `files`.
fn folder(fields: Value, files: &[(&str, Value)]) -> TempDir {
    let folder = tempdir().unwrap();
    Checkpoint::new("gla", fields).write(folder.path(), Dtype::F32);
    for (name, contents) in [("tokenizer.json", words_tokenizer())].iter().chain(files) {
        fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    folder
}

fn load(fields: Value, files: &[(&str, Value)]) -> TextModel {
    TextModel::load(folder(fields, files)).unwrap()
}

/// The tokenizer, with a post-processor that puts `ids` before a text and an end token after it.
fn adding(ids: &[u32]) -> (&'static str, Value) {
    let special = |name| json!({"SpecialToken": {"id": name, "type_id": 0}});
    let template = json!({
        "type": "TemplateProcessing", "pair": [],
        "single": [special("first"), {"Sequence": {"id": "A", "type_id": 0}}, special("last")],
        "special_tokens": {
            "first": {"id": "first", "ids": ids, "tokens": vec![""; ids.len()]},
            "last": {"id": "last", "ids": [2], "tokens": [""]}},
    });
    let mut tokenizer = words_tokenizer();
    tokenizer["post_processor"] = json!({"type": "Sequence", "processors": [template]});
    ("tokenizer.json", tokenizer)
}

#[test]
fn the_tokenizer_decides_the_start_token() {
    let config = |fields| ("tokenizer_config.json", fields);
    let cases: [(&[_], &[u32]); 9] = [
        (&[], &[1]),
        (&[("generation_config.json", json!({"bos_token_id": 5}))], &[5]),
        (&[adding(&[7])], &[7]),
        (&[adding(&[7, 8]), config(json!({"bos_token": "<unk>", "add_bos_token": false}))], &[7, 8]),
        (&[config(json!({"bos_token": "<unk>", "add_bos_token": true}))], &[0]),
        (
            &[
                config(json!({"add_bos_token": true})),
                ("special_tokens_map.json", json!({"bos_token": {"content": "/"}})),
            ],
            &[8],
        ),
        (&[config(json!({"bos_token": "<s>"}))], &[]),
        (&[config(json!({"bos_token": null, "add_bos_token": true}))], &[]),
        (&[config(json!({"bos_token": "<S>", "add_bos_token": true}))], &[1]),
    ];
    for (files, start) in cases {
        let model = load(json!({}), files);
        assert_eq!((model.start_token_ids(), model.model().bos_token_id()), (start, Some(1)), "{files:?}");
        let text = model.encode_with("a b", EncodeOptions::new().with_start(false)).unwrap();
        assert_eq!(model.encode("a b").unwrap(), [start, &text].concat());
        assert_eq!(model.score(&engine(), &["a b"]).unwrap()[0].tokens(), if start.is_empty() { 1 } else { 2 });
    }
}

#[test]
fn the_generation_config_decides_the_end_tokens_unless_they_are_fla_s_default() {
    let generation = |ids| ("generation_config.json", json!({"eos_token_id": ids}));
    let named = || ("tokenizer_config.json", json!({"eos_token": "/"}));
    let mut without_markers = ("tokenizer.json", words_tokenizer());
    without_markers.1["added_tokens"] = json!([]);
    let cases: [(_, &[_], &[u32]); 6] = [
        (json!(5), &[named()], &[5]),
        (json!(5), &[generation(json!([7, 6, 7, -1, 99])), named()], &[6, 7]),
        (json!(5), &[generation(json!(null))], &[5]),
        (json!(null), &[named()], &[8]),
        (json!(2), &[generation(json!(2)), named(), without_markers], &[8]),
        (json!(2), &[named()], &[2, 8]),
    ];
    for (in_config, files, end) in cases {
        assert_eq!(load(json!({"eos_token_id": in_config}), files).end_token_ids(), end, "{files:?}");
    }

    let greedy = Sampling::new().with_temperature(0.0).with_max_tokens(4);
    let endless = load(json!({"eos_token_id": null}), &[]);
    assert!(!generate(&endless, "a", &greedy).is_empty());
    let first = likeliest(&endless, "a", 1)[2];
    assert!(generate(&load(json!({"eos_token_id": null}), &[generation(json!([first]))]), "a", &greedy).is_empty());
}

#[test]
fn an_empty_prompt_begins_with_the_config_s_token_even_if_documents_do_not() {
    let (fields, sampling) =
        (json!({"bos_token_id": 12, "eos_token_id": null}), Sampling::new().with_seed(1).with_max_tokens(9));
    let without_start = load(fields.clone(), &[("tokenizer_config.json", json!({}))]);
    assert!(without_start.start_token_ids().is_empty());
    assert_eq!(generate(&without_start, "", &sampling), generate(&load(fields, &[]), "", &sampling));
}

#[test]
fn settings_as_python_writes_them_are_read_and_bad_ones_are_named() {
    let folder = folder(json!({}), &[]);
    let with = |name, contents| {
        fs::write(folder.path().join(name), contents).unwrap();
        let model = TextModel::load(&folder);
        fs::remove_file(folder.path().join(name)).unwrap();
        model
    };
    let model = with("generation_config.json", "\u{feff}{\"max_time\": Infinity, \"eos_token_id\": 4}");
    assert_eq!(model.unwrap().end_token_ids(), [4]);
    assert_fails(
        with("generation_config.json", r#"{"eos_token_id": "4"}"#),
        &["generation_config.json", "eos_token_id"],
    );
    assert_fails(with("tokenizer_config.json", r#"{"add_bos_token": 1}"#), &["tokenizer_config.json", "add_bos_token"]);
    assert_fails(with("tokenizer_config.json", "[]"), &["tokenizer_config.json", "JSON object"]);
    assert_fails(with("tokenizer.json", "version https://git-lfs.github.com/spec/v1"), &["tokenizer.json", "git-lfs"]);
}

#[test]
fn a_template_file_outranks_the_template_in_the_config() {
    let config = |template| [("tokenizer_config.json", json!({"chat_template": template}))];
    assert_eq!(load(json!({}), &[]).chat_template(), None);
    let list = json!([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]);
    assert_eq!(load(json!({}), &config(list)).chat_template(), Some("b"));
    let folder = folder(json!({}), &config(json!("c")));
    assert_eq!(TextModel::load(&folder).unwrap().chat_template(), Some("c"));
    fs::write(folder.path().join("chat_template.jinja"), "d").unwrap();
    assert_eq!(TextModel::load(&folder).unwrap().chat_template(), Some("d"));
}

#[test]
fn a_tokenizer_from_elsewhere_brings_its_config() {
    let model = folder(json!({}), &[("generation_config.json", json!({"eos_token_id": 4}))]);
    let other = folder(json!({}), &[("tokenizer_config.json", json!({"bos_token": "/", "add_bos_token": true}))]);
    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    assert_fails(TextModel::load(&model), &["tokenizer.json", "--tokenizer"]);
    for path in [other.path().into(), other.path().join("tokenizer.json")] {
        let text = TextLoader::new().tokenizer(path).load(model.path().join("model.safetensors")).unwrap();
        assert_eq!((text.start_token_ids(), text.end_token_ids()), (&[8][..], &[4][..]));
    }
    assert_fails(TextLoader::new().tokenizer("absent.json").load(&model), &["absent.json"]);
}
