//! `score` and `generate`.

use std::fs::{self, File};

use linattn::text::{Sampling, TextModel};
use serde_json::{Value, json};

use crate::{BUILT_IN, Folder, common::engine};

fn score(folder: &Folder, name: &str, contents: &str, flags: &str) -> String {
    fs::write(folder.path(name), contents).unwrap();
    folder.succeeds(&format!("score {name} {flags}"))
}

fn without_lines(table: &str) -> Vec<&str> {
    table.lines().map(|row| row.rsplit_once('\t').unwrap().0).collect()
}

#[test]
fn scores_are_the_library_s_in_input_order() {
    let (folder, long) = (Folder::new(), "And he said unto them. ".repeat(20));
    let documents = ["Amen.", &long, " né "];
    let expected = TextModel::load(BUILT_IN).unwrap().score(&engine(), &documents).unwrap();
    let printed = score(&folder, "a.txt", &documents.join("\n"), "--json");
    assert_eq!(printed.lines().count(), 3);
    for (line, score) in printed.lines().zip(expected) {
        let line: Value = serde_json::from_str(line).unwrap();
        for (field, value) in [("log_likelihood", score.log_likelihood()), ("perplexity", score.perplexity())] {
            assert!((line[field].as_f64().unwrap() / value - 1.0).abs() < 1e-12);
        }
    }
    let named = folder
        .command(&[], "score --json")
        .args([BUILT_IN, "-"])
        .stdin(File::open(folder.path("a.txt")).unwrap())
        .output();
    assert_eq!(named.unwrap().stdout, printed.as_bytes());
}

