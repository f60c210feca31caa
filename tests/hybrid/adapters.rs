//! A LoRA adapter gives what the merged weights give.

use std::{fs, path::Path};

use linattn::{LanguageModel, Result};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{
    checkpoint::{Checkpoint, VOCAB, WIDTH},
    common::{
        assert_fails,
        files::{Named, named, renamed, write_model},
    },
    forms::assert_same_logits,
};

const RANK: usize = 3;
const QKV: &str = "model.layers.0.linear_attn.in_proj_qkv";
const DOWN: &str = "model.layers.1.mlp.down_proj";

/// An adapter, and the model that merging it gives.
struct Tuning {
    base: Checkpoint,
    config: Value,
    tensors: Vec<Named>,
    merged: Checkpoint,
}

impl Tuning {
    fn new(base: Checkpoint, fields: Value) -> Self {
        let mut config = json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 6, "base_model_name_or_path": "gone"});
        fields.as_object().unwrap().iter().for_each(|(name, value)| config[name] = value.clone());
        Self { merged: base.clone(), base, config, tensors: Vec::new() }
    }

    fn matrix(&mut self, module: &str) -> &mut Named {
        self.merged.tensors.iter_mut().find(|tensor| tensor.name == format!("{module}.weight")).unwrap()
    }

    fn lora(&mut self, module: &str, scale: f32) -> &mut Self {
        let Named { shape, values, .. } = self.matrix(module);
        let a = named(&format!("{module}.lora_A.weight"), &[RANK, shape[1]]);
        let b = named(&format!("{module}.lora_B.weight"), &[shape[0], RANK]);
        for (at, value) in values.iter_mut().enumerate() {
            let term = |r| b.values[at / shape[1] * RANK + r] * a.values[r * shape[1] + at % shape[1]];
            *value += scale * (0..RANK).map(term).sum::<f32>();
        }
        self.tensors.extend([a, b]);
        self
    }

    fn write(&self, folder: &Path) {
        let tensors = renamed(&self.tensors, |name| format!("base_model.model.{name}"));
        write_model(folder, &self.config.to_string(), &tensors, Dtype::F32);
        for file in ["config.json", "model.safetensors"] {
            fs::rename(folder.join(file), folder.join(format!("adapter_{file}"))).unwrap();
        }
    }

    /// With the base beside the adapter.
    fn load(&self) -> Result<LanguageModel> {
        let folder = tempdir().unwrap();
        self.write(folder.path());
        self.base.write(folder.path());
        LanguageModel::load(&folder)
    }

    /// Not rounded to bf16.
    fn load_merged(&self) -> LanguageModel {
        let folder = tempdir().unwrap();
        write_model(folder.path(), &self.merged.config.to_string(), &self.merged.tensors, Dtype::F32);
        LanguageModel::load(&folder).unwrap()
    }

    #[track_caller]
    fn check(&self) {
        assert_same_logits(&self.load().unwrap(), &self.load_merged());
    }
}

fn tuning(fields: Value) -> Tuning {
    Tuning::new(Checkpoint::new("qwen3_5_text"), fields)
}

#[test]
fn each_module_has_the_scale_that_peft_gives_it() {
    tuning(json!({})).lora(QKV, 2.0).lora(DOWN, 2.0).check();
    tuning(json!({"use_rslora": true})).lora(QKV, 6.0 / 3f32.sqrt()).check();
    // The first match wins, and a pattern must begin at a dot.
    let patterns = json!({"proj": 30, r"layers\.[1-5].*_proj": 1.5, "down_proj": 30});
    tuning(json!({"alpha_pattern": patterns})).lora(QKV, 2.0).lora(DOWN, 0.5).check();
}

