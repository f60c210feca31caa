//! Streams, and their state files.

use allocation_counter::measure;
use linattn::{Batch, Engine, LanguageModel, Output, State};
use tempfile::tempdir;

use crate::{
    OUTPUTS,
    checkpoint::{MODEL_TYPES, VOCAB, ids},
    common::{assert_close, assert_fails, assert_same_bits, engine, engines},
    models,
};

#[test]
fn any_split_agrees_with_the_whole() {
    // Pieces both shorter and longer than a convolution's history, and than a block.
    let (cuts, ids) = ([0, 0, 1, 2, 2, 4, 7, 11, 50, 51, 60], ids(0, 60));
    let engine = Engine::builder().threads(1).block_size(20).build().unwrap();
    for model in models() {
        for output in [Output::Logits, Output::Hidden, Output::LogLikelihoods] {
            let (mut states, mut pieces) = ([model.new_state().unwrap()], Vec::new());
            for piece in cuts.windows(2).map(|cut| &ids[cut[0]..cut[1]]) {
                pieces.extend(model.advance(&engine, Batch::new(piece, 1, piece.len()), output, &mut states).unwrap());
            }
            let whole = model.forward(&engine, Batch::new(&ids, 1, 60), output).unwrap();
            assert_close(&pieces, &whole, 1e-5);
            assert_eq!(states[0].tokens(), 60);
            states[0].reset();
            assert_same_bits(&model.advance(&engine, Batch::new(&ids, 1, 60), output, &mut states).unwrap(), &whole);
        }
    }
}

const LENGTHS: [usize; 3] = [0, 2, 30];

fn streams(model: &LanguageModel, output: Output) -> Vec<State> {
    let mut states = vec![model.new_state().unwrap(); 3];
    let (ids, lengths) = (ids(1, 90), &LENGTHS[1..]);
    model.advance(&engine(), Batch::padded(&ids[30..], lengths, 30), output, &mut states[1..]).unwrap();
    states
}

#[test]
fn a_saved_state_resumes_bit_for_bit_whatever_was_asked_of_it() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    for model in models() {
        let states = streams(&model, Output::Logits);
        model.save_states(&states, &path).unwrap();
        let bytes = std::fs::read(&path).unwrap();
        for output in OUTPUTS {
            assert_eq!(model.states_to_bytes(&streams(&model, output)).unwrap(), bytes);
            let [kept, from_file, from_bytes] =
                [states.clone(), model.load_states(&path).unwrap(), model.states_from_bytes(&bytes).unwrap()].map(
                    |mut states| model.advance(&engine(), Batch::new(&ids(2, 6), 3, 2), output, &mut states).unwrap(),
                );
            assert_same_bits(&kept, &from_file);
            assert_same_bits(&kept, &from_bytes);
        }
        let resumed = model.advance(&engine(), Batch::new(&[], 1, 0), Output::LastLogits, &mut [states[2].clone()]);
        let direct = model.forward(&engine(), Batch::new(&ids(1, 90)[60..], 1, 30), Output::LastLogits);
        assert_same_bits(&resumed.unwrap(), &direct.unwrap());
        assert_fails(model.states_from_bytes(&bytes[..bytes.len() - 1]), &["follow"]);
    }
    assert_fails(models()[0].load_states(&path), &["state", "different model"]);
}

/// Each fixture is `streams(model, _)` as format version 1 first stored it. None must ever be
/// regenerated: they also pin the fingerprints.
#[test]
fn files_of_version_1_still_open() {
    for (model, model_type) in models().iter().zip(MODEL_TYPES) {
        let path = format!("{}/tests/fixtures/{model_type}-state-v1.safetensors", env!("CARGO_MANIFEST_DIR"));
        let wholes =
            ids(1, 90).chunks(30).zip(LENGTHS).map(|(ids, length)| [&ids[..length], &[9]].concat()).collect::<Vec<_>>();
        for (engine, output) in
            engines().flat_map(|engine| [(engine.clone(), Output::Logits), (engine, Output::LogLikelihoods)])
        {
            let mut states = model.load_states(&path).unwrap();
            assert!(states.iter().map(|state| state.tokens() as usize).eq(LENGTHS));
            let last_row = |ids: &Vec<u32>| {
                let mut y = model.forward(&engine, Batch::new(ids, 1, ids.len()), output).unwrap();
                y.split_off(y.len() - y.len() / ids.len())
            };
            let expected: Vec<_> = wholes.iter().flat_map(last_row).collect();
            assert_close(
                &model.advance(&engine, Batch::new(&[9; 3], 3, 1), output, &mut states).unwrap(),
                &expected,
                1e-5,
            );
        }
    }
}

#[test]
fn a_warm_step_allocates_nothing() {
    let engine = Engine::builder().threads(1).build().unwrap();
    for model in models() {
        let (mut states, mut y) = ([model.new_state().unwrap()], [0.0; VOCAB]);
        let mut step =
            |id| model.advance_into(&engine, Batch::new(&[id], 1, 1), Output::LastLogits, &mut states, &mut y).unwrap();
        step(0);
        assert_eq!(measure(|| (1..20).for_each(&mut step)).count_total, 0);
    }
}
