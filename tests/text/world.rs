//! RWKV's "World" vocabulary.

use std::fs;

use linattn::{
    Result,
    text::{EncodeOptions, TextModel},
};
use safetensors::Dtype;
use serde_json::json;
use tempfile::tempdir;

use crate::{checkpoint::Checkpoint, common::assert_fails};

const VOCABULARY: &str = r#"1 'a' 1
2 'b' 1
3 ' ' 1
4 '\n' 1
5 b'\xc3' 1
6 b'\xa9' 1
7 'ab' 2
8 'abab a' 6
9 '\n\n' 2
10 'aé' 3
11 "'\\" 2
12 '\xa0\u2028' 5
13 b' \xc3' 2
"#;

fn load(vocabulary: &str, config: Option<serde_json::Value>) -> Result<TextModel> {
    let folder = tempdir().unwrap();
    Checkpoint::new("gla", json!({})).write(folder.path(), Dtype::F32);
    fs::write(folder.path().join("rwkv_vocab_v20230424.txt"), vocabulary).unwrap();
    config.inspect(|config| fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap());
    TextModel::load(folder.path())
}

#[test]
fn the_longest_token_wins_however_the_file_was_saved() {
    let text = "abab aabab\n\n\naé é'\\\u{a0}\u{2028}";
    for file in [VOCABULARY.into(), format!("\u{feff}{}\r\n", VOCABULARY.replace('\n', "\r\n"))] {
        let model = load(&file, None).unwrap();
        let ids = model.encode(text).unwrap();
        assert_eq!(ids, [0, 8, 7, 7, 9, 4, 10, 13, 6, 11, 12]);
        assert_eq!(model.decode(&ids).unwrap(), text);
        // Long enough to be taken in windows.
        assert_eq!(model.encode(&text.repeat(4000)).unwrap()[1..], ids[1..].repeat(4000));
        assert_fails(model.encode("c"), &["no token for the byte 0x63"]);
    }
}

#[test]
fn the_config_names_the_marker_and_leaves_the_blank_line_as_text() {
    let added = json!({"0": {"content": "<a>", "special": true}, "20": {"content": "\n\n", "special": true}});
    let config = json!({"added_tokens_decoder": added, "bos_token": "<a>", "eos_token": "\n\n"});
    let model = load(VOCABULARY, Some(config)).unwrap();
    assert_eq!(model.encode_with("<a>a\n\n", EncodeOptions::new().with_special(true)).unwrap(), [0, 1, 9]);
    assert_eq!(model.decode(&[0, 1, 9]).unwrap(), "a\n\n");
}

#[test]
fn the_generation_config_adds_end_tokens() {
    let folder = tempdir().unwrap();
    Checkpoint::new("gla", json!({})).write(folder.path(), Dtype::F32);
    fs::write(folder.path().join("rwkv_vocab_v20230424.txt"), VOCABULARY).unwrap();
    for (ids, expected) in [(json!([9, 0]), &[0, 9][..]), (json!(2), &[0])] {
        fs::write(folder.path().join("generation_config.json"), json!({"eos_token_id": ids}).to_string()).unwrap();
        assert_eq!(TextModel::load(folder.path()).unwrap().end_token_ids(), expected);
    }
}

#[test]
fn a_damaged_line_is_named() {
    for line in ["14 'ab' 3", "14 ab 2", "x 'c' 1", r"14 '\q' 1", r"14 b'\u0100' 1", "14 '' 0"] {
        assert_fails(load(&format!("{VOCABULARY}{line}"), None), &["rwkv_vocab", "line 14"]);
    }
    assert_fails(load(&format!("{VOCABULARY}7 'c' 1"), None), &["7 is there twice"]);
    assert_fails(load("4000000000 'c' 1", None), &["token ids"]);
}