#[test]
fn dora_sets_the_length_of_each_row() {
    let mut tuning = tuning(json!({"use_dora": true}));
    let lengths = named(&format!("{DOWN}.lora_magnitude_vector"), &[WIDTH]);
    for (row, length) in tuning.lora(DOWN, 2.0).matrix(DOWN).values.chunks_mut(WIDTH).zip(&lengths.values) {
        let old = row.iter().map(|value| value * value).sum::<f32>().sqrt();
        row.iter_mut().for_each(|value| *value *= length / old);
    }
    tuning.tensors.push(lengths);
    tuning.check();
}

#[test]
fn changing_tied_embeddings_leaves_the_head() {
    const TABLE: &str = "model.embed_tokens";
    let mut tuning = tuning(json!({"modules_to_save": ["norm"]}));
    tuning.matrix("lm_head").values = tuning.matrix(TABLE).values.clone();
    tuning.base.tensors.retain(|tensor| tensor.name != "lm_head.weight");
    tuning.base.config["tie_word_embeddings"] = true.into();
    let a = named(&format!("{TABLE}.lora_embedding_A"), &[RANK, VOCAB]);
    let b = named(&format!("{TABLE}.lora_embedding_B"), &[WIDTH, RANK]);
    for (at, value) in tuning.matrix(TABLE).values.iter_mut().enumerate() {
        *value +=
            (0..RANK).map(|r| 2.0 * a.values[r * VOCAB + at / WIDTH] * b.values[at % WIDTH * RANK + r]).sum::<f32>();
    }
    tuning.matrix("model.norm").values.reverse();
    let norm = tuning.matrix("model.norm").clone();
    tuning.tensors.extend([a, b, norm]);
    tuning.check();
    assert!(tuning.load().unwrap().warnings().is_empty());
}

#[test]
fn an_adapter_finds_the_base_that_it_names() {
    let (base, folder) = (tempdir().unwrap(), tempdir().unwrap());
    let mut tuning = tuning(json!({}));
    tuning.lora(QKV, 2.0).write(folder.path());
    assert_fails(LanguageModel::load(&folder), &["gone", "base_model_name_or_path"]);

    // The base's file may nest its names otherwise than its modules do.
    tuning.base.tensors = renamed(&tuning.base.tensors, |name| name.replacen("model.", "model.language_model.", 1));
    tuning.base.write(base.path());
    tuning.config["base_model_name_or_path"] = base.path().to_str().into();
    tuning.write(folder.path());
    for path in ["", "adapter_config.json", "adapter_model.safetensors"].map(|file| folder.path().join(file)) {
        assert_same_logits(&LanguageModel::load(path).unwrap(), &tuning.load_merged());
    }
}

#[test]
fn an_adapter_may_bring_a_classifiers_head() {
    let mut tuning = tuning(json!({"task_type": "SEQ_CLS", "modules_to_save": ["score"]}));
    tuning.tensors.push(named("score.weight", &[3, WIDTH]));
    let model = tuning.load().unwrap();
    assert_eq!(model.classifier().unwrap().labels, ["LABEL_0", "LABEL_1", "LABEL_2"]);
    let logits = model.label_logits(&crate::one_thread(), linattn::Batch::new(&[1, 2], 1, 2)).unwrap();
    crate::common::assert_close(&logits, &crate::heads::scores(&[1, 2])[1], 2e-5);
}

#[test]
fn what_is_more_than_lora_is_refused_by_name() {
    for (field, value) in [
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("alora_invocation_tokens", json!([1, 2])),
        ("layer_replication", json!([[0, 2]])),
        ("lora_bias", json!(true)),
        ("alpha_pattern", json!({"(?!q)": 2})),
    ] {
        assert_fails(tuning(json!({field: value})).load(), &["adapter_config.json", field]);
    }
    let mut stray = tuning(json!({}));
    stray.lora(QKV, 2.0).tensors.pop();
    assert_fails(stray.load(), &["adapter_model.safetensors", QKV, "lora_A"]);
    stray.tensors = vec![named("model.layers.7.mlp.up_proj.lora_A.weight", &[RANK, WIDTH])];
    assert_fails(stray.load(), &["no matrix", "layers.7"]);
}
