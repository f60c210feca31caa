//! State files.

mod common;

use std::fs;

use common::{assert_close, assert_fails, assert_same_bits, engine, engines, files::listing, values};
use linattn::{Batch, BlockConfig, Config, Error, MlpKind, Model, State};
use tempfile::tempdir;

const WIDTH: usize = 6;

fn model(seed: u64) -> Model {
    Model::seeded(&Config::new(WIDTH, 2).with_blocks(2, BlockConfig::default().with_mlp(MlpKind::Gelu, 5)), seed)
        .unwrap()
}

/// The length of each stream: one is past the start of compensation.
const LENGTHS: [usize; 3] = [0, 30, 2500];

fn streams(model: &Model) -> Vec<State> {
    let mut states = vec![model.new_state().unwrap(); 3];
    model.advance(&engine(), Batch::padded(&values(0, 3 * 2500 * WIDTH), &LENGTHS, 2500), &mut states).unwrap();
    states
}

#[test]
fn a_loaded_state_continues_bit_for_bit() {
    let (model, folder, x) = (Model::seeded(&Config::new(40, 2), 0).unwrap(), tempdir().unwrap(), values(0, 2200 * 40));
    let path = folder.path().join("state");
    let mut state = model.new_state().unwrap();
    for tokens in [0, 5, 2200, 70] {
        model.save_state(&state, &path).unwrap();
        let mut states = [state, model.load_state(&path).unwrap()];
        let [kept, loaded] = states
            .each_mut()
            .map(|state| model.advance(&engine(), Batch::new(&x[..tokens * 40], 1, tokens), &mut [state]));
        assert_same_bits(&kept.unwrap(), &loaded.unwrap());
        [state, _] = states;
    }
    assert_eq!(listing(folder.path()), ["state"]);
}

/// The fixture is `streams(&model(0))` as format version 1 first stored it. It must never be
/// regenerated: it also pins seeded weights and the fingerprint.
#[test]
fn a_file_of_version_1_still_opens() {
    let (model, before, next) = (model(0), values(0, 3 * 2500 * WIDTH), values(1, 3 * WIDTH));
    let mut expected = Vec::new();
    for ((before, length), next) in before.chunks(2500 * WIDTH).zip(LENGTHS).zip(next.chunks(WIDTH)) {
        let whole = [&before[..length * WIDTH], next].concat();
        expected.extend(model.forward_reference(Batch::new(&whole, 1, length + 1)).unwrap().split_off(length * WIDTH));
    }
    for engine in engines() {
        let mut states =
            model.load_states(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-v1.safetensors")).unwrap();
        assert!(states.iter().map(|state| state.tokens() as usize).eq(LENGTHS));
        assert_close(&model.step_many(&engine, &next, &mut states).unwrap(), &expected, 1e-5);
    }
}

#[test]
fn other_files_are_refused() {
    let (model, other, folder) = (model(0), model(1), tempdir().unwrap());
    let path = folder.path().join("saved");
    model.save_states(&streams(&model), &path).unwrap();
    assert!(matches!(other.load_states(&path).unwrap_err().root(), Error::ForeignState { .. }));
    assert_fails(model.load_state(&path), &["saved", "is 3, but 1"]);

    let good = fs::read(&path).unwrap();
    let edited = |from: &[u8], to: &[u8]| {
        let at = good.windows(from.len()).position(|window| window == from).unwrap();
        [&good[..at], to, &good[at + from.len()..]].concat()
    };
    let overwritten =
        |back: usize, bytes: [u8; 4]| [&good[..good.len() - back], &bytes, &good[good.len() - back + 4..]].concat();
    for (bytes, words) in [
        (edited(br#""format_version":"1""#, br#""format_version":"2""#), "format_version \"2\""),
        (edited(b"linattn-state", b"someone-else!"), "not a linattn state"),
        (edited(b"\"sums\"", b"\"sins\""), "lacks a F32 tensor \"sums\""),
        (overwritten(4, [0xff; 4]), "token count"),
        (overwritten(28, f32::NAN.to_le_bytes()), "NaN at position [2, 1, 1, 1, 2, 3]"),
        (good[..good.len() - 9].to_vec(), "follow"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_fails(model.load_states(&path), &["saved", words]);
    }
}

#[test]
fn a_failed_save_leaves_the_old_file() {
    let (model, folder) = (model(0), tempdir().unwrap());
    let path = folder.path().join("saved");
    fs::write(&path, "old").unwrap();
    let mut states = streams(&model);
    assert_fails(self::model(1).save_states(&states, &path), &["different model"]);
    // Finite input can still overflow.
    let bare = Model::seeded(&Config::new(WIDTH, 2), 0).unwrap();
    states = vec![bare.new_state().unwrap(); 3];
    bare.step(&engine(), &[1e30, -1e30, 1e30, 1e30, -1e30, 1e30], &mut states[2]).unwrap();
    assert_fails(bare.save_states(&states, &path), &["saved", "stream 2", "finite"]);
    states = streams(&model);
    assert_fails(model.save_state(&states[0], folder.path().join("no/such")), &["no/such"]);
    assert_eq!((fs::read_to_string(&path).unwrap(), listing(folder.path())), ("old".into(), vec!["saved".into()]));
}

#[test]
fn input_that_would_spoil_a_stream_is_refused_and_changes_none() {
    let model = model(0);
    let (mut states, mut x) = (streams(&model), values(1, 3 * WIDTH));
    let before = model.states_to_bytes(&states).unwrap();
    for bad in [f32::NAN, f32::INFINITY] {
        x[WIDTH + 4] = bad;
        assert_fails(model.step_many(&engine(), &x, &mut states), &["stream 1", "[0, 4]"]);
        assert_fails(model.step(&engine(), &x[WIDTH..2 * WIDTH], &mut states[0]), &["stream 0", "finite"]);
    }
    assert_eq!(model.states_to_bytes(&states).unwrap(), before);
    // Padding is never read.
    model.advance(&engine(), Batch::padded(&x, &[1, 0, 1], 1), &mut states).unwrap();
}

#[test]
fn a_state_file_is_not_taken_for_a_model() {
    let (model, folder) = (model(0), tempdir().unwrap());
    let path = folder.path().join("state.safetensors");
    model.save_states(&streams(&model), &path).unwrap();
    assert_fails(Model::load(&path), &["a state file", "--state-in"]);
    assert_fails(linattn::LanguageModel::load(&path), &["a state file", "--state-in"]);
}
