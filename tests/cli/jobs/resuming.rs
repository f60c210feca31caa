//! Jobs that stop, and the files that they leave.

use std::{
    fs::{self, File},
    io::Write,
    process::Command,
};

use super::{tasks::with_talker, with_rows};
use crate::{Folder, assert_exit};

const GENERATE: &str = "generate --greedy --max-tokens 2 --streams 1 --input";

fn rows(count: usize) -> String {
    (0..count).map(|row| format!("\"{row}. And\"\n")).collect()
}

fn piped(folder: &Folder, arguments: &str, file: &str) -> Command {
    let mut command = folder.command(&[], arguments);
    command.stdin(File::open(folder.path(file)).unwrap());
    command
}

/// `a.jsonl` has twelve records, of which `command` has done eight. A pipe is not checked first, so it meets a bad one.
fn stopped(folder: Folder, command: &str, output: &str) -> Folder {
    fs::write(folder.path("a.jsonl"), rows(12)).unwrap();
    fs::write(folder.path("b.jsonl"), rows(8) + "{broken\n").unwrap();
    assert_exit(piped(&folder, &format!("{command} - --format jsonl --output {output}"), "b.jsonl"), 1, &["line 9"]);
    folder
}

fn read(folder: &Folder, name: &str) -> Vec<u8> {
    fs::read(folder.path(name)).unwrap()
}

fn left_behind(folder: &Folder) -> Vec<String> {
    let names = fs::read_dir(&folder.0).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names
        .filter(|name| name.ends_with(".partial") || name.ends_with(".progress") || name.starts_with(".linattn"))
        .collect()
}

#[test]
fn every_format_goes_on_where_it_stopped_and_is_then_not_written_again() {
    let parquet = cfg!(feature = "parquet").then_some(("embed", ".parquet"));
    let formats =
        [(GENERATE, ""), (GENERATE, ".csv"), ("score", ".jsonl.gz"), ("score", ".tsv.zst"), ("embed", ".npy")];
    for (command, end) in formats.into_iter().chain(parquet) {
        let (name, fresh) = (format!("out{end}"), format!("fresh{end}"));
        let folder = stopped(Folder::new(), command, &name);
        assert!(!folder.path(&name).exists());
        // As if it had been killed while it wrote.
        File::options().append(true).open(folder.path(&format!("{name}.partial"))).unwrap().write_all(b"half").unwrap();
        let resumed = format!("{command} a.jsonl --format jsonl --output {name} --resume");
        folder.succeeds(&resumed);
        folder.succeeds(&format!("{command} a.jsonl --output {fresh}"));
        assert_eq!(read(&folder, &name), read(&folder, &fresh), "{name}");
        assert_eq!(left_behind(&folder), [""; 0]);

        assert_exit(folder.command(&[], &resumed), 0, &["12, all done earlier"]);
        // As if it had been killed just before the file got its name.
        fs::rename(folder.path(&name), folder.path(&format!("{name}.partial"))).unwrap();
        assert_exit(folder.command(&[], &resumed), 0, &["12, all done earlier"]);
        fs::write(folder.path(&name), "changed since").unwrap();
        folder.succeeds(&resumed);
        assert_eq!(read(&folder, &name), read(&folder, &fresh), "{name}");
        fs::write(folder.path("a.jsonl"), rows(13)).unwrap();
        assert_exit(folder.command(&[], &resumed), 0, &["s 13"]);
    }
}

