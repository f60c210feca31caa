use std::fs;

use linattn::Backend;
use safetensors::Dtype;

use crate::{
    Folder, WIDTH, assert_exit,
    common::{
        files::{LAYER_CONFIG, encode, layer, listing, write_model},
        values,
    },
};

const RUN: &str = "run . --input x.npy --output y.npy --state-out s";

/// A folder whose outputs already exist.
fn with_old_outputs() -> Folder {
    let folder = Folder::new();
    folder.save("x.npy", &[2, 3, WIDTH], &values(0, 6 * WIDTH));
    folder.save_lengths(&[3.0, 3.0]);
    ["y.npy", "s"].iter().for_each(|name| fs::write(folder.path(name), "old").unwrap());
    folder
}

#[track_caller]
fn assert_untouched(folder: &Folder) {
    assert_eq!(["y.npy", "s"].map(|name| fs::read_to_string(folder.path(name)).unwrap()), ["old"; 2]);
    assert_eq!(listing(folder.0.path()), ["config.json", "l.npy", "model.safetensors", "s", "x.npy", "y.npy"]);
}

#[test]
fn bad_usage_exits_with_2() {
    for arguments in
        ["", "walk", "run --threads 0", "run --chunk-size 0", "run --backend gpu", "run --prefix p", "run --input"]
    {
        Folder::new().fails(arguments, 2, &["help"]);
    }
}

#[test]
fn a_back_end_that_the_cpu_lacks_is_an_error() {
    let folder = Folder::new();
    let lacking = if Backend::available().any(|backend| backend == Backend::Neon) { "avx2" } else { "neon" };
    folder.fails(&format!("run --backend {lacking}"), 1, &[lacking, "not available", "scalar"]);
    let mut command = folder.command(&[], "info");
    command.env("LINATTN_BACKEND", lacking);
    assert_exit(command, 1, &[lacking]);
}

#[test]
fn too_many_threads_in_the_environment_are_an_error() {
    let folder = Folder::new();
    let mut command = folder.command(&[], "info");
    command.env("RAYON_NUM_THREADS", "100000");
    assert_exit(command, 1, &["RAYON_NUM_THREADS", "1024"]);

    // No system grants a stack of this size.
    let mut command = folder.command(&[], "info");
    command.env("RUST_MIN_STACK", (1u64 << 60).to_string());
    assert_exit(command, 1, &["cannot start the threads"]);
}

#[test]
fn bad_arrays_are_explained() {
    let (folder, row) = (with_old_outputs(), encode(&[1.0; WIDTH], Dtype::F32));
    let too_large = [1.0, 1.0, 1e300, 1.0, 1.0, 1.0, 1.0, 1.0].map(f64::to_le_bytes);
    for (dtype, shape, data, words) in [
        ("'<f4'", &[WIDTH][..], &row[..], "[tokens, 8] or [batch, tokens, 8], found [8]"),
        ("'<f4'", &[2, 4], &row, "found [2, 4]"),
        ("'<f4'", &[2, WIDTH], &row, "but 32 bytes follow"),
        ("'<f4'", &[1 << 40, 1 << 40, WIDTH], &row, "but 32 bytes follow"),
        ("'<f4'", &[1 << 50, 0, WIDTH], &[], "limit"),
        ("'<i4'", &[1, WIDTH], &row, "type <i4"),
        ("'|O'", &[1, WIDTH], &row, "Python objects"),
        ("[('a', '<f4')]", &[1, WIDTH], &row, "records"),
        ("'<f8'", &[1, WIDTH], too_large.as_flattened(), "inf at position [0, 2]"),
    ] {
        folder.write_npy("x.npy", dtype, false, shape, data);
        folder.fails(RUN, 1, &["x.npy", words]);
    }
    for (bytes, words) in [
        (&b""[..], "not an .npy"),
        (b"1,2\n", "not an .npy"),
        (b"\x93NUMPY\x01\0\x76\0{'descr'", "ends inside its header"),
        (b"PK\x03\x04", "numpy.save"),
        (b"\x93NUMPY\x02\0\xff\xff\xff\xff", "limit"),
    ] {
        fs::write(folder.path("x.npy"), bytes).unwrap();
        folder.fails(RUN, 1, &["x.npy", words]);
    }
    folder.fails("run . --input absent.npy", 1, &["absent.npy"]);
    folder.fails("run . --input .", 1, &["not a regular file"]);
    assert_untouched(&folder);
}

