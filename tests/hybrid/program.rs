//! The `linattn` program on hybrids.

use std::{env, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{checkpoint::Checkpoint, convert::convert};

#[track_caller]
fn linattn(folder: &Path, arguments: &str) -> String {
    let emulator = env::var("LINATTN_TEST_RUNNER").unwrap_or_default();
    let mut words = emulator.split_whitespace().chain([env!("CARGO_BIN_EXE_linattn")]).chain(arguments.split(' '));
    let output = Command::new(words.next().unwrap()).args(words).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn info_says_what_was_loaded_and_what_was_skipped() {
    let (mut checkpoint, folder) = (Checkpoint::new("qwen3_5_text"), tempdir().unwrap());
    ["model.visual.a.weight", "model.visual.b.weight", "mtp.fc.weight"]
        .iter()
        .for_each(|name| checkpoint.add(name, &[4]));
    checkpoint.write(folder.path());
    let report = linattn(folder.path(), "info . --quantize q4_0");
    for fact in ["1 Gated DeltaNet, 1 softmax", "of q4_0", "fast", "400 tokens", "1 draft tensors, 2 vision tensors"] {
        assert!(report.contains(fact), "{report} lacks {fact}");
    }
    let facts: Value = serde_json::from_str(&linattn(folder.path(), "info . --json")).unwrap();
    assert_eq!(facts["model"]["skipped_tensors"], json!({"draft": 1, "vision": 2}));
    assert_eq!(facts["model"]["precision"], "exact");
}

#[test]
fn a_gguf_file_is_verified_in_each_precision() {
    let folder = tempdir().unwrap();
    convert(&Checkpoint::new("qwen3_5_moe_text")).write(&folder.path().join("model.gguf"));
    for (flags, verdict) in
        [("", ": error"), (" --quantize q8_0", "RMS error"), (" --quantize q4_0 --precision exact", ": error")]
    {
        let report = linattn(folder.path(), &format!("run model.gguf{flags}"));
        assert!(report.contains("64 tokens against the f64 reference") && report.contains(verdict), "{report}");
    }
}
