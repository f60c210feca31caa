//! Accuracy does not decay with length: one head of size 16, with values of mean 1.

mod common;

use common::{
    engines,
    files::{Named, in_memory, layer},
    values, widen,
};
use linattn::{Batch, Config, Engine, Model};
use linattn_kernels::reference::{self, Head};

const WIDTH: usize = 16;

/// The input repeats with this period, so the reference need sum it only once.
const PERIOD: usize = 10_000;

/// Queries and keys are mixtures of the input, and the output is the attention's own.
fn weights() -> Vec<Named> {
    let mut weights = layer(WIDTH);
    let identity: Vec<_> = (0..WIDTH * WIDTH).map(|i| f32::from(i % (WIDTH + 1) == 0)).collect();
    weights[2..].iter_mut().for_each(|weight| weight.values = identity.clone());
    weights
}

/// The output for the last token of `periods` periods.
fn expected(x: &[f32], periods: usize) -> Vec<f64> {
    let weights = weights();
    let project = |i: usize, x: &[f32]| reference::project(&widen(x), &widen(&weights[i].values), None);
    let mut head =
        Head { sums: vec![0.0; WIDTH * (WIDTH + 1)], value_dim: WIDTH, feature_map: reference::elu_plus_one };
    x.chunks(WIDTH).for_each(|x| head.update(&project(1, x), &widen(x)));
    head.sums.iter_mut().for_each(|sum| *sum *= periods as f64);
    head.query(&project(0, &x[x.len() - WIDTH..]), Some(1e-6))
}

fn check(engine: &Engine, tokens: usize, by_steps: bool, tolerance: f64) {
    let model = Model::from_tensors(&Config::new(WIDTH, 1), &in_memory(&weights()), "").unwrap();
    let x: Vec<_> = values(0, PERIOD * WIDTH).iter().map(|value| value + 1.0).collect();
    let (mut states, mut y) = ([model.new_state().unwrap()], x.clone());
    for _ in 0..tokens / PERIOD {
        if by_steps {
            let tokens = x.chunks(WIDTH).zip(y.chunks_mut(WIDTH));
            tokens.for_each(|(x, y)| model.step_into(engine, x, &mut states[0], y).unwrap());
        } else {
            model.advance_into(engine, Batch::new(&x, 1, PERIOD), &mut states, &mut y).unwrap();
        }
    }
    let error = common::error(&y[y.len() - WIDTH..], &expected(&x, tokens / PERIOD));
    println!("{}, {tokens} tokens, by steps: {by_steps}: error {error:.1e}", engine.backend());
    assert!(error <= tolerance);
}

/// Plain sums are several times further off than this by now.
#[test]
fn thirty_thousand_steps() {
    check(&common::engine(), 30_000, true, 5e-7);
}

#[test]
#[ignore = "needs a release build; .ci/long runs it"]
fn fifty_million_tokens_by_forward() {
    engines().for_each(|engine| check(&engine, 50_000_000, false, 1e-4));
}

#[test]
#[ignore = "needs a release build; .ci/long runs it"]
fn fifty_million_tokens_by_step() {
    engines().for_each(|engine| check(&engine, 50_000_000, true, 1e-4));
}
