//! Kimi's `tiktoken.model`.

use std::fs;

use linattn::{
    Result,
    text::{EncodeOptions, TextModel},
};
use safetensors::Dtype;
use serde_json::json;
use tempfile::tempdir;

use crate::{checkpoint::Checkpoint, common::assert_fails};

/// a, b, c, B, a space, the three bytes of 中; then bc, ab, aB, ccc, 中's first two bytes, 中, and a中.
const VOCABULARY: &str = "YQ== 0\nYg== 1\nYw== 2\nQg== 3\nIA== 4\n5A== 5\nuA== 6\nrQ== 7\n\
    YmM= 8\nYWI= 9\nYUI= 10\nY2Nj 11\n5Lg= 12\n5Lit 13\nYeS4rQ== 14\n";

fn load(vocabulary: &str, class: &str) -> Result<TextModel> {
    let folder = tempdir().unwrap();
    Checkpoint::new("gla", json!({})).write(folder.path(), Dtype::F32);
    fs::write(folder.path().join("tiktoken.model"), vocabulary).unwrap();
    let added = json!({"16": {"content": "[EOS]", "special": true}, "17": {"content": "<t>", "special": false}});
    let config = json!({"tokenizer_class": class, "eos_token": "[EOS]", "added_tokens_decoder": added});
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    TextModel::load(folder.path())
}

#[test]
fn the_lowest_id_merges_first_within_kimis_words() {
    let model = load(&VOCABULARY.replace('\n', "\r\n"), "TikTokenTokenizer").unwrap();
    for (text, ids) in [("abc", &[0, 8][..]), ("ccc", &[11]), ("aB", &[0, 3]), ("a中 ab<t>", &[0, 13, 4, 9, 17])] {
        assert_eq!(model.encode(text).unwrap(), ids, "{text}");
        assert_eq!(model.decode(ids).unwrap(), text);
    }
    assert_eq!(model.encode_with("a[EOS]", EncodeOptions::new().with_special(true)).unwrap(), [0, 16]);
    assert!(model.end_token_ids().contains(&16));
}

#[test]
fn a_damaged_file_or_another_makers_is_refused() {
    assert_fails(load(VOCABULARY, "QWenTokenizer"), &["tiktoken.model", "tokenizer_class"]);
    assert_fails(load("YQ== 0\nY!== 1\n", "TikTokenTokenizer"), &["line 2"]);
    assert_fails(load("YQ== 0\nYg== 0\n", "TikTokenTokenizer"), &["id 0", "twice"]);
}
