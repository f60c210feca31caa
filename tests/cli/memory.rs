//! A process that may have little memory, and files that are within the limits but would take more than that to parse.

use std::{fs, process::Output};

use crate::{BUILT_IN, Folder, common::gguf::GgufWriter};

fn capped(folder: &Folder, megabytes: usize, arguments: &str) -> Output {
    let script = format!("ulimit -v {}; exec \"$@\"", megabytes << 10);
    fs::write(folder.path("a.txt"), "Amen.").unwrap();
    folder.command(&["sh", "-c", &script, "sh"], &format!("{arguments} a.txt --threads 1")).output().unwrap()
}

fn built_in() -> Folder {
    let folder = Folder::new();
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::copy(format!("{BUILT_IN}/{file}"), folder.path(file)).unwrap();
    }
    folder
}

fn safetensors(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

/// An emulator needs more address space than the program does.
fn is_emulated() -> bool {
    std::env::var_os("LINATTN_TEST_RUNNER").inspect(|_| println!("skipped under an emulator")).is_some()
}

#[test]
fn a_file_too_costly_to_parse_is_an_error() {
    if is_emulated() {
        return;
    }
    let (numbers, lists) = ("0,".repeat(5 << 20), "[0],".repeat(2 << 20));
    let mut gguf = GgufWriter::new();
    gguf.set("general.architecture", "llama").set("llama.block_count", vec![1u8; 3 << 20]);
    for (file, bytes) in [
        (
            "model.safetensors",
            safetensors(&format!(r#"{{"a":{{"dtype":"F32","shape":[{numbers}0],"data_offsets":[0,0]}}}}"#)),
        ),
        (
            "model.safetensors.index.json",
            format!(r#"{{"weight_map":{{{}"":""}}}}"#, r#""a":"b","#.repeat(1 << 20)).into(),
        ),
        ("tokenizer.json", format!(r#"{{"model":{{"merges":[{lists}[]]}}}}"#).into()),
        ("tokenizer.json", format!(r#"{{"added_tokens":[{{"content":"{numbers}"}}]}}"#).into()),
        ("tokenizer_config.json", format!(r#"{{"a":[{lists}[]]}}"#).into()),
        ("generation_config.json", format!(r#"{{"a":[{lists}[]]}}"#).into()),
        ("model.gguf", gguf.to_bytes()),
    ] {
        let folder = built_in();
        fs::write(folder.path(file), bytes).unwrap();
        let model = if file.starts_with("model") { file } else { "." };
        let output = capped(&folder, 250, &format!("score {model}"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{file}: {message}");
        assert!(message.contains("out of memory") && message.contains(file), "{file}: {message}");
    }
}

#[test]
fn a_large_header_that_fits_is_read() {
    if is_emulated() {
        return;
    }
    let (folder, weights) = (built_in(), fs::read(format!("{BUILT_IN}/model.safetensors")).unwrap());
    let (header, data) = weights[8..].split_at(u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize);
    let mut header: serde_json::Value = serde_json::from_slice(header).unwrap();
    header["__metadata__"] = serde_json::json!({"notes": "a".repeat(10 << 20)});
    fs::write(folder.path("model.safetensors"), [&safetensors(&header.to_string()), data].concat()).unwrap();
    let output = capped(&folder, 300, "score .");
    assert_eq!(output.stdout, folder.succeeds("score a.txt").as_bytes(), "{output:?}");
}

#[test]
fn many_threads_run_in_a_small_address_space_or_say_why_not() {
    if is_emulated() {
        return;
    }
    let folder = Folder::new();
    fs::write(folder.path("a.txt"), "And the rain fell upon the earth. ".repeat(30)).unwrap();
    for megabytes in (100..500).step_by(19) {
        let script = format!("ulimit -v {}; exec \"$@\"", megabytes << 10);
        let output = folder.command(&["sh", "-c", &script, "sh"], "score a.txt --threads 16").output().unwrap();
        let says_why = output.status.code() == Some(1) && !output.stderr.is_empty();
        assert!(output.status.success() || says_why && megabytes < 300, "{megabytes} MB: {output:?}");
    }
}
