//! `linattn::compat` against kizzasi-model's documented behaviour.

mod common;

use std::collections::HashMap;

use common::{assert_close, assert_fails, values, widen};
use linattn::compat::{
    FeatureMap, FlashLinearAttention, FlashLinearAttnConfig, LinearAttnState, ModelError, chunked_forward,
};

const WIDTH: usize = 12;
const TOKENS: usize = 40;

fn config() -> FlashLinearAttnConfig {
    FlashLinearAttnConfig::new(WIDTH, 3).unwrap()
}

fn weights() -> HashMap<String, Vec<f32>> {
    ["attn.w_q", "attn.w_k", "attn.w_v", "attn.w_o", "other"]
        .iter()
        .zip(0..)
        .map(|(&name, seed)| (name.into(), values(seed, WIDTH * WIDTH)))
        .collect()
}

fn loaded(config: FlashLinearAttnConfig) -> FlashLinearAttention {
    let mut layer = FlashLinearAttention::new(config).unwrap();
    layer.load_weights(&weights(), "attn.").unwrap();
    layer
}

/// The layer put together from the module's own per-head parts, which use no attention kernel.
fn by_parts(config: &FlashLinearAttnConfig, x: &[f32], strict: bool) -> (Vec<f32>, Vec<LinearAttnState>) {
    let weights = weights();
    let times = |x: &[f32], name: &str| -> Vec<f32> {
        (0..WIDTH).map(|col| x.iter().zip(weights[name].chunks(WIDTH)).map(|(x, row)| x * row[col]).sum()).collect()
    };
    let (mut states, mut y) = (vec![LinearAttnState::new(config.d_head); config.n_heads], Vec::new());
    for token in x.chunks(WIDTH) {
        let [q, k] = ["attn.w_q", "attn.w_k"].map(|name| config.feature_map.apply(&times(token, name)));
        let (v, mut attended) = (times(token, "attn.w_v"), Vec::new());
        for (head, state) in states.iter_mut().enumerate() {
            let at = head * config.d_head..(head + 1) * config.d_head;
            let before = state.query(&q[at.clone()], config.eps);
            state.update(&k[at.clone()], &v[at.clone()]);
            attended.extend(if strict { before } else { state.query(&q[at], config.eps) });
        }
        y.extend(times(&attended, "attn.w_o"));
    }
    (y, states)
}

#[test]
fn each_call_has_its_mode_and_leaves_its_states() {
    let x = values(9, TOKENS * WIDTH);
    for (causal, feature_map, eps) in
        [(true, FeatureMap::EluPlus1, 1e-6), (false, FeatureMap::Relu, 0.1), (false, FeatureMap::Identity, 500.0)]
    {
        let config = FlashLinearAttnConfig { causal, feature_map, eps, chunk_size: 7, ..config() };
        let (mut layer, (strict, states)) = (loaded(config.clone()), by_parts(&config, &x, true));
        assert_close(&chunked_forward(&mut layer, &x, TOKENS).unwrap(), &strict, 1e-5);
        assert_close(&layer.forward(&x, TOKENS).unwrap(), &by_parts(&config, &x, causal).0, 1e-5);
        for (got, expected) in layer.states().iter().zip(&states) {
            assert_close(&got.s, &expected.s, 1e-5);
            assert_close(&got.z, &expected.z, 1e-5);
        }

        layer.forward(&x[..9 * WIDTH], 9).unwrap();
        let stepped: Vec<_> = x.chunks(WIDTH).skip(9).flat_map(|x| layer.step(x).unwrap()).collect();
        assert_close(&stepped, &strict[9 * WIDTH..], 1e-5);
        layer.reset_states();
        assert_eq!(layer.step(&x[..WIDTH]).unwrap(), [0.0; WIDTH]);
    }
}

#[test]
fn edited_states_take_effect() {
    let (x, mut layer) = (values(9, 5 * WIDTH), loaded(config()));
    layer.states_mut().clone_from_slice(&by_parts(&config(), &x[..4 * WIDTH], true).1);
    assert_close(&layer.step(&x[4 * WIDTH..]).unwrap(), &by_parts(&config(), &x, true).0[4 * WIDTH..], 1e-5);
    layer.states_mut()[1].z.pop();
    assert_fails(layer.step(&x[..WIDTH]), &["head size"]);
}

#[test]
fn the_parts_give_known_values() {
    let x = [-1.0, 0.0, 2.0];
    assert_close(&FeatureMap::default().apply(&x), &[(-1.0f64).exp(), 1.0, 3.0], 1e-7);
    assert_eq!(FeatureMap::Relu.apply(&x), [0.0, 0.0, 2.0]);
    assert_eq!((FeatureMap::Identity.apply(&x), FeatureMap::Relu.apply(&[])), (x.into(), vec![]));

    let mut state = LinearAttnState::new(2);
    state.update(&[1.0, 2.0], &[3.0, 5.0]);
    assert_eq!((widen(&state.s), widen(&state.z)), (vec![3.0, 5.0, 6.0, 10.0], vec![1.0, 2.0]));
    assert_eq!(state.query(&[1.0, 1.0], 1.0), [2.25, 3.75]);

    let FlashLinearAttnConfig { d_head, chunk_size, eps, causal, .. } = config();
    assert_eq!((d_head, chunk_size, eps, causal), (4, 64, 1e-6, true));
}

#[test]
fn new_layers_have_different_weights() {
    let [a, b] =
        [(); 2].map(|()| FlashLinearAttention::new(config()).unwrap().forward(&values(0, 2 * WIDTH), 2).unwrap());
    assert_ne!(a, b);
}

#[test]
fn the_layer_has_the_same_auto_traits() {
    let layer = loaded(config());
    let caught = std::thread::scope(|scope| scope.spawn(|| std::panic::catch_unwind(|| layer.states().len())).join());
    assert_eq!(caught.unwrap().unwrap(), 3);
}

#[test]
fn faults_are_errors() {
    for (d_model, n_heads) in [(0, 0), (8, 0), (65, 4)] {
        assert!(matches!(FlashLinearAttnConfig::new(d_model, n_heads), Err(ModelError::InvalidConfig { .. })));
    }
    for (n_heads, d_head) in [(3, 3), (3, 5), (2, 4), (0, 4), (usize::MAX, 2)] {
        assert_fails(FlashLinearAttention::new(FlashLinearAttnConfig { n_heads, d_head, ..config() }), &["d_head"]);
    }
    let mut layer = loaded(FlashLinearAttnConfig { chunk_size: 0, ..config() });
    assert_fails(chunked_forward(&mut layer, &[0.0; WIDTH], 1), &["chunk_size"]);
    assert_fails(layer.forward(&[0.0; WIDTH], usize::MAX), &["input"]);
    assert_fails(layer.step(&[0.0; 3]), &["input"]);
}

#[test]
fn a_failed_load_replaces_nothing() {
    let (x, mut layer) = (values(9, 3 * WIDTH), FlashLinearAttention::new(config()).unwrap());
    let before = layer.forward(&x, 3).unwrap();
    for last in [None, Some(vec![0.0; 5]), Some(vec![f32::NAN; WIDTH * WIDTH])] {
        let mut weights = weights();
        weights.remove("attn.w_o");
        weights.extend(last.map(|values| ("attn.w_o".into(), values)));
        assert_fails(layer.load_weights(&weights, "attn."), &["attn.w_o"]);
        assert_eq!(layer.forward(&x, 3).unwrap(), before);
    }
}
