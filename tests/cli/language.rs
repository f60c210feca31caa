//! `run` and `info` with a language model.

use std::fs;

use linattn::{Batch, Output};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::{
    Folder,
    checkpoint::{Checkpoint, MODEL_TYPES, VOCAB, ids},
    common::{assert_close, assert_same_bits, engine, files::listing},
};

fn folder_with(model_type: &str, fields: Value) -> (Folder, Checkpoint) {
    let (folder, checkpoint) = (Folder::new(), Checkpoint::new(model_type, fields));
    checkpoint.write(folder.0.path(), Dtype::BF16);
    (folder, checkpoint)
}

fn save_ids(folder: &Folder, shape: &[usize], ids: impl IntoIterator<Item = impl Into<i64>>) {
    let data: Vec<_> = ids.into_iter().flat_map(|id| id.into().to_le_bytes()).collect();
    folder.write_npy("x.npy", "'<i8'", false, shape, &data);
}

#[test]
fn ids_of_any_integer_type_give_logits() {
    let ((folder, mut checkpoint), ids) = (folder_with("gla", json!({})), ids(0, 12));
    let expected = [checkpoint.logits(&ids[..6]), checkpoint.logits(&ids[6..])].concat();
    for (dtype, size, fortran_order) in
        [("'|u1'", 1, false), ("'>i2'", 2, true), ("'<i4'", 4, true), ("'<u8'", 8, false)]
    {
        let stored = (0..12).map(|i| u64::from(ids[if fortran_order { i % 2 * 6 + i / 2 } else { i }]));
        let bytes = |id: u64| {
            if dtype.contains('>') { id.to_be_bytes()[8 - size..].to_vec() } else { id.to_le_bytes()[..size].to_vec() }
        };
        folder.write_npy("x.npy", dtype, fortran_order, &[2, 6], &stored.flat_map(bytes).collect::<Vec<_>>());
        folder.succeeds("run . --input x.npy --output y.npy");
        assert_close(&folder.load("y.npy", &[2, 6, VOCAB]), &expected, 1e-5);
    }
    for tokens in [6, 0] {
        save_ids(&folder, &[tokens], ids[..tokens].iter().copied());
        folder.succeeds("run . --input x.npy --output y.npy");
        assert_close(&folder.load("y.npy", &[tokens, VOCAB]), &expected[..tokens * VOCAB], 1e-5);
    }
}

#[test]
fn padded_streams_resume_and_verify() {
    for model_type in MODEL_TYPES {
        let (folder, mut checkpoint) = folder_with(model_type, json!({}));
        save_ids(&folder, &[2, 3], [4, -100, -100, 5, 6, 7]);
        folder.save_lengths(&[1.0, 3.0]);
        folder.succeeds("run . --input x.npy --lengths l.npy --state-out s");
        let report = folder.succeeds("run . --input x.npy --lengths l.npy --state-in s --output y.npy --verify");
        assert!(report.contains("4 tokens against the f64 reference"), "{report}");
        let (first, second) = (checkpoint.logits(&[4, 4]), checkpoint.logits(&[5, 6, 7, 5, 6, 7]));
        let expected = [&first[VOCAB..], &[0.0; 2 * VOCAB], &second[3 * VOCAB..]].concat();
        assert_close(&folder.load("y.npy", &[2, 3, VOCAB]), &expected, 1e-5);
    }
}

#[test]
fn logits_that_span_windows_keep_their_bits() {
    let fields = json!({"vocab_size": 60_000, "hidden_size": 4, "num_hidden_layers": 1});
    let ((folder, checkpoint), ids) = (folder_with("delta_net", fields), ids(0, 100));
    save_ids(&folder, &[100], ids.iter().copied());
    folder.succeeds("run . --input x.npy --output y.npy");
    let expected = checkpoint.load().unwrap().forward(&engine(), Batch::new(&ids, 1, 100), Output::Logits).unwrap();
    assert_same_bits(&folder.load("y.npy", &[100, 60_000]), &expected);
}

#[test]
fn bad_input_is_named_and_leaves_no_output() {
    let (folder, _) = folder_with("gla", json!({}));
    let fails = |words: &[&str]| folder.fails("run . --input x.npy --output y.npy", 1, words);
    save_ids(&folder, &[2, 2], [0, 1, 37, 2]);
    fails(&["x.npy", "token id 37 at position [1, 0]", "37 ids"]);
    save_ids(&folder, &[3], [0, 1, -1]);
    fails(&["token id -1 at position [2]"]);
    save_ids(&folder, &[1], [(1i64 << 32) + 1]);
    fails(&["token id 4294967297 at position [0]"]);
    save_ids(&folder, &[1, 1, 1], [0]);
    fails(&["token ids", "[1, 1, 1]"]);
    folder.save("x.npy", &[2], &[1.0, 2.0]);
    fails(&["expected integers"]);
    assert_eq!(listing(folder.0.path()), ["config.json", "model.safetensors", "x.npy"]);
}

#[test]
fn info_describes_it_and_run_makes_up_a_batch() {
    let (folder, _) = folder_with("gated_deltanet", json!({"num_hidden_layers": 1}));
    fs::rename(folder.path("config.json"), folder.path("other.json")).unwrap();
    let facts: Value = serde_json::from_str(&folder.succeeds("info . --config other.json --json")).unwrap();
    assert_eq!(
        (&facts["model"]["model_type"], &facts["model"]["vocab_size"]),
        (&json!("gated_deltanet"), &json!(VOCAB))
    );
    assert!(folder.succeeds("info other.json").contains("gated_deltanet, vocab_size 37, d_model 24"));
    assert!(folder.succeeds("run other.json").contains("64 tokens against the f64 reference"));
}
