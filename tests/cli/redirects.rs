//! Outputs that name an open descriptor, and inputs that change meanwhile.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileExt, symlink},
    process::{Command, Stdio},
};

use crate::{Folder, WIDTH, assert_exit, common::values};

/// With `x.npy`, and what a run makes of it in `y.npy` and `s`.
fn after_a_run(sequences: usize) -> Folder {
    let folder = Folder::new();
    folder.save("x.npy", &[sequences, 1, WIDTH], &values(0, sequences * WIDTH));
    folder.succeeds("run . --input x.npy --output y.npy --state-out s");
    folder
}

/// In `script`, `"$@"` is the run.
fn run_in_shell(folder: &Folder, script: &str, flags: &str) -> Command {
    folder.command(&["sh", "-c", script, "sh"], &format!("run . --input x.npy {flags}"))
}

#[test]
fn a_descriptor_is_continued_and_gets_no_report() {
    let folder = after_a_run(2);
    symlink("/dev/stdout", folder.path("link")).unwrap();
    symlink("/dev/fd", folder.path("folder")).unwrap();
    for (name, script, is_reported) in [
        ("/dev/stdout", r#"printf '<' >log; "$@" >>log; printf '>' >>log"#, true),
        ("/dev/stdout", r#"{ printf '<'; "$@"; printf '>'; } >log"#, true),
        ("/dev/stdout", r#"{ printf '<'; "$@"; printf '>'; } >log 2>&1"#, false),
        ("/dev/fd/1", r#"{ printf '<'; "$@"; printf '>'; } | cat >log"#, true),
        ("/proc/self/fd/1", r#"{ printf '<'; "$@"; printf '>'; } 2>&1 | cat >log"#, false),
        ("link", r#"{ printf '<'; "$@"; printf '>'; } >log"#, true),
        ("folder/3", r#"{ printf '<'; "$@" 3>&1; printf '>'; } >log"#, true),
        ("/dev/stderr", r#"{ printf '<' >&2; "$@"; printf '>' >&2; } 2>log"#, true),
        ("/dev/fd/7", r#"printf '<' >log; "$@" 7>>log; printf '>' >>log"#, true),
    ] {
        for (flag, file) in [("--output", "y.npy"), ("--state-out", "s")] {
            let output = run_in_shell(&folder, script, &format!("{flag} {name}")).output().unwrap();
            let expected = [b"<", &fs::read(folder.path(file)).unwrap()[..], b">"].concat();
            assert!(fs::read(folder.path("log")).unwrap() == expected, "{flag} {name} in {script}: {output:?}");
            let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert_eq!(report.contains("tokens/s"), is_reported, "{flag} {name} in {script}");
        }
    }
}

#[test]
fn a_descriptor_cannot_mix_outputs_or_change_an_input() {
    let folder = after_a_run(2);
    let contents = || ["x.npy", "y.npy", "s", "config.json"].map(|name| fs::read(folder.path(name)).unwrap());
    let before = contents();
    for (script, flags, words) in [
        (r#""$@""#, "--output /dev/stdout --state-out /dev/fd/1", "different files"),
        (r#""$@" >>s"#, "--output /dev/stdout --state-out s", "different files"),
        (r#""$@" >>x.npy"#, "--output /dev/stdout", "while it is read"),
        (r#""$@" >>config.json"#, "--output /dev/stdout", "another kind"),
        (r#""$@" <y.npy"#, "--output /dev/stdin", "not open for writing"),
        (r#""$@""#, "--output /dev/fd/99", "/dev/fd/99"),
    ] {
        assert_exit(run_in_shell(&folder, script, flags), 1, &[words]);
    }
    assert!(contents() == before);
    assert!(folder.succeeds("run . --input x.npy --output /dev/null --state-out /dev/null").contains("tokens/s"));
}

#[test]
fn tune_continues_a_descriptor() {
    let folder = Folder::new();
    let shell = ["sh", "-c", r#"echo kept >log; "$@" >>log"#, "sh"];
    assert_exit(folder.command(&shell, "tune --shape causal:1x20x1x8 --output /dev/stdout"), 0, &["crossover"]);
    let log = fs::read_to_string(folder.path("log")).unwrap();
    fs::write(folder.path("t.json"), log.strip_prefix("kept\n").unwrap()).unwrap();
    folder.succeeds("info --tuning t.json");
}

#[cfg(feature = "text")]
#[test]
fn generated_text_stays_out_of_the_state() {
    let (folder, generate) = (Folder::new(), "generate --prompt And --greedy --max-tokens 5 --state-out");
    let text = folder.succeeds(&format!("{generate} s"));
    let output = folder.command(&[], &format!("{generate} /dev/stdout")).output().unwrap();
    assert!(output.stdout == fs::read(folder.path("s")).unwrap());
    assert_eq!(output.stderr, text.as_bytes());
}

#[test]
fn an_input_that_changes_during_the_run_is_an_error() {
    fn overwrite(file: &File) {
        file.write_all_at(&1f32.to_le_bytes(), file.metadata().unwrap().len() - 4).unwrap();
    }
    /// As a memory map may, and in a place that has been read.
    fn overwrite_unseen(file: &File) {
        let time = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(&[0; 64], 1000).and_then(|()| file.set_modified(time)).unwrap();
    }
    let truncate: fn(&File) = |file| file.set_len(1000).unwrap();

    // More sequences than one window takes. The first window's output does not fit in a pipe.
    let folder = after_a_run(17_000);
    for (name, change) in [("x.npy", truncate), ("x.npy", overwrite), ("x.npy", overwrite_unseen), ("s", overwrite)] {
        let before = fs::read(folder.path(name)).unwrap();
        let mut command = folder.command(&[], "run . --input x.npy --state-in s --output /dev/stdout --state-out t");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdout = child.stdout.take().unwrap();
        stdout.read_exact(&mut [0; 1000]).unwrap();
        change(&File::options().write(true).open(folder.path(name)).unwrap());
        io::copy(&mut stdout, &mut io::sink()).unwrap();

        let output = child.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("{name}: the file changed")), "{output:?}");
        assert_eq!((output.status.code(), folder.path("t").exists()), (Some(1), false));
        fs::write(folder.path(name), before).unwrap();
    }
}