#[test]
fn values_that_are_not_finite_are_located() {
    let (folder, mut x) = (with_old_outputs(), values(0, 6 * WIDTH));
    x[5 * WIDTH + 3] = f32::NAN;
    folder.save("x.npy", &[2, 3, WIDTH], &x);
    folder.fails(RUN, 1, &["x.npy", "NaN at position [1, 2, 3]"]);
    folder.save("x.npy", &[1, WIDTH], &[1e30; WIDTH]);
    folder.fails(RUN, 1, &["x.npy", "overflowed"]);
    assert_untouched(&folder);
}

#[test]
fn bad_lengths_are_explained() {
    let folder = with_old_outputs();
    for (lengths, words) in
        [(&[1.0, 4.0][..], "length 4 of sequence 1"), (&[-1.0, 1.0], "length -1"), (&[1.0], "[2], found [1]")]
    {
        folder.save_lengths(lengths);
        folder.fails(&format!("{RUN} --lengths l.npy"), 1, &["l.npy", words]);
    }
    assert_untouched(&folder);
}

#[test]
fn states_must_fit_the_model_and_the_batch() {
    let folder = with_old_outputs();
    folder.fails("run . --input x.npy --state-in model.safetensors", 1, &["model.safetensors", "not a linattn state"]);
    folder.fails("run . --input x.npy --output s --state-out ./s", 1, &["different files"]);
    for flags in ["--state-out x.npy", "--state-out model.safetensors", "--lengths l.npy --output l.npy"] {
        folder.fails(&format!("run . --input x.npy {flags}"), 1, &["input of another kind"]);
    }
    folder.fails("run . --input x.npy --output y.npy --state-out absent/s", 1, &["absent/s"]);
    assert_untouched(&folder);

    folder.succeeds(RUN);
    folder.fails("run . --state-in s", 1, &["s: ", "is 2, but 8"]);
    for (field, words) in [(r#""eps": 0.1"#, "different model"), (r#""mode": "bidirectional""#, "bidirectional")] {
        write_model(folder.0.path(), &LAYER_CONFIG.replace('}', &format!(", {field}}}")), &layer(WIDTH), Dtype::F32);
        folder.fails("run . --input x.npy --state-in s", 1, &["s: ", words]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_space_leaves_the_old_files() {
    let folder = with_old_outputs();
    folder.save("x.npy", &[4000, WIDTH], &values(0, 4000 * WIDTH));
    // A limit on file size fails a write part-way, as a full disk does. Its signal must not end the program.
    let limited = ["env", "--default-signal", "sh", "-c", "ulimit -f 16; exec \"$@\"", "sh"];
    assert_exit(folder.command(&limited, RUN), 1, &["y.npy"]);
    assert_untouched(&folder);
}

#[cfg(target_os = "linux")]
#[test]
fn an_interrupt_leaves_the_old_files() {
    use std::{process::Command, thread, time::Duration};

    // A gigabyte of zeros that takes no space, and far longer to run than to interrupt.
    let (folder, tokens) = (with_old_outputs(), 1 << 25);
    folder.write_npy("x.npy", "'<f4'", false, &[tokens, WIDTH], &[]);
    let input = fs::File::options().append(true).open(folder.path("x.npy")).unwrap();
    input.set_len(input.metadata().unwrap().len() + (tokens * WIDTH * 4) as u64).unwrap();

    // Signals that the test's own parent ignores would be ignored by the program too.
    let mut child = folder.command(&["env", "--default-signal"], RUN).spawn().unwrap();
    while listing(folder.0.path()).len() < 8 && child.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(5));
    }
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_untouched(&folder);
}
