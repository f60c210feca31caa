//! Models that were fine-tuned with a classifier's head, and backbones without any.

use linattn::{Batch, Labelled, LanguageModel, Output};
use serde_json::json;

use crate::{
    checkpoint::{Checkpoint, WIDTH, ids},
    common::{assert_close, assert_fails, files::named},
    one_thread,
};

const PAD: u32 = 5;

fn headless(class: &str) -> Checkpoint {
    let mut checkpoint = Checkpoint::new("qwen3_5_text").with(json!({"architectures": [class], "pad_token_id": PAD}));
    checkpoint.tensors.retain(|tensor| tensor.name != "lm_head.weight");
    checkpoint
}

fn classifier(class: &str) -> Checkpoint {
    let mut checkpoint = headless(class).with(json!({"id2label": {"0": "no", "2": "maybe", "1": "yes"}}));
    checkpoint.add("score.weight", &[3, WIDTH]);
    checkpoint
}

fn hidden(model: &LanguageModel, ids: &[u32]) -> Vec<f32> {
    model.forward(&one_thread(), Batch::new(ids, 1, ids.len()), Output::Hidden).unwrap()
}

/// `score` of each token's hidden state in the model that predicts tokens.
pub fn scores(ids: &[u32]) -> Vec<Vec<f32>> {
    let (states, score) =
        (hidden(&Checkpoint::new("qwen3_5_text").load().unwrap(), ids), named("score.weight", &[3, WIDTH]));
    let row =
        |state: &[f32]| score.values.chunks(WIDTH).map(|own| own.iter().zip(state).map(|(a, b)| a * b).sum()).collect();
    states.chunks(WIDTH).map(row).collect()
}

#[test]
fn a_sequence_is_labelled_by_its_last_token_that_is_no_padding() {
    let model = classifier("Qwen3_5ForSequenceClassification").load().unwrap();
    assert_eq!(model.classifier().unwrap().labels, ["no", "yes", "maybe"]);
    let long = [&[1; 30][..], &[PAD; 300]].concat();
    let sequences = [(&[1, 2, 3][..], 2), (&[PAD, 2, PAD, 4, PAD, PAD], 3), (&[PAD, PAD], 0), (&long, 29)];
    let (all, offsets) = (sequences.map(|(ids, _)| ids).concat(), [0, 3, 9, 11, 341]);
    let expected = sequences.map(|(ids, last)| scores(ids).swap_remove(last)).concat();
    let batch = Batch::packed(&all, &offsets);
    assert_close(&model.label_logits(&one_thread(), batch).unwrap(), &expected, 2e-5);
    assert_close(&expected, &model.forward_reference(batch).unwrap(), 2e-5);
    assert_fails(model.forward(&one_thread(), batch, Output::LastLogits), &["classifier"]);
}

#[test]
fn a_tagger_labels_each_token() {
    let (ids, mut tagger) = (ids(0, 20), classifier("Qwen3_5ForTokenClassification"));
    let model = tagger.load().unwrap();
    assert_eq!(model.classifier().unwrap().labelled, Labelled::Tokens);
    assert_close(&model.label_logits(&one_thread(), Batch::new(&ids, 1, 20)).unwrap(), &scores(&ids).concat(), 2e-5);
    tagger.config["id2label"] = json!({"0": "a", "1": "b"});
    assert_fails(tagger.load(), &["score.weight", "[2, 32]"]);
}

#[test]
fn a_backbone_alone_gives_hidden_states() {
    let (ids, model) = (ids(0, 9), headless("Qwen3_5TextModel").load().unwrap());
    assert_eq!(hidden(&model, &ids), hidden(&Checkpoint::new("qwen3_5_text").load().unwrap(), &ids));
    assert_fails(model.forward(&one_thread(), Batch::new(&ids, 1, 9), Output::Logits), &["lm_head"]);
    assert_fails(headless("Qwen3_5ForCausalLM").load(), &["lm_head.weight", "missing"]);
}
