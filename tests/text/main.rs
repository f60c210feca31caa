//! Scoring and generating text, with the built-in model's files and with a tokenizer of words.

mod batches;
#[path = "../language/checkpoint.rs"]
#[allow(dead_code, reason = "the tests of language models use the rest")]
mod checkpoint;
#[path = "../common/mod.rs"]
mod common;
mod conversations;
mod drafts;
mod embedding;
mod gguf;
mod long;
mod tiktoken;
mod tokens;
mod world;

use std::fs;

use checkpoint::Checkpoint;
use common::{assert_fails, engine};
use linattn::{
    Batch, LanguageModel, Output, limits,
    text::{EncodeOptions, Sampling, Score, TextModel},
};
use serde_json::{Map, Value, json};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/kjv-bytes");

fn generate(model: &TextModel, prompt: &str, sampling: &Sampling) -> Vec<String> {
    model.generate(&engine(), prompt, sampling).unwrap().map(Result::unwrap).collect()
}

/// A random model with [`words_tokenizer`].
fn words(fields: Value) -> TextModel {
    TextModel::new(Checkpoint::new("gla", fields).load().unwrap(), &words_tokenizer().to_string()).unwrap()
}

/// Like Llama's, it marks the start of each word and falls back on bytes.
fn words_tokenizer() -> Value {
    let marked = ('a'..='m').flat_map(|letter| [letter.to_string(), format!("▁{letter}")]);
    let others = ["<unk>", "<s>", "</s>", "▁", "<0x0A>", "<0xC3>", "<0xA9>", "<", "/", "s", ">"].map(String::from);
    let vocab: Map<_, _> = others.into_iter().chain(marked).zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let end = json!({"id": 2, "content": "</s>", "special": true, "single_word": false, "lstrip": false,
        "rstrip": false, "normalized": false});
    json!({
        "added_tokens": [end],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab,
            "merges": ('a'..='m').map(|letter| format!("▁ {letter}")).collect::<Vec<_>>()},
    })
}

/// The ids of `prompt`, and the likeliest after them, by whole forward passes.
fn likeliest(text: &TextModel, prompt: &str, count: usize) -> Vec<u32> {
    let mut ids = text.encode(prompt).unwrap();
    for _ in 0..count {
        let logits = text.model().forward(&engine(), Batch::new(&ids, 1, ids.len()), Output::LastLogits).unwrap();
        ids.extend((0..logits.len() as u32).max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize])));
    }
    ids
}

#[test]
fn the_built_in_model_scores_as_it_does_in_pytorch() {
    let lines = ["In the beginning God created the heaven and the earth.", "Jesus wept.", "né"];
    let scores = TextModel::load(FOLDER).unwrap().score(&engine(), &lines).unwrap();
    // From `bits_per_byte` in examples/train_byte_model.py.
    for (score, expected) in scores.iter().zip([1.319578859, 2.408879326, 28.808872091]) {
        assert!((score.bits_per_byte() / expected - 1.0).abs() < 1e-5, "{}", score.bits_per_byte());
    }
    let total: Score = scores.into_iter().sum();
    assert_eq!((total.tokens(), total.bytes()), (68, 68));
    assert!((total.perplexity().log2() - total.bits_per_byte()).abs() < 1e-9);
}

#[test]
fn packing_changes_no_score_and_a_first_token_is_not_scored() {
    let documents = ["a b", "", &"c d e ".repeat(100), "f"];
    for (start, unscored) in [(json!(1), 0), (json!(null), 1)] {
        let model = words(json!({"bos_token_id": start}));
        let scores = model.score(&engine(), &documents).unwrap();
        for (document, score) in documents.iter().zip(&scores) {
            assert_eq!(model.score(&engine(), &[document]).unwrap(), [*score]);
        }
        assert_eq!(
            scores.iter().map(Score::tokens).collect::<Vec<_>>(),
            [2 - unscored, 0, 301 - unscored, 1 - unscored]
        );
    }
}

#[test]
fn a_special_token_in_a_text_is_only_text() {
    let model = words(json!({}));
    assert_eq!(model.decode(&model.encode("a</s>").unwrap()[1..]).unwrap(), "a</s>");
    assert_eq!(model.encode_with("a</s>", EncodeOptions::new().with_special(true)).unwrap(), [1, 12, 2]);
}

#[test]
fn greedy_text_keeps_its_spaces_and_stops_at_the_end_token() {
    let (endless, greedy) = (words(json!({"eos_token_id": null})), Sampling::new().with_temperature(0.0));
    let mut spaces = 0;
    for prompt in ('a'..='m').map(String::from) {
        let ids = likeliest(&endless, &prompt, 4);
        let whole = endless.decode(&ids[1..]).unwrap();
        if !whole.contains('\u{fffd}') {
            let text = generate(&endless, &prompt, &greedy.clone().with_max_tokens(4)).concat();
            assert_eq!(prompt + &text, whole);
            spaces += usize::from(text.starts_with(' '));
        }
    }
    assert!(spaces > 0, "no text began with a space");

    let first = likeliest(&endless, "a", 1)[2];
    assert!(generate(&words(json!({"eos_token_id": first})), "a", &greedy).is_empty());
}

