//! Layers and stacks: batches, streams and threads.

mod common;

use common::{
    Random, assert_close, assert_fails, assert_same_bits, engine, engines,
    files::{in_memory, layer, named},
    oracle::{Oracle, sequence},
    values, widen,
};
use linattn::{
    Backend, Batch, BlockConfig, Config, Engine, Error, FeatureMap, Linear, LinearAttention, MlpKind, Mode, Model,
    NormKind, Placement,
};
use linattn_kernels::reference::project;

const MODES: [Mode; 3] = [Mode::Causal, Mode::Strict, Mode::Bidirectional];
const WIDTH: usize = 18;

/// A bare layer, and stacks with every kind of norm, placement and MLP.
fn models(mode: Mode, width: usize) -> Vec<Model> {
    let bare = Config::new(width, 2).with_attention(LinearAttention::new().with_mode(mode));
    let stacks = [
        BlockConfig::new(NormKind::Rms, Placement::Pre).with_mlp(MlpKind::SwiGlu, 21).with_final_norm(true),
        BlockConfig::new(NormKind::Layer, Placement::Post).with_mlp(MlpKind::Gelu, 40),
        BlockConfig::new(NormKind::Layer, Placement::Pre).with_mlp(MlpKind::Relu, 5),
        BlockConfig::new(NormKind::Rms, Placement::Post).with_final_norm(true),
    ];
    let configs = stacks.map(|block| bare.clone().with_blocks(2, block));
    [bare].iter().chain(&configs).map(|config| Model::seeded(config, 1).unwrap()).collect()
}

fn every_model() -> impl Iterator<Item = Model> {
    MODES.into_iter().flat_map(|mode| models(mode, WIDTH))
}

fn causal_models() -> impl Iterator<Item = Model> {
    MODES[..2].iter().flat_map(|&mode| models(mode, WIDTH))
}

#[test]
fn a_layer_with_biases_matches_the_oracle() {
    let (weights, x) = (layer(WIDTH), values(2, 40 * WIDTH));
    let biases = ["q", "k", "v", "o"].map(|name| named(&format!("{name}_proj.bias"), &[WIDTH]));
    let linear = |i: usize, x: &[f64]| -> Vec<f64> {
        x.chunks(WIDTH).flat_map(|x| project(x, &widen(&weights[i].values), Some(&widen(&biases[i].values)))).collect()
    };
    let qkv = [0, 1, 2].map(|i| sequence(&linear(i, &widen(&x)), 3, WIDTH / 3));
    for (mode, feature_map, eps) in [
        (Mode::Causal, FeatureMap::Elu, Some(1e-6)),
        (Mode::Strict, FeatureMap::Identity, None),
        (Mode::Bidirectional, FeatureMap::Relu, Some(0.5)),
    ] {
        let oracle = Oracle { mode, feature_map, eps };
        let expected = linear(3, &oracle.attend(qkv.each_ref(), &[true; 40], [3, WIDTH / 3]));
        let config = Config::new(WIDTH, 3).with_attention(oracle.operator());
        let model = Model::from_tensors(&config, &in_memory(&[&weights[..], &biases].concat()), "").unwrap();
        let batch = Batch::new(&x, 1, 40);
        engines().for_each(|engine| assert_close(&model.forward(&engine, batch).unwrap(), &expected, 1e-5));
        let reference = model.forward_reference(batch).unwrap();
        assert!(reference.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-9));
    }
}

#[test]
fn ragged_batches_match_the_reference() {
    let (lengths, tokens) = ([3, 0, 230, 1, 17, 100], 230);
    let mut x = values(0, lengths.len() * tokens * WIDTH);
    let (mut packed, mut offsets) = (Vec::new(), vec![0]);
    for (sequence, length) in x.chunks_mut(tokens * WIDTH).zip(lengths) {
        packed.extend(&sequence[..length * WIDTH]);
        offsets.push(packed.len() / WIDTH);
        sequence[length * WIDTH..].fill(f32::NAN);
    }
    for model in every_model() {
        let padded = Batch::padded(&x, &lengths, tokens);
        let expected = model.forward_reference(padded).unwrap();
        for engine in engines() {
            let mut y = vec![f32::NAN; x.len()];
            model.forward_into(&engine, padded, &mut y).unwrap();
            assert_close(&y, &expected, 1e-5);
            let parts =
                y.chunks(tokens * WIDTH).zip(lengths).map(|(sequence, length)| sequence.split_at(length * WIDTH));
            let (real, padding): (Vec<_>, Vec<_>) = parts.unzip();
            assert!(padding.concat().iter().all(|value| value.to_bits() == 0));
            assert_same_bits(&real.concat(), &model.forward(&engine, Batch::packed(&packed, &offsets)).unwrap());
        }
    }
}

