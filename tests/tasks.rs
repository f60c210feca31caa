//! Model format 2, and the ids of streams. `python/tests/test_tasks.py` compares the format with PyTorch.

mod common;

use std::path::Path;

use common::{assert_close, assert_fails, assert_same_bits, engine, engines, files, values};
use linattn::{Batch, BlockConfig, Config, Engine, Model, State, Tensors};

const SENSORS: &str = r#""input": {"kind": "linear", "width": 3}, "positions": {"kind": "sinusoidal"}"#;
const TOKENS: &str =
    r#""input": {"kind": "embedding", "vocab_size": 9}, "positions": {"kind": "learned", "length": 6}"#;

fn config(fields: &str) -> linattn::Result<Config> {
    Config::from_json(&format!(
        r#"{{"model_type": "linattn", "format_version": 2, "d_model": 8, "n_heads": 2, {fields}}}"#
    ))
}

fn seeded(fields: &str) -> Model {
    Model::seeded(&config(fields).unwrap(), 0).unwrap()
}

#[test]
fn every_kind_of_end_agrees_with_the_reference_whatever_the_threads() {
    let (lengths, tokens) = ([700, 0, 5, 1, 130], 700);
    let engines = [1, 3].map(|threads| Engine::builder().threads(threads).block_size(64).build().unwrap());
    let poolings =
        ["mean", "first", "last", "max"].map(|kind| format!(r#"{SENSORS}, "pooling": "{kind}", "d_out": 5"#));
    let others = [SENSORS, r#""d_out": 11"#, r#""pooling": "max", "rope": {"theta": 100}"#].map(String::from);
    for ends in poolings.iter().chain(&others) {
        for stack in [r#""n_layers": 2, "block": {"final_norm": true}"#, r#""head_dim": 6"#] {
            for mode in ["causal", "bidirectional"] {
                let model = seeded(&format!(r#"{ends}, {stack}, "mode": "{mode}""#));
                let x = values(0, lengths.len() * tokens * model.config().input_width());
                let batch = Batch::padded(&x, &lengths, tokens);
                let [one, three] = engines.each_ref().map(|engine| model.forward(engine, batch).unwrap());
                assert_close(&one, &model.forward_reference(batch).unwrap(), 1e-5);
                assert_same_bits(&one, &three);
            }
        }
    }
}

#[test]
fn positions_and_pooling_go_on_across_a_saved_state() {
    let (engine, x) = (engine(), values(0, 200 * 3));
    for pooling in ["mean", "first", "last", "max"] {
        let model = seeded(&format!(r#"{SENSORS}, "pooling": "{pooling}", "d_out": 2"#));
        let (mut states, mut start) = (vec![model.new_state().unwrap()], 0);
        for end in [0, 1, 70, 70, 200] {
            let y = model.advance(&engine, Batch::new(&x[3 * start..3 * end], 1, end - start), &mut states).unwrap();
            assert_close(&y, &model.forward_reference(Batch::new(&x[..3 * end], 1, end)).unwrap(), 1e-5);
            (states, start) = (model.states_from_bytes(&model.states_to_bytes(&states).unwrap()).unwrap(), end);
        }
        states[0].reset();
        let y = model.step(&engine, &x[..3], &mut states[0]).unwrap();
        assert_close(&y, &model.forward_reference(Batch::new(&x[..3], 1, 1)).unwrap(), 1e-5);
    }
}

#[test]
fn a_nan_shows_in_its_own_pooled_row() {
    let (model, mut x) = (seeded(r#""pooling": "max""#), values(0, 2 * 4 * 8));
    x[20] = f32::NAN;
    let y = model.forward(&engine(), Batch::new(&x, 2, 4)).unwrap();
    assert!(y[..8].iter().all(|y| y.is_nan()) && y[8..].iter().all(|y| y.is_finite()));
}

#[test]
fn bad_input_is_refused_and_changes_no_stream() {
    let (model, engine) = (seeded(TOKENS), engine());
    let mut states = [model.new_state().unwrap()];
    model.advance_ids(&engine, Batch::new(&[1, 2, 3, 8], 1, 4), &mut states).unwrap();
    assert_fails(model.advance_ids(&engine, Batch::new(&[1, 9], 1, 2), &mut states), &["id 9", "[0, 1]"]);
    assert_fails(model.advance_ids(&engine, Batch::new(&[1; 3], 1, 3), &mut states), &["7 tokens", "length of 6"]);
    assert_fails(model.step(&engine, &[1.0], &mut states[0]), &["takes token ids"]);
    assert_eq!(states[0].tokens(), 4);
    assert_fails(model.forward_ids_reference(Batch::new(&[1; 7], 1, 7)), &["7 tokens"]);
    assert_fails(seeded(SENSORS).forward_ids(&engine, Batch::new(&[1; 3], 1, 1)), &["takes vectors"]);
}

#[test]
fn faulty_configs_are_explained() {
    for (fields, words) in [
        (r#""input": {"kind": "conv"}"#, "`linear` or `embedding`"),
        (r#""input": {"kind": "linear", "width": 0}"#, "input.width must be at least 1"),
        (r#""positions": {"kind": "sinusoidal", "base": 100}"#, "unknown field `base`"),
        (r#""positions": {"kind": "learned", "length": 99999999999}"#, "limit"),
        (r#""pooling": "cls""#, "`first`"),
        (r#""mixer": "mamba""#, "gated_deltanet"),
        (r#""mixer": "gla""#, "needs a block"),
        (r#""mixer": ["gla", "linear"], "block": {}"#, "lists 2 layers"),
        (r#""mixer": "gla", "block": {}, "mode": "bidirectional""#, "causal"),
        (r#""mixer": "gla", "block": {}, "feature_map": "relu""#, "only for the linear"),
        (r#""mixer": "gla", "block": {}, "rope": {"theta": 100}"#, "rope is only"),
        (r#""conv_size": 4"#, "only for the gla"),
        (r#""head_dim": 5, "rope": {"theta": 100}"#, "even"),
        (r#""head_dim": 262144"#, "limit"),
    ] {
        assert_fails(config(fields), &[words]);
    }
    let unversioned = r#"{"model_type": "linattn", "d_model": 8, "n_heads": 2, "d_out": 3}"#;
    assert_fails(Config::from_json(unversioned), &["\"format_version\": 2"]);

    let table = [files::named("embedding.weight", &[9, 8]), files::named("embedding.bias", &[9])];
    let tensors = files::in_memory(&[&files::layer(8)[..], &table].concat());
    assert_fails(Model::from_tensors(&config(TOKENS).unwrap(), &tensors, ""), &["no use for \"embedding.bias\""]);
}

#[test]
fn only_what_is_used_changes_the_fingerprint() {
    let plain = Model::seeded(&Config::new(8, 2).with_blocks(1, BlockConfig::default()), 0).unwrap().fingerprint();
    assert_eq!(seeded(r#""block": {}, "mixer": "linear", "head_dim": 4"#).fingerprint(), plain);
    let mut seen = vec![plain];
    for fields in [r#""pooling": "last""#, r#""pooling": "max""#, r#""rope": {"theta": 9}"#, r#""rope": {"theta": 8}"#]
    {
        let fingerprint = seeded(&format!(r#""block": {{}}, {fields}"#)).fingerprint();
        assert!(!seen.contains(&fingerprint), "{fields}");
        seen.push(fingerprint);
    }
}

/// Each fixture is a folder as format 2 first stored it, with an input of 2 × 12 tokens, PyTorch's output in `f64`,
/// and the two streams after 7 tokens. They must never be regenerated: they also pin the fingerprints.
#[test]
fn folders_and_states_of_version_2_still_open() {
    for name in ["sensors-v2", "tokens-v2"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
        let (model, case) = (Model::load(&folder).unwrap(), Tensors::open(folder.join("case.safetensors")).unwrap());
        let [x, expected] = ["x", "expected"].map(|name| case.read(name, case.shape(name).unwrap()).unwrap());
        let rest: Vec<_> = x.chunks(x.len() / 2).flat_map(|row| row[row.len() / 12 * 7..].to_vec()).collect();
        let ids = |x: &[f32]| x.iter().map(|&id| id as u32).collect::<Vec<_>>();
        for engine in engines() {
            let mut states = model.load_states(folder.join("states.safetensors")).unwrap();
            assert!(states.iter().map(State::id).eq([Some("north"), Some("süd 2")]));
            let results = match model.config().vocab_size() {
                None => [
                    model.forward(&engine, Batch::new(&x, 2, 12)),
                    model.advance(&engine, Batch::new(&rest, 2, 5), &mut states),
                ],
                Some(_) => [
                    model.forward_ids(&engine, Batch::new(&ids(&x), 2, 12)),
                    model.advance_ids(&engine, Batch::new(&ids(&rest), 2, 5), &mut states),
                ],
            };
            results.into_iter().for_each(|y| assert_close(&y.unwrap(), &expected, 1e-5));
        }
    }
}

#[test]
fn ids_are_checked_when_set_saved_and_loaded() {
    let model = seeded(SENSORS);
    let mut states = vec![model.new_state().unwrap(); 2];
    for (id, words) in [("", "at least 1"), ("a\nb", "control"), ("a ", "white space"), (&"a".repeat(257), "limit")] {
        assert_fails(states[0].set_id(id), &[words]);
    }
    states[0].set_id("a").unwrap();
    assert_fails(model.states_to_bytes(&states), &["1 of the 2 streams"]);
    states[1].set_id("b").unwrap();
    let good = model.states_to_bytes(&states).unwrap();
    for (end, words) in [(b"a\na\n", "same id"), (b"abc\n", "not 2 lines"), (b"a\n\xff\n", "UTF-8")] {
        assert_fails(model.states_from_bytes(&[good.strip_suffix(b"a\nb\n").unwrap(), end].concat()), &[words]);
    }
}