#[test]
fn files_as_people_save_them_score_alike() {
    let folder = Folder::new();
    let clean = score(&folder, "a.txt", "One.\nTwo é.\n", "");
    assert_eq!(clean.lines().count(), 3);
    for (name, contents, flags) in [
        ("a.txt", "\u{feff}One.\r\n\r\n \t\r\nTwo é.", ""),
        ("a", "\nOne.\rTwo é.\r", ""),
        ("a.JSONL", "\u{feff}{\"id\": 1, \"text\": \"One.\"}\r\n\r\n\"Two \\u00e9.\"\r\n", ""),
        ("a.txt", "{\"body\": \"One.\"}\n{\"body\": \"Two é.\"}", "--format jsonl --field body"),
        ("a.jsonl", "{\"a\": [NaN, -Infinity, 1e999], \"b\": \"\\ud83d\", \"text\": \"One.\"}\n\"Two é.\"", ""),
    ] {
        assert_eq!(without_lines(&score(&folder, name, contents, flags)), without_lines(&clean), "{contents:?}");
    }
    assert_eq!(score(&folder, "a.txt", "\n", ""), "");
    let in_a_string = score(&folder, "a.jsonl", r#"{"a\\": NaN, "text": "[1] \" NaN"}"#, "");
    assert_eq!(in_a_string, score(&folder, "a.txt", "[1] \" NaN", ""));
}

#[test]
fn a_bad_line_is_named_before_any_score() {
    let (folder, long) = (Folder::new(), [&b"a\n"[..], &vec![b'a'; 17 << 20]].concat());
    for (name, contents, words) in [
        ("a.txt", &b"a\r\n\r\nn\xe9\n"[..], ["line 3", "UTF-8"]),
        ("a.txt", b"\xff\xfea\0", ["line 1", "UTF-8"]),
        ("a.txt", b"\n{\"text\": \"a\"}\n", ["line 2", "--format"]),
        ("a.txt", b"a\0b\0\n\0", ["line 1", "UTF-16"]),
        ("a.jsonl", b"\"a\"\n\"a\\u0000\"", ["line 2", "NUL"]),
        ("a.json", b"[\n  \"a\"\n]", ["JSON array", "jq"]),
        ("a.txt", b"[{\"text\": \"a\"}]", ["JSON array", "--format text"]),
        ("a.json", b"{\n  \"text\": \"a\"\n}", ["line 1", "must end on the line"]),
        ("a.jsonl", b"{\"text\": NaN}", ["line 1", "expected a string"]),
        ("a.txt", &long, ["line 2", "limit"]),
        ("a.jsonl", b"\"a\"\n{\"text\": }\n", ["line 2", "JSON"]),
        ("a.jsonl", b"\"a\"\n\n{\"text\": 3}\n", ["line 3", "expected a string in \"text\""]),
    ] {
        fs::write(folder.path(name), contents).unwrap();
        folder.fails(&format!("score {name}"), 1, &[name, words[0], words[1]]);
    }
    folder.fails("score absent.txt", 1, &["absent.txt"]);
    fs::write(folder.path("a.txt"), "a").unwrap();
    folder.fails("score . a.txt", 1, &["config.json", "linattn"]);
}

#[test]
fn a_saved_prompt_gives_the_same_text_as_one_that_is_read_again() {
    let (folder, sampling) = (Folder::new(), Sampling::new().with_top_k(5).with_top_p(0.9).with_temperature(0.8));
    let pieces =
        TextModel::load(BUILT_IN).unwrap().generate(&engine(), "Behold,", &sampling.with_seed(3).with_max_tokens(30));
    let expected = pieces.unwrap().map(Result::unwrap).collect::<String>() + "\n";
    let generate = |flags| {
        folder.succeeds(&format!("generate --top-k 5 --top-p 0.9 --temperature 0.8 --seed 3 --max-tokens 30 {flags}"))
    };
    fs::write(folder.path("prompt"), "\u{feff}Beho").unwrap();
    generate("--prompt-file prompt --state-out s");
    assert_eq!(generate("--prompt Behold,"), expected);
    assert_eq!(generate("--prompt ld, --state-in s --state-out s"), expected);
    assert_eq!(generate("--state-in s"), expected);
    assert_eq!(
        folder.succeeds("generate --greedy --max-tokens 9"),
        folder.succeeds("generate --top-k 1 --max-tokens 9")
    );

    folder.fails("generate --top-p 2", 2, &["top-p"]);
    folder.fails("generate --prompt-file prompt --state-out prompt", 1, &["would replace an input"]);
    fs::write(folder.path("prompt"), "a\0b\0").unwrap();
    folder.fails("generate --prompt-file prompt", 1, &["prompt", "UTF-16"]);
    folder.fails("generate --state-in model.safetensors", 1, &["model.safetensors"]);
}

#[test]
fn a_model_without_documents_is_told_what_is_missing() {
    for model in [".", "config.json", "model.safetensors", "model.gguf", "owner/name"] {
        Folder::new().fails(&format!("score {model}"), 1, &[model, "score MODEL FILE"]);
    }
}

#[test]
fn a_tokenizer_may_lie_elsewhere_and_info_says_where_the_tokens_come_from() {
    let folder = Folder::new();
    fs::create_dir(folder.path("t")).unwrap();
    for (name, to) in [("config.json", "."), ("model.safetensors", "."), ("tokenizer.json", "t")] {
        fs::copy(format!("{BUILT_IN}/{name}"), folder.path(to).join(name)).unwrap();
    }
    let expected = score(&folder, "a.txt", "Amen.", "");
    folder.fails("score . a.txt", 1, &["tokenizer.json", "--tokenizer"]);
    assert!(folder.succeeds("info .").contains("--tokenizer"));
    assert_eq!(folder.succeeds("score . a.txt --tokenizer t"), expected);
    folder.fails("info . --tokenizer absent", 1, &["absent"]);
    folder.fails("generate . --tokenizer t --state-out t/tokenizer.json", 1, &["would replace an input"]);

    fs::write(folder.path("generation_config.json"), r#"{"eos_token_id": [44, 46]}"#).unwrap();
    fs::write(folder.path("t/tokenizer_config.json"), "{}").unwrap();
    let info = folder.succeeds("info . --tokenizer t");
    assert!(info.contains("no token, from tokenizer_config.json"), "{info}");
    assert!(info.contains(r#"44 ",", 46 ".", from generation_config.json"#), "{info}");
    let info: Value = serde_json::from_str(&folder.succeeds("info . --tokenizer t --json")).unwrap();
    let end = json!({"ids": [44, 46], "tokens": [",", "."], "source": "generation_config.json"});
    assert_eq!(info["model"]["end_tokens"], end);
}