#[test]
fn any_mix_of_advance_and_step_agrees_with_forward() {
    let (x, engine, mut random) = (values(0, 260 * WIDTH), engine(), Random::new(0));
    for model in causal_models() {
        let (mut state, mut y) = (model.new_state().unwrap(), Vec::new());
        while y.len() < x.len() {
            let (rest, tokens) = (&x[y.len()..], random.pick(&[0, 1, 1, 1, 7, 110]).min((x.len() - y.len()) / WIDTH));
            y.extend(match tokens {
                1 => model.step(&engine, &rest[..WIDTH], &mut state).unwrap(),
                _ => model.advance(&engine, Batch::new(&rest[..tokens * WIDTH], 1, tokens), &mut [&mut state]).unwrap(),
            });
        }
        assert_eq!(state.tokens(), 260);
        assert_close(&y, &model.forward(&engine, Batch::new(&x, 1, 260)).unwrap(), 1e-5);
    }
}

#[test]
fn stepping_many_streams_equals_stepping_each() {
    let engine = engine();
    for (model, streams) in causal_models().zip([1, 5, 130].into_iter().cycle()) {
        let mut together = vec![model.new_state().unwrap(); streams];
        let mut apart = together.clone();
        for token in 0..3 {
            let x = values(token, streams * WIDTH);
            let each = x.chunks(WIDTH).zip(&mut apart).flat_map(|(x, state)| model.step(&engine, x, state).unwrap());
            assert_same_bits(&each.collect::<Vec<_>>(), &model.step_many(&engine, &x, &mut together).unwrap());
        }
    }
}

#[test]
fn a_state_can_be_cloned_and_reset() {
    let (model, engine, x) = (&models(Mode::Causal, WIDTH)[1], engine(), values(0, 2100 * WIDTH));
    let run = |state: &mut _| model.advance(&engine, Batch::new(&x, 1, 2100), &mut [state]).unwrap();
    let mut state = model.new_state().unwrap();
    let first = run(&mut state);
    let second = run(&mut state.clone());
    assert_ne!(first, second);
    assert_same_bits(&run(&mut state), &second);
    state.reset();
    assert_same_bits(&run(&mut state), &first);
}

#[test]
fn bits_depend_on_neither_threads_nor_blocks() {
    let settings = [(1, 96), (2, 96), (5, 96), (3, 7), (4, 500)];
    let engines =
        settings.map(|(threads, block)| Engine::builder().threads(threads).block_size(block).build().unwrap());
    let ragged = [0, 300, 310, 310, 311, 500];
    for mode in [Mode::Causal, Mode::Bidirectional] {
        let (narrow, wide) = (models(mode, 64), models(mode, 300));
        let x = values(0, 500 * 64);
        let few_rows = Batch::new(&x[..20 * 300], 2, 10);
        for (model, batch) in
            [(&narrow[0], Batch::new(&x, 1, 500)), (&narrow[1], Batch::packed(&x, &ragged)), (&wide[2], few_rows)]
        {
            let outputs = engines.each_ref().map(|engine| model.forward(engine, batch).unwrap());
            outputs[1..].iter().for_each(|output| assert_same_bits(output, &outputs[0]));
        }
    }
}

#[test]
fn a_nan_stays_in_its_sequence() {
    for (model, tokens) in every_model().zip([5, 120].into_iter().cycle()) {
        let (mut x, len) = (values(0, 3 * tokens * WIDTH), tokens * WIDTH);
        let clean = model.forward(&engine(), Batch::new(&x, 3, tokens)).unwrap();
        x[len] = f32::NAN;
        let poisoned = model.forward(&engine(), Batch::new(&x, 3, tokens)).unwrap();
        assert!(poisoned[2 * len - 1].is_nan());
        assert_same_bits(&clean[..len], &poisoned[..len]);
        assert_same_bits(&clean[2 * len..], &poisoned[2 * len..]);
    }
}

