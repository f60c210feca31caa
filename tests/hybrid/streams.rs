//! States that grow.

use allocation_counter::measure;
use linattn::{Batch, Engine, Error, LanguageModel, Loader, Output, Precision, Quantization, State};
use serde_json::json;

use crate::{
    checkpoint::{Checkpoint, MODEL_TYPES, VOCAB, all_models, ids, models},
    common::{assert_close, assert_fails, assert_same_bits},
    family::{FAMILY, family_names, member},
    logits, one_thread,
};

fn advance(model: &LanguageModel, state: &mut State, ids: &[u32]) -> Vec<f32> {
    model.advance(&one_thread(), Batch::new(ids, 1, ids.len()), Output::Logits, &mut [state]).unwrap()
}

fn after(model: &LanguageModel, ids: &[u32]) -> State {
    let mut state = model.new_state().unwrap();
    advance(model, &mut state, ids);
    state
}

#[test]
fn any_split_agrees_with_the_whole() {
    let (cuts, ids) = ([0, 0, 1, 2, 19, 21, 127, 128, 129, 255, 290], ids(0, 290));
    for model in all_models() {
        let (mut state, whole) = (model.new_state().unwrap(), logits(&model, &ids));
        let pieces: Vec<_> =
            cuts.windows(2).flat_map(|cut| advance(&model, &mut state, &ids[cut[0]..cut[1]])).collect();
        assert_close(&pieces, &whole, 3e-5);
        state.reset();
        assert_same_bits(&advance(&model, &mut state, &ids), &whole);
    }
}

#[test]
fn forks_do_not_disturb_each_other() {
    let (past, [left, right]) = (ids(0, 140), [1, 2].map(|seed| ids(seed, 130)));
    for model in all_models() {
        let mut state = after(&model, &past);
        let (mut fork, mut idle) = (state.clone(), state.try_clone().unwrap());
        let [on_left, on_right] = [&left, &right].map(|ids| advance(&model, &mut after(&model, &past), ids));
        assert_same_bits(&advance(&model, &mut state, &left), &on_left);
        assert_same_bits(&advance(&model, &mut fork, &right), &on_right);
        fork.reset();
        advance(&model, &mut fork, &past[..9]);
        assert_same_bits(&advance(&model, &mut idle, &left), &on_left);
    }
}

#[test]
fn a_fork_shares_its_keys_and_a_window_bounds_them() {
    let [.., llama, windowed] = models();
    let [short, long] = [10, 390].map(|tokens| {
        let state = after(&llama, &ids(0, tokens));
        measure(|| drop(state.clone())).bytes_max
    });
    assert!(long < short + 200, "{short} and {long} bytes");

    let (mut state, ids) = (after(&windowed, &ids(0, 600)), ids(1, 1500));
    assert_eq!(windowed.context_length(), None);
    // A page has 12 kB, and these tokens would fill twelve for each of two heads.
    let added = measure(|| drop(advance(&windowed, &mut state, &ids))).bytes_current;
    assert!(added < 50_000, "{added} bytes");
}

#[test]
fn a_long_cache_divided_among_threads_gives_the_same_bits() {
    // Wide heads, so that one token's attention is worth several threads.
    let mut checkpoint = Checkpoint::new("llama").with(json!({"head_dim": 256, "max_position_embeddings": 700}));
    for tensor in checkpoint.tensors.iter_mut().filter(|tensor| tensor.name.contains("self_attn")) {
        tensor.shape[usize::from(tensor.name.contains("o_proj"))] *= 32;
        *tensor = crate::common::files::named(&tensor.name, &tensor.shape);
    }
    let model = checkpoint.load().unwrap();
    let state = after(&model, &ids(0, 650));
    let [one, five] = [1, 5].map(|threads| {
        let (engine, mut states) = (Engine::builder().threads(threads).build().unwrap(), [state.clone()]);
        engine.install(|| model.advance(&engine, Batch::new(&[7], 1, 1), Output::Logits, &mut states).unwrap())
    });
    assert_same_bits(&one, &five);
}

#[test]
fn a_stream_past_the_context_is_refused_and_keeps_its_state() {
    let (model, ids) = (Checkpoint::new("qwen3_5_text").load().unwrap(), ids(0, 401));
    let mut states = [after(&model, &ids[..5]), after(&model, &ids[..399])];
    let before = model.states_to_bytes(&states).unwrap();
    let result = model.advance(&one_thread(), Batch::new(&ids[..4], 2, 2), Output::Logits, &mut states);
    assert!(matches!(
        assert_fails(result, &["sequence 1", "401", "context length of 400"]),
        Error::ContextLength { .. }
    ));
    assert_eq!(model.states_to_bytes(&states).unwrap(), before);
    advance(&model, &mut states[1], &ids[..1]);
    assert_fails(model.forward(&one_thread(), Batch::new(&ids, 1, 401), Output::Hidden), &["context length"]);
}

