//! `classify` with a model that has its own labels.

use std::fs;

use linattn::{Batch, LanguageModel};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};

use crate::{
    BUILT_IN, Folder,
    common::{
        assert_close, engine,
        files::{encode, named},
    },
};

/// The built-in model with a head of two labels, and the logits that it gives "Amen".
fn classifier(class: &str, problem_type: Option<&str>) -> (Folder, Vec<f32>) {
    let (folder, read) = (Folder::new(), |file| fs::read(format!("{BUILT_IN}/{file}")).unwrap());
    let (weights, score) = (read("model.safetensors"), encode(&named("score", &[2, 96]).values, Dtype::F32));
    let mut tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    tensors.push(("score.weight".into(), TensorView::new(Dtype::F32, vec![2, 96], &score).unwrap()));
    let mut config: Value = serde_json::from_slice(&read("config.json")).unwrap();
    (config["architectures"], config["id2label"]) = (json!([class]), json!({"0": "no", "1": "yes"}));
    config["problem_type"] = problem_type.into();
    fs::write(folder.path("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    fs::write(folder.path("config.json"), config.to_string()).unwrap();
    fs::write(folder.path("tokenizer.json"), read("tokenizer.json")).unwrap();
    fs::write(folder.path("a.txt"), "Amen\n").unwrap();
    let model = LanguageModel::load(folder.path("")).unwrap();
    let logits = model.label_logits(&engine(), Batch::new(&[256, 65, 109, 101, 110], 1, 5)).unwrap();
    (folder, logits)
}

fn result(folder: &Folder) -> Value {
    serde_json::from_str(&folder.succeeds("classify . a.txt --json")).unwrap()
}

#[test]
fn a_sequence_classifier_needs_no_labels() {
    let sigmoid = |logit: f32| 1.0 / (1.0 + (-logit).exp());
    for problem_type in [None, Some("multi_label_classification")] {
        let (folder, logits) = classifier("GatedDeltaNetForSequenceClassification", problem_type);
        let (row, rival) = (result(&folder), if problem_type.is_none() { logits[0] } else { 0.0 });
        assert_eq!(row["label"], if logits[1] > logits[0] { "yes" } else { "no" });
        assert_close(&[sigmoid(logits[1] - rival)], &[row["probabilities"]["yes"].as_f64().unwrap()], 1e-4);
    }
    let (folder, _) = classifier("GatedDeltaNetForSequenceClassification", Some("regression"));
    folder.fails("classify . a.txt", 1, &["regression"]);
    folder.fails("classify . a.txt --labels a,b", 1, &["its own labels", "yes"]);
    folder.fails("score . a.txt", 1, &["classifier"]);
    folder.fails("generate . --prompt A", 1, &["classifier"]);
}

#[test]
fn a_token_classifier_labels_each_token() {
    let (folder, logits) = classifier("GatedDeltaNetForTokenClassification", None);
    let labels: Vec<_> = logits.chunks(2).skip(1).map(|own| if own[1] > own[0] { "yes" } else { "no" }).collect();
    let row = result(&folder);
    assert_eq!((&row["tokens"], &row["labels"]), (&json!(["A", "m", "e", "n"]), &json!(labels)));
}
