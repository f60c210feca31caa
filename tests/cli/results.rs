use linattn::{Backend, Batch};
use safetensors::Dtype;

use crate::{
    Folder, WIDTH,
    common::{
        assert_close, assert_same_bits,
        files::{LAYER_CONFIG, encode, layer, named, renamed, write_model},
        values,
    },
};

const RUN: &str = "run . --input x.npy --output y.npy";

#[test]
fn info_reports_the_machine_and_the_build() {
    let folder = Folder::new();
    let info: serde_json::Value = serde_json::from_str(&folder.succeeds("info . --json --threads 3")).unwrap();
    assert_eq!(info["backends"], serde_json::json!(Backend::available().map(Backend::name).collect::<Vec<_>>()));
    assert_eq!((&info["threads"], &info["model"]["d_model"]), (&3.into(), &WIDTH.into()));
    assert!(info["compiler"].as_str().unwrap().starts_with("rustc 1."));
    assert!(info["target"].as_str().unwrap().starts_with(std::env::consts::ARCH));
    assert!(["caches", "profile"].iter().all(|label| folder.succeeds("info").contains(label)));
}

#[test]
fn the_flag_overrides_the_environment() {
    for (variable, arguments, chosen) in
        [("scalar", "info", "scalar"), ("nonsense", "info --backend Portable", "portable")]
    {
        let output = Folder::new().command(&[], arguments).env("LINATTN_BACKEND", variable).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(&format!("back end   {chosen}")));
    }
}

#[test]
fn amx_that_cannot_be_had_is_refused_by_name() {
    for (value, cause) in [("yes", "must be 0 or 1"), ("1", "needs a CPU with AMX")] {
        let output = Folder::new().command(&[], "info --backend scalar").env("LINATTN_AMX", value).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains("LINATTN_AMX") && message.contains(cause), "{message}");
    }
}

