//! `bench`, `tune` and tuning files. No test here depends on how long anything takes.

use std::fs;

use linattn::{Engine, Tuning};
use serde_json::{Value, json};

use crate::Folder;

/// The first format, with an entry for a CPU that does not exist.
const VERSION_1: &str = include_str!("../fixtures/tuning-v1.json");
/// The second, with entries for the tests' model and for gated heads of 8.
const VERSION_2: &str = include_str!("../fixtures/tuning-v2.json");

fn json_of(folder: &Folder, arguments: &str) -> Value {
    serde_json::from_str(&folder.succeeds(&format!("{arguments} --json"))).unwrap()
}

#[test]
fn a_sweep_gives_the_curve_and_a_value_on_it() {
    let report = json_of(&Folder::new(), "bench . --tokens 4 --batch 3 --rounds 1 --sweep block-size --block-size 50");
    let [own] = &report["workloads"].as_array().unwrap()[..] else { panic!("{report}") };
    let values: Vec<_> = own["curve"].as_array().unwrap().iter().map(|point| point["value"].clone()).collect();
    assert_eq!((&own["name"], &json!(values)), (&json!("prefill 3x4"), &json!([48, 50, 96, 144, 192, 288, 384])));
    assert!(values.contains(&own["use"]) && own["gain"].is_null() == (own["use"] == 50));
}

#[test]
fn an_estimate_counts_the_tasks() {
    let report = json_of(&Folder::new(), "bench --shape causal:8x128x1x32 --rounds 1 --estimate 1,8");
    let [one, eight] = [0, 1].map(|row| &report["workloads"][0]["estimates"][row]);
    assert_eq!((&one["tasks"], &one["barriers"], &one["serial_share"]), (&json!(0), &json!(0), &json!(1.0)));
    assert!(eight["tasks"].as_u64().unwrap() > 1 && eight["serial_share"].as_f64().unwrap() < 1.0);
}

#[test]
fn each_model_keeps_its_own_entry() {
    let folder = Folder::new();
    fs::write(folder.path("t.json"), VERSION_2).unwrap();
    folder.succeeds("tune . --tokens 3 --batch 1 --output t.json");
    let mut file: Value = serde_json::from_slice(&fs::read(folder.path("t.json")).unwrap()).unwrap();
    let entries = file["entries"].as_array_mut().unwrap();
    let new = entries.pop().unwrap();
    assert_eq!((entries.len(), &entries[0]["key"]), (2, &new["key"]));

    // The frozen entries, as if they came from this CPU and build.
    for entry in entries {
        ["cpu", "backend", "build"].iter().for_each(|key| entry[key] = new[key].clone());
    }
    fs::write(folder.path("t.json"), file.to_string()).unwrap();
    let block_size = |model: &str| json_of(&folder, &format!("info {model} --tuning t.json"))["block_size"].clone();
    assert_eq!([block_size("."), block_size(". --block-size 7")], [48, 7]);
    // Other work gets neither entry.
    let other = format!("{}/models/kjv-bytes", env!("CARGO_MANIFEST_DIR"));
    let usual = json_of(&folder, "info")["block_size"].clone();
    assert_eq!([block_size(""), block_size(&other)], [usual.clone(), usual]);

    folder.succeeds("tune --shape gated_delta:1x2x1x8 --output t.json");
    let after: Value = serde_json::from_slice(&fs::read(folder.path("t.json")).unwrap()).unwrap();
    assert_eq!((after["entries"].as_array().unwrap().len(), &after["entries"][0]), (2, &file["entries"][0]));
}

#[test]
fn bench_places_shapes_and_a_model() {
    let folder = Folder::new();
    let shapes = "--shape projection:3x5x7 --shape gated-delta:2x3x1x8 --shape layer:1x1x1x4";
    let report: Value =
        serde_json::from_str(&folder.succeeds(&format!("bench . --tokens 4 --rounds 1 --json {shapes}"))).unwrap();
    let rows = report["workloads"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        ["prefill 1x4", "decode 1", "decode 64", "projection:3x5x7", "gated_delta:2x3x1x8", "layer:1x1x1x4"]
    );
    let flops = |row: &Value| (row["gflops"].as_f64().unwrap() * row["best_seconds"].as_f64().unwrap() * 1e9).round();
    assert_eq!([flops(&rows[3]), flops(&rows[4])], [2.0 * 3.0 * 5.0 * 7.0, 6.0 * 6.0 * 64.0]);

    folder.fails("bench --shape softmax:1x1x1x1", 2, &["gated_delta"]);
    folder.fails("bench --shape causal:1x0x1x1", 2, &["from 1"]);
    folder.fails("bench --shape layer:1x1x4000000000x4000000000", 2, &["may have"]);
}

#[test]
fn tune_adds_an_entry_that_is_used_only_when_asked_for() {
    let folder = Folder::new();
    fs::write(folder.path("t.json"), VERSION_1).unwrap();
    folder.fails("info --tuning t.json", 1, &["no entry", "linattn tune"]);
    assert!(folder.succeeds("tune --shape causal:1x20x1x8 --output t.json").contains("--tuning t.json"));

    let mut file: Value = serde_json::from_slice(&fs::read(folder.path("t.json")).unwrap()).unwrap();
    let mut old = serde_json::from_str::<Value>(VERSION_1).unwrap();
    assert_eq!((file["entries"].as_array().unwrap().len(), &file["entries"][0]), (2, &old["entries"][0]));

    // The old file, as if it came from this CPU: an entry of another build serves.
    ["cpu", "backend"].iter().for_each(|key| old["entries"][0][key] = file["entries"][1][key].clone());
    fs::write(folder.path("old.json"), format!("\u{feff}{old}")).unwrap();
    let sizes = |flags: &str| {
        let facts: Value = serde_json::from_str(&folder.succeeds(&format!("info --json {flags}"))).unwrap();
        json!([facts["chunk_size"], facts["block_size"], facts["crossover"]])
    };
    assert_eq!(sizes("--tuning old.json"), json!([24, 288, 3]));
    assert_eq!(sizes("--tuning old.json --chunk-size 5"), json!([5, 288, 3]));
    assert_ne!(sizes(""), json!([24, 288, 3]));
    let engine = Engine::builder().tuning(Tuning::load(folder.path("old.json")).unwrap()).build().unwrap();
    assert_eq!([engine.chunk_size(), engine.block_size(), engine.crossover()], [24, 288, 3]);

    for (pointer, value, words) in
        [("/entries/1/block_size", 0, "block size"), ("/format_version", 3, "this release reads")]
    {
        *file.pointer_mut(pointer).unwrap() = value.into();
        fs::write(folder.path("t.json"), file.to_string()).unwrap();
        folder.fails("info --tuning t.json", 1, &["t.json", words]);
    }
    folder.fails("tune --output config.json", 1, &["config.json", "not a valid tuning file"]);
}