#[test]
fn a_continuation_keeps_its_first_space_with_a_tokenizer_like_t5_s() {
    let vocab: Map<_, _> = (0..checkpoint::VOCAB).map(|id| (format!("▁w{id}"), json!(id))).collect();
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": metaspace, "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "▁w0"},
    });
    let model = Checkpoint::new("gla", json!({"eos_token_id": null})).load().unwrap();
    let model = TextModel::new(model, &tokenizer.to_string()).unwrap();
    let greedy = Sampling::new().with_temperature(0.0).with_max_tokens(3);
    let expected: Vec<_> = likeliest(&model, "w5 w6", 3)[3..].iter().map(|id| format!(" w{id}")).collect();
    assert_eq!(generate(&model, "w5 w6", &greedy), expected);

    let mut state = model.model().new_state().unwrap();
    model.read(&engine(), "w5 w6", &mut state).unwrap();
    assert!(model.generate_from(&engine(), state, &greedy).unwrap().map(Result::unwrap).eq(expected));
    assert!(generate(&model, "", &greedy)[0].starts_with('w'));
}

#[test]
fn no_part_of_a_prompt_is_repeated() {
    let (model, greedy) = (TextModel::load(FOLDER).unwrap(), Sampling::new().with_temperature(0.0).with_max_tokens(5));
    for prompt in ["And é", "And \u{fffd}", "And 線"] {
        let ids = likeliest(&model, prompt, 5);
        assert_eq!(generate(&model, prompt, &greedy).concat(), model.decode(&ids[ids.len() - 5..]).unwrap());
    }
}

#[test]
fn no_piece_splits_a_character() {
    let (model, mut accents) = (words(json!({"eos_token_id": null})), 0);
    for seed in 0..20 {
        let pieces = generate(&model, "a", &Sampling::new().with_temperature(1e3).with_seed(seed));
        assert!(pieces.iter().all(|piece| !piece.is_empty() && !piece.ends_with('\u{fffd}')));
        accents += pieces.concat().matches('é').count();
    }
    assert!(accents > 0, "the two bytes of é never came together");
}

#[test]
fn a_prompt_may_be_read_in_parts_and_a_seed_fixes_the_text() {
    let (model, sampling) = (words(json!({"eos_token_id": null})), Sampling::new().with_max_tokens(30));
    let mut state = model.model().new_state().unwrap();
    ["", "a b", "", " c", "\nd"].iter().for_each(|part| model.read(&engine(), part, &mut state).unwrap());
    assert_eq!(state.tokens() as usize, model.encode("a b c\nd").unwrap().len());
    let resumed = model.generate_from(&engine(), state, &sampling.clone().with_seed(1)).unwrap();
    let with_seed = |seed| generate(&model, "a b c\nd", &sampling.clone().with_seed(seed));
    assert_eq!(resumed.map(Result::unwrap).collect::<Vec<_>>(), with_seed(1));
    assert_ne!(with_seed(1), with_seed(2));
    assert_ne!(generate(&model, "a", &sampling), generate(&model, "a", &sampling));
}

#[test]
fn bad_input_is_named() {
    let (model, engine, new) = (words(json!({"bos_token_id": null})), engine(), Sampling::new);
    assert_fails(model.generate(&engine, "a", &new().with_temperature(f32::NAN)), &["temperature"]);
    assert_fails(model.generate(&engine, "a", &new().with_top_k(0)), &["top-k"]);
    assert_fails(model.generate(&engine, "a", &new().with_top_p(0.0)), &["top-p"]);
    assert_fails(model.generate(&engine, "", &new()), &["nothing to continue"]);
    assert_fails(model.encode(&"a".repeat(limits::MAX_TEXT_BYTES as usize + 1)), &["above the limit"]);
    assert_fails(model.score(&engine, &["a", "a\0b\0"]), &["document 1", "NUL at byte 1", "UTF-16"]);
    assert_fails(model.generate(&engine, "a\0", &new()), &["NUL", "UTF-16"]);
    let other = LanguageModel::load(FOLDER).unwrap();
    assert_fails(model.generate_from(&engine, other.new_state().unwrap(), &new()), &["different model"]);
    assert_fails(TextModel::new(other, "{}"), &["not a valid tokenizer"]);

    let bytes = fs::read_to_string(format!("{FOLDER}/tokenizer.json")).unwrap();
    let mismatched = TextModel::new(model.model().clone(), &bytes).unwrap();
    assert_fails(mismatched.score(&engine, &["a"]), &["token id 97", "vocabulary"]);
}