#[test]
fn one_model_serves_many_threads() {
    let (model, engine, x) = (&models(Mode::Causal, 64)[1], engine(), values(0, 300 * 64));
    let run = || model.advance(&engine, Batch::new(&x, 1, 300), &mut [model.new_state().unwrap()]).unwrap();
    let expected = run();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| assert_same_bits(&run(), &expected)))));
}

#[test]
fn empty_batches_give_empty_outputs() {
    for model in every_model() {
        for batch in
            [Batch::new(&[], 0, 9), Batch::new(&[], 9, 0), Batch::packed(&[], &[0]), Batch::padded(&[], &[], 4)]
        {
            assert!(model.forward(&engine(), batch).unwrap().is_empty());
        }
        assert_eq!(model.forward(&engine(), Batch::padded(&[1.0; WIDTH], &[0], 1)).unwrap(), [0.0; WIDTH]);
    }
}

#[test]
fn linear_matches_the_reference_however_it_is_divided() {
    let (weight, bias) = (values(0, 200 * 600), values(1, 200));
    let linear = Linear::new(&weight, [200, 600], Some(&bias)).unwrap();
    let (weight, bias) = (widen(&weight), widen(&bias));
    for rows in [0, 1, 60, 130] {
        let x = values(2, rows * 600);
        let expected: Vec<_> = widen(&x).chunks(600).flat_map(|x| project(x, &weight, Some(&bias))).collect();
        assert_close(&linear.forward(&Engine::builder().threads(3).build().unwrap(), &x).unwrap(), &expected, 1e-5);
    }
    assert_fails(linear.forward(&engine(), &[0.0; 601]), &["input", "600", "601"]);
    assert_fails(Linear::new(&[1.0, f32::NAN], [1, 2], None), &["NaN", "[0, 1]"]);
    assert_fails(Linear::new(&[], [0, 2], None), &["at least 1"]);
}

#[test]
fn a_refused_call_changes_no_state() {
    let (engine, x, config) = (engine(), values(0, 2 * WIDTH), Config::new(WIDTH, 2));
    let model = Model::seeded(&config, 0).unwrap();
    let strict = config.clone().with_attention(LinearAttention::new().with_mode(Mode::Strict));
    for other in [Model::seeded(&config, 1).unwrap(), Model::seeded(&strict, 0).unwrap()] {
        let mut states = [model.new_state().unwrap(), other.new_state().unwrap()];
        assert!(matches!(model.step_many(&engine, &x, &mut states), Err(Error::ForeignState { .. })));
        assert_fails(model.advance(&engine, Batch::new(&x, 1, 2), &mut states), &["states"]);
        assert_fails(model.step(&engine, &x, &mut states[0]), &["input"]);
        assert_fails(model.step_into(&engine, &x[..WIDTH], &mut states[0], &mut [0.0]), &["output"]);
        assert_eq!(states[0].tokens(), 0);
    }
    assert_fails(model.forward(&engine, Batch::padded(&x, &[3], 2)), &["length 3 of sequence 0"]);
    assert_fails(model.forward(&engine, Batch::packed(&x, &[0, 1])), &["cu_seqlens"]);
    assert_fails(model.forward(&engine, Batch::new(&x, 2, usize::MAX)), &["input"]);
    assert_fails(model.forward(&engine, Batch::new(&[], usize::MAX, 0)), &["limit"]);
    assert_fails(models(Mode::Bidirectional, WIDTH)[0].new_state(), &["bidirectional"]);
}

#[test]
fn bad_engine_settings_are_refused() {
    let lacking = Backend::ALL.iter().find(|&&backend| Backend::available().all(|available| available != backend));
    assert!(matches!(Engine::builder().backend(*lacking.unwrap()).build(), Err(Error::Backend { .. })));
    assert_fails(Engine::builder().threads(0).build(), &["thread count"]);
    assert_fails(Engine::builder().threads(1 << 20).build(), &["limit"]);
    assert_fails(Engine::builder().chunk_size(0).build(), &["chunk size"]);
    assert_fails(Engine::builder().block_size(usize::MAX).build(), &["block size"]);
}
