//! Texts that are too long to tokenise at once.

use linattn::{
    Batch, LanguageModel, Output,
    text::{EncodeOptions, TextModel},
};
use serde_json::{Map, Value, json};

use crate::{
    FOLDER,
    checkpoint::Checkpoint,
    common::{Random, engine},
    words_tokenizer,
};

/// A little more than one window.
const BYTES: usize = 70_000;

fn prose(bytes: usize) -> String {
    let (mut random, mut text) = (Random::new(5), String::new());
    while text.len() < bytes {
        text += random.pick(&["a", "ab", "cab", " ", " ", "  ", "\n", "é", "e\u{301}", "1", "11", "</s>"]);
    }
    text
}

/// Runs of a letter, a digit or a space merge in pairs, so their tokens depend on where they begin.
fn doubling(pre_tokenizer: Value) -> Value {
    let pairs = [("a", "a"), ("aa", "aa"), ("▁", "a"), ("1", "1"), ("\n", " "), (" ", " "), ("a", "b")];
    let tokens = "?▁ \nabce1é".chars().map(String::from).chain(pairs.map(|(left, right)| [left, right].concat()));
    let vocab: Map<_, _> = tokens.zip((0..).map(|id| json!(id))).collect();
    let model = json!({"type": "BPE", "vocab": vocab, "merges": pairs, "unk_token": "?"});
    json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer, "model": model})
}

#[test]
fn windows_give_the_ids_of_the_whole_text() {
    let pattern = json!({"Regex": r"\p{L}+|\p{N}{1,3}|\s*\n|\s+"});
    let split = doubling(json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false}));
    let marked = doubling(json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}));
    let by_words = json!({"pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "ab": 2}, "unk_token": "?"}});
    let run = |character: &str| format!("b{}", character.repeat(BYTES));
    let model = LanguageModel::load(FOLDER).unwrap();
    for (case, (tokenizer, text)) in [
        (&words_tokenizer(), prose(2 * BYTES)),
        (&split, prose(BYTES)),
        (&split, run("1")),
        (&split, format!("a\n{}\na", " ".repeat(BYTES))),
        (&marked, run("a")),
        (&by_words, prose(BYTES / 2) + &run("a") + " ab"),
    ]
    .into_iter()
    .enumerate()
    {
        let mut whole: tokenizers::Tokenizer = tokenizer.to_string().parse().unwrap();
        let expected = whole.with_truncation(None).unwrap().encode_fast(text.as_str(), false).unwrap();
        let model = TextModel::new(model.clone(), &tokenizer.to_string()).unwrap();
        let ids = model.encode_with(&text, EncodeOptions::new().with_start(false).with_special(true)).unwrap();
        assert!(ids == expected.get_ids(), "case {case}");
    }
}

#[test]
fn a_long_document_scores_as_in_one_pass_and_in_the_memory_of_a_shorter_one() {
    let small = json!({"hidden_size": 4, "num_heads": 1, "intermediate_size": 4, "num_hidden_layers": 1});
    let model = Checkpoint::new("gla", small).load().unwrap();
    let (model, engine) = (TextModel::new(model, &doubling(Value::Null).to_string()).unwrap(), engine());
    let (text, mut scores) = (prose(270_000), Vec::new());
    let short = allocation_counter::measure(|| _ = model.encode(&text[..text.floor_char_boundary(BYTES)]).unwrap());
    let long = allocation_counter::measure(|| scores = model.score(&engine, &["a", &text, "a"]).unwrap());
    assert!(long.bytes_max < 2 * short.bytes_max, "{long:?}, {short:?}");

    let ids = model.encode(&text).unwrap();
    let each = model.model().forward(&engine, Batch::new(&ids, 1, ids.len()), Output::LogLikelihoods).unwrap();
    assert_eq!(scores[1].log_likelihood(), each[1..].iter().map(|&nats| f64::from(nats)).sum::<f64>());
    assert_eq!((scores[1].tokens() as usize, scores[0]), (ids.len() - 1, scores[2]));
}