const LENGTHS: [usize; 3] = [0, 2, 135];

fn streams(model: &LanguageModel) -> Vec<State> {
    LENGTHS.map(|length| after(model, &ids(1, length))).into()
}

fn step(model: &LanguageModel, mut states: Vec<State>) -> Vec<f32> {
    model.advance(&one_thread(), Batch::new(&[9; 3], 3, 1), Output::Logits, &mut states).unwrap()
}

#[test]
fn saved_states_resume_bit_for_bit_and_convert_between_precisions() {
    for checkpoint in MODEL_TYPES.map(Checkpoint::new) {
        let both =
            [Precision::Exact, Precision::Fast].map(|to| checkpoint.load_with(Loader::new().precision(to)).unwrap());
        for (model, other) in both.iter().zip(both.iter().rev()) {
            let (mut states, bytes) = (streams(model), model.states_to_bytes(&streams(model)).unwrap());
            let (expected, loaded) = (step(model, states.clone()), model.states_from_bytes(&bytes).unwrap());
            assert_eq!(model.states_to_bytes(&loaded).unwrap(), bytes);
            assert_same_bits(&step(model, loaded), &expected);
            assert_close(&step(other, other.states_from_bytes(&bytes).unwrap()), &expected, 0.05);
            assert_fails(
                other.advance(&one_thread(), Batch::new(&[9; 3], 3, 1), Output::Logits, &mut states),
                &["precision"],
            );

            let mut lying = bytes.clone();
            lying[bytes.len() - 16] += 1;
            assert_fails(model.states_from_bytes(&lying), &["cache.1"]);
        }
    }
}

#[test]
fn every_architecture_resumes_from_a_file_when_quantised_too() {
    for (name, quantize) in family_names().flat_map(|name| [(name, None), (name, Some(Quantization::Q8_0))]) {
        let model = member(name).load_with(quantize.into_iter().fold(Loader::new(), Loader::quantize)).unwrap();
        assert_eq!(model.precision() == Precision::Fast, quantize.is_some(), "{name}");
        let loaded = model.states_from_bytes(&model.states_to_bytes(&streams(&model)).unwrap()).unwrap();
        assert_same_bits(&step(&model, loaded), &step(&model, streams(&model)));
    }
}

/// Each fixture is `streams(model)` as format version 2 first stored it. None must ever be regenerated: they also pin
/// the fingerprints.
#[test]
fn files_of_version_2_still_open() {
    let fast = Checkpoint::new("llama").load_with(Loader::new().quantize("q8_0".parse().unwrap())).unwrap();
    for (model, name) in all_models().zip(MODEL_TYPES.into_iter().chain(FAMILY)).chain([(fast, "llama-q8_0")]) {
        let model = &model;
        let path = format!("{}/tests/fixtures/{name}-state-v2.safetensors", env!("CARGO_MANIFEST_DIR"));
        let states = model.load_states(path).unwrap();
        assert!(states.iter().map(|state| state.tokens() as usize).eq(LENGTHS));
        let expected =
            LENGTHS.map(|length| logits(model, &[&ids(1, length)[..], &[9]].concat()).split_off(length * VOCAB));
        assert_close(
            &step(model, states),
            &expected.concat(),
            if model.precision() == Precision::Fast { 0.05 } else { 3e-5 },
        );
    }
}

#[test]
fn values_outside_the_range_of_f16_give_the_same_logits_and_can_be_saved() {
    let (ids, fast) = (ids(9, 140), || Loader::new().precision(Precision::Fast));
    let expected = logits(&Checkpoint::new("llama").load().unwrap(), &ids);
    // Either pair of factors changes no logit.
    for (scaled, unscaled) in [("v_proj", "o_proj"), ("k_proj", "q_proj")] {
        for factor in [2f32.powi(20), 2f32.powi(-24)] {
            let mut checkpoint = Checkpoint::new("llama");
            for tensor in &mut checkpoint.tensors {
                let power = i32::from(tensor.name.contains(scaled)) - i32::from(tensor.name.contains(unscaled));
                tensor.values.iter_mut().for_each(|value| *value *= factor.powi(power));
            }
            let model = checkpoint.load_with(fast()).unwrap();
            let whole = logits(&model, &ids);
            assert_close(&whole, &expected, 0.03);

            let mut states = [model.new_state().unwrap()];
            model.advance(&one_thread(), Batch::new(&ids[..32], 1, 32), Output::Hidden, &mut states).unwrap();
            let mut states = model.states_from_bytes(&model.states_to_bytes(&states).unwrap()).unwrap();
            let rest =
                model.advance(&one_thread(), Batch::new(&ids[32..], 1, 108), Output::Logits, &mut states).unwrap();
            assert_same_bits(&rest, &whole[32 * VOCAB..]);
        }
    }
}
