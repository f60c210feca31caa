//! `run` with a whole task model, and with streams that come and go.

use std::fs;

use linattn::{Batch, Model};
use safetensors::Dtype;

use crate::{
    Folder, WIDTH,
    common::{
        assert_close,
        files::{layer, named, write_model},
        values,
    },
};

/// It takes `inputs` values a token, and gives 2 a sequence.
fn classifier(inputs: usize) -> Folder {
    let (folder, mut tensors) = (Folder::new(), layer(WIDTH));
    tensors.extend([named("input_proj.weight", &[WIDTH, inputs]), named("head.weight", &[2, WIDTH])]);
    let config = format!(
        r#"{{"model_type": "linattn", "format_version": 2, "d_model": 8, "n_heads": 2, "pooling": "mean", "d_out": 2,
        "input": {{"kind": "linear", "width": {inputs}}}, "positions": {{"kind": "sinusoidal"}}}}"#
    );
    write_model(folder.0.path(), &config, &tensors, Dtype::F32);
    folder
}

#[test]
fn a_pooled_model_gives_a_row_for_each_sequence() {
    let (folder, x) = (classifier(32), values(0, 3 * 50 * 32));
    folder.save("x.npy", &[3, 50, 32], &x);
    folder.save_lengths(&[50.0, 0.0, 7.0]);
    let (run, expected) = ("run . --input x.npy --output y.npy", folder.forward(Batch::padded(&x, &[50, 0, 7], 50)));
    assert!(folder.succeeds(&format!("{run} --lengths l.npy --verify")).contains("57 tokens against"));
    assert_eq!(folder.load("y.npy", &[3, 2]), expected);
    assert!(folder.succeeds(&format!("{run} --lengths l.npy --verify --quantize q8_0")).contains("fast arithmetic"));
    assert_ne!(folder.load("y.npy", &[3, 2]), expected);

    folder.save("x.npy", &[50, 32], &x[..50 * 32]);
    folder.succeeds(run);
    assert_eq!(folder.load("y.npy", &[2]), expected[..2]);
    assert!(folder.succeeds("info .").contains("32 values a token in, 2 values a sequence (mean pooling) out"));
}

#[test]
fn pooling_goes_on_from_window_to_window() {
    // A window has 512 such tokens.
    let (folder, x) = (classifier(8192), values(0, 8192 + 600));
    let x: Vec<_> = (0..600).map(|token| &x[token..token + 8192]).collect::<Vec<_>>().concat();
    folder.save("x.npy", &[600, 8192], &x);
    folder.succeeds("run . --input x.npy --output y.npy");
    assert_eq!(folder.load("y.npy", &[2]), folder.forward(Batch::new(&x, 1, 600)));
}

#[test]
fn streams_come_and_go_by_id() {
    let folder = classifier(3);
    let sensor = |id: &str| values(id.as_bytes()[0].into(), 40 * 3);
    // Each stream gets its next 10 tokens, after those that it has `had`.
    let day = |streams: &[(&str, usize)], flags: &str| {
        let x: Vec<_> = streams.iter().flat_map(|&(id, had)| sensor(id)[3 * had..][..30].to_vec()).collect();
        folder.save("x.npy", &[streams.len(), 10, 3], &x);
        let lines: String = streams.iter().flat_map(|(id, _)| [id, "\r\n"]).collect();
        fs::write(folder.path("ids"), format!("\u{feff}{lines}")).unwrap();
        let report = folder.succeeds(&format!("run . --input x.npy --output y.npy --state-out s --verify {flags}"));
        for (y, &(id, had)) in folder.load("y.npy", &[streams.len(), 2]).chunks(2).zip(streams) {
            assert_close(y, &folder.forward(Batch::new(&sensor(id)[..3 * (had + 10)], 1, had + 10)), 1e-5);
        }
        report
    };
    let saved = || {
        let states = Model::load(&folder.0).unwrap().load_states(folder.path("s")).unwrap();
        states.iter().map(|state| format!("{} {}", state.id().unwrap(), state.tokens())).collect::<Vec<_>>()
    };
    let resume = "--state-in s --stream-ids ids";
    day(&[("a", 0), ("b", 0), ("c", 0)], "");
    assert!(day(&[("a", 10), ("b", 10), ("c", 10)], resume).contains("3 resumed in order"));
    assert!(day(&[("c", 20), ("d", 0), ("a", 20)], resume).contains("2 resumed, 1 new, 1 absent"));
    assert_eq!(saved(), ["c 30", "d 10", "a 30", "b 20"]);
    assert!(day(&[("b", 20), ("d", 10)], &format!("{resume} --drop-absent")).contains("2 resumed, 0 new, 2 dropped"));

    let run = "run . --input x.npy --state-in s --state-out s";
    folder.fails(run, 1, &["--stream-ids"]);
    for (ids, words) in
        [(&b"b\nb"[..], "same id"), (b"b", "1 ids"), (b"b\n\nd", "line 2 is blank"), (b"\xff\xfeb\0", "UTF-8")]
    {
        fs::write(folder.path("ids"), ids).unwrap();
        folder.fails(&format!("{run} --stream-ids ids"), 1, &["ids", words]);
    }
    assert_eq!(saved(), ["b 30", "d 20"]);

    folder.write_npy("ids", "'<U2'", false, &[2], b"d\0\0\0\0\0\0\0\xe4\0\0\x007\0\0\0");
    folder.succeeds(&format!("{run} --stream-ids ids"));
    folder.write_npy("ids", "'<i2'", false, &[2], &[7, 0, 1, 1]);
    folder.succeeds(&format!("{run} --stream-ids ids"));
    assert_eq!(saved(), ["7 10", "257 10", "d 30", "ä7 10", "b 30"]);
}
