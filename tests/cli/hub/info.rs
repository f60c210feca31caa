//! `info` before any weights are downloaded.

use std::fs;

use serde_json::{Value, json};

use super::{Commit, Hub, WEIGHTS, gguf};
use crate::{BUILT_IN, assert_exit};

#[track_caller]
fn facts(hub: &Hub, flags: &str) -> Value {
    let output = hub.command(&format!("info owner/name --json {flags}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut facts = serde_json::from_slice::<Value>(&output.stdout).unwrap()["model"].take();
    assert!(facts["bytes"]["available"].take().as_u64() > Some(0));
    facts
}

#[test]
fn the_headers_tell_all_that_the_weights_do() {
    let in_gguf = Commit::empty().with("m.gguf", gguf::model().to_bytes());
    for (commit, file, flags) in [
        (Commit::of_built_in(), WEIGHTS, ""),
        (Commit::of_built_in(), WEIGHTS, "--quantize q4_0"),
        (in_gguf, "m.gguf", ""),
    ] {
        let (size, hub) = (commit.files[file].len(), Hub::of(commit));
        let mut before = facts(&hub, flags);
        assert!(!hub.snapshot(file).exists() && !hub.cached("refs/main").exists());
        assert_eq!(before["bytes"]["to_download"], size);
        assert!(before["bytes"]["weights"].as_u64() > Some(0));
        // Only the Llama has softmax layers.
        assert_eq!(before["bytes"]["per_1024_tokens"] == 0, file == WEIGHTS);

        let mut after = facts(&hub, &format!("{flags} --download"));
        assert!(hub.snapshot(file).exists());
        assert_eq!(facts(&hub, flags), after);
        before["bytes"]["to_download"] = 0.into();
        assert_eq!(before["tokenizer_error"].take().is_null(), after["tokenizer_error"].take().is_null());
        assert_eq!(before, after);
    }
}

#[test]
fn weights_that_do_not_fit_their_config_are_named_without_a_download() {
    let mut config: Value = serde_json::from_slice(&fs::read(format!("{BUILT_IN}/config.json")).unwrap()).unwrap();
    config["num_hidden_layers"] = json!(4);
    let hub = Hub::of(Commit::of_built_in().with("config.json", config.to_string()));
    assert_exit(hub.command("info owner/name"), 1, &["layers.3"]);
    assert!(!hub.snapshot(WEIGHTS).exists());
}