#[test]
fn without_input_it_verifies_a_sample_of_a_generated_batch() {
    let report = Folder::new().succeeds("run . --threads 2");
    for words in ["8192 tokens", "tokens/s", "GFLOP/s", "threads    2", "verified   1024 tokens"] {
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn every_float_type_byte_order_and_layout_gives_the_same_result() {
    let (folder, shape) = (Folder::new(), [3, 5, WIDTH]);
    let x = named("x", &shape).values;
    let transposed: Vec<_> = (0..x.len()).map(|i| x[(i % 3 * 5 + i / 3 % 5) * WIDTH + i / 15]).collect();
    let expected = folder.forward(Batch::new(&x, 3, 5));
    for (dtype, size) in [(Dtype::F16, 2), (Dtype::F32, 4), (Dtype::F64, 8)] {
        for (order, fortran) in [('<', false), ('>', false), ('<', true), ('>', true)] {
            let mut data = encode(if fortran { &transposed } else { &x }, dtype);
            data.chunks_mut(size).filter(|_| order == '>').for_each(<[u8]>::reverse);
            folder.write_npy("x.npy", &format!("'{order}f{size}'"), fortran, &shape, &data);
            folder.succeeds(RUN);
            assert_same_bits(&folder.load("y.npy", &shape), &expected);
        }
    }
}

#[test]
fn empty_batches_keep_their_shape() {
    let folder = Folder::new();
    for shape in [&[0, WIDTH][..], &[0, 7, WIDTH], &[3, 0, WIDTH]] {
        folder.save("x.npy", shape, &[]);
        assert!(folder.succeeds(&format!("{RUN} --verify --state-out s")).contains(" 0 tokens/s"));
        assert!(folder.load("y.npy", shape).is_empty());
        folder.succeeds(&format!("{RUN} --state-in s"));
    }
}

/// `--verify` makes windows small enough for a test to cross them.
#[test]
fn windows_and_padding_change_no_bit() {
    let (folder, tokens, lengths) = (Folder::new(), 33_000, [7, 0, 32_900, 100]);
    let mut x = values(0, 4 * tokens * WIDTH);
    x[7 * WIDTH..2 * tokens * WIDTH].fill(f32::NAN);
    folder.save("x.npy", &[4, tokens, WIDTH], &x);
    folder.save_lengths(&lengths.map(|length| length as f32));
    assert!(folder.succeeds(&format!("{RUN} --lengths l.npy --verify")).contains("verified   33007 tokens"));
    assert_same_bits(&folder.load("y.npy", &[4, tokens, WIDTH]), &folder.forward(Batch::padded(&x, &lengths, tokens)));
}

#[test]
fn lengths_may_be_of_any_numeric_type() {
    let (folder, x) = (Folder::new(), values(0, 2 * 300 * WIDTH));
    folder.save("x.npy", &[2, 300, WIDTH], &x);
    let floats = encode(&[200.0, 3.0], Dtype::F32);
    for (dtype, shape, data) in
        [("'|u1'", &[2][..], &[200, 3][..]), ("'>i2'", &[2, 1], &[0, 200, 0, 3]), ("'<f4'", &[2], &floats)]
    {
        folder.write_npy("l.npy", dtype, false, shape, data);
        folder.succeeds(&format!("{RUN} --lengths l.npy"));
        assert_same_bits(&folder.load("y.npy", &[2, 300, WIDTH]), &folder.forward(Batch::padded(&x, &[200, 3], 300)));
    }
}

#[test]
fn ragged_streams_resume_in_place() {
    let (folder, x, cuts) = (Folder::new(), values(0, 2 * 30 * WIDTH), [11, 20]);
    folder.save("x.npy", &[2, 30, WIDTH], &x);
    folder.save_lengths(&cuts.map(|cut| cut as f32));
    folder.succeeds("run . --input x.npy --lengths l.npy --state-out s");

    let next_ten = |all: &[f32]| -> Vec<f32> {
        all.chunks(30 * WIDTH)
            .zip(cuts)
            .flat_map(|(sequence, cut)| sequence[cut * WIDTH..][..10 * WIDTH].to_vec())
            .collect()
    };
    folder.save("x.npy", &[2, 10, WIDTH], &next_ten(&x));
    folder.succeeds("run . --input x.npy --output x.npy --state-in s --state-out s --verify");
    assert_close(&folder.load("x.npy", &[2, 10, WIDTH]), &next_ten(&folder.forward(Batch::new(&x, 2, 30))), 1e-5);
    let states = linattn::Model::load(&folder.0).unwrap().load_states(folder.path("s")).unwrap();
    assert!(states.iter().map(|state| state.tokens()).eq([21, 30]));
}

#[test]
fn a_prefix_and_a_config_pick_a_layer() {
    let (folder, x) = (Folder::new(), values(0, 4 * WIDTH));
    let expected = folder.forward(Batch::new(&x, 1, 4));
    let tensors = [renamed(&layer(WIDTH), |name| format!("enc.{name}")), layer(3)].concat();
    write_model(folder.0.path(), "{}", &tensors, Dtype::BF16);
    std::fs::write(folder.path("layer.json"), LAYER_CONFIG).unwrap();
    folder.save("x.npy", &[4, WIDTH], &x);
    folder.succeeds(&format!("{RUN} --prefix enc --config layer.json"));
    assert_same_bits(&folder.load("y.npy", &[4, WIDTH]), &expected);
}

#[cfg(unix)]
#[test]
fn links_permissions_and_devices_are_respected() {
    use std::{fs, os::unix::fs::PermissionsExt};

    let folder = Folder::new();
    folder.save("x.npy", &[1, WIDTH], &[1.0; WIDTH]);
    std::os::unix::fs::symlink("target.npy", folder.path("y.npy")).unwrap();
    let mode = |name| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    folder.succeeds(RUN);
    assert_eq!(mode("target.npy"), mode("x.npy"));
    fs::set_permissions(folder.path("target.npy"), fs::Permissions::from_mode(0o640)).unwrap();
    folder.succeeds(RUN);
    assert!(folder.path("y.npy").is_symlink() && mode("target.npy") == 0o640);
    let piped = folder.command(&[], "run . --input x.npy --output /dev/stdout").output().unwrap();
    assert_eq!(piped.stdout, fs::read(folder.path("y.npy")).unwrap());
}