#[test]
fn a_job_is_resumed_only_as_it_began() {
    let folder = with_talker("");
    let command = GENERATE.replace("generate", "generate m");
    let folder = stopped(folder, &command, "out");
    let again = format!("{command} a.jsonl --format jsonl --output out");
    let resumed = format!("{again} --resume");
    folder.fails(&again, 1, &["--resume"]);
    for (option, named) in
        [("--stop x", "sampling"), ("--truncate 9", "--truncate"), ("--json", "format"), ("--n 2", "task")]
    {
        folder.fails(&format!("{resumed} {option}"), 1, &["same model and options", named]);
    }
    let tokenizer = fs::read_to_string(folder.path("m/tokenizer.json")).unwrap();
    let mut lowering: serde_json::Value = serde_json::from_str(&tokenizer).unwrap();
    lowering["normalizer"] = serde_json::json!({"type": "Lowercase"});
    let zeros = "\0".repeat(read(&folder, "out.partial").len());
    for (name, contents, named) in [
        ("m/tokenizer.json", lowering.to_string(), "tokenizer"),
        ("m/chat_template.jinja", "{{ messages }}".into(), "template"),
        ("m/generation_config.json", r#"{"top_k": 3}"#.into(), "sampling"),
        ("a.jsonl", rows(12).replace("3.", "3,"), "not the input"),
        ("a.jsonl", rows(7), "not the input"),
        ("out.partial", zeros, "damaged"),
        ("out.progress", "\0\0\0".into(), "damaged"),
    ] {
        let before = fs::read(folder.path(name));
        fs::write(folder.path(name), contents).unwrap();
        folder.fails(&resumed, 1, &[named]);
        before
            .map_or_else(|_| fs::remove_file(folder.path(name)), |bytes| fs::write(folder.path(name), bytes))
            .unwrap();
    }
    folder.succeeds(&resumed);
}

#[test]
fn stored_progress_of_each_version_is_resumed() {
    let partial = include_bytes!("../../fixtures/progress-v1.partial");
    for progress in [include_str!("../../fixtures/progress-v1.json"), include_str!("../../fixtures/progress-v2.json")] {
        let folder = with_rows(&rows(12));
        let resumed = format!("{GENERATE} a.jsonl --output out --resume");
        fs::write(folder.path("out.progress"), progress).unwrap();
        fs::write(folder.path("out.partial"), vec![0; partial.len()]).unwrap();
        folder.fails(&resumed, 1, &["damaged"]);
        fs::write(folder.path("out.partial"), partial).unwrap();
        folder.fails(&format!("{resumed} --stop x"), 1, &["same model and options"]);
        folder.succeeds(&resumed);
        assert_eq!(read(&folder, "out"), folder.succeeds(&format!("{GENERATE} a.jsonl")).as_bytes());
    }
}

#[test]
fn old_results_outlive_a_job_whose_records_are_all_bad() {
    let folder = with_rows("{broken\n{\"txet\": \"a\"}\n");
    fs::write(folder.path("out"), "old").unwrap();
    for file in ["a.jsonl", "-"] {
        let command = piped(&folder, &format!("score {file} --format jsonl --skip-bad --output out"), "a.jsonl");
        assert_exit(command, 1, &["every record is bad", "line 1"]);
        assert_eq!((read(&folder, "out"), left_behind(&folder)), (b"old".into(), vec![]));
    }
}

#[test]
fn an_input_is_never_taken_for_the_partial_results() {
    let folder = with_rows("");
    fs::write(folder.path("out.partial"), "Amen.\n").unwrap();
    folder.fails("generate --input out.partial --max-tokens 1 --output out", 1, &["replace an input"]);
    assert_eq!(read(&folder, "out.partial"), b"Amen.\n");
}

#[cfg(unix)]
#[test]
fn results_collect_beside_the_file_that_a_link_names_and_as_privately() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = Folder::new();
    fs::write(folder.path("real"), "old").unwrap();
    fs::set_permissions(folder.path("real"), PermissionsExt::from_mode(0o600)).unwrap();
    symlink("real", folder.path("link")).unwrap();
    let folder = stopped(folder, "score", "link");
    let mode = |name| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["real.partial", "real.progress"].map(mode), [0o600; 2]);
    folder.succeeds("score a.jsonl --format jsonl --output link --resume");
    assert!(folder.path("link").is_symlink() && read(&folder, "real").starts_with(b"log_likelihood"));
    assert_eq!(mode("real"), 0o600);

    for name in ["out.partial", "out.progress"] {
        symlink("real", folder.path(name)).unwrap();
        folder.fails("score a.jsonl --output out --resume", 1, &[name, "link"]);
        fs::remove_file(folder.path(name)).unwrap();
    }
}

#[cfg(unix)]
#[test]
fn a_job_does_not_read_its_own_results() {
    let folder = with_rows(&rows(2));
    for arguments in ["a.jsonl", "-", "a.jsonl --output /dev/stdout"] {
        let mut command = piped(&folder, &format!("score {arguments}"), "a.jsonl");
        command.stdout(File::options().append(true).open(folder.path("a.jsonl")).unwrap());
        assert_exit(command, 1, &["input"]);
        assert_eq!(read(&folder, "a.jsonl"), rows(2).as_bytes());
    }
}

#[test]
fn the_exit_status_says_whether_the_results_were_written() {
    let (folder, closed) = (with_rows("\"And\"\n{broken\n"), || std::io::pipe().unwrap().1);
    let mut command = folder.command(&[], "score a.jsonl --skip-bad --output out");
    assert!(command.stderr(closed()).status().unwrap().success() && folder.path("out").exists());
    for arguments in ["score a.jsonl --skip-bad", "generate --max-tokens 1"] {
        let mut command = folder.command(&[], arguments);
        command.stdout(closed());
        assert_exit(command, 1, &["closed"]);
    }
}
