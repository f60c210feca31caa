//! Properties of the norms, and of the residual blocks around them.

mod common;

use common::{
    assert_close, assert_fails, assert_same_bits, engine, engines,
    files::{Named, in_memory, layer, renamed},
    values, widen,
};
use linattn::{Batch, BlockConfig, Config, MlpKind, Model, Norm, NormKind, Placement, bf16, f16};
use linattn_kernels::reference;

const WIDTH: usize = 37;

fn both(eps: f32) -> [Norm; 2] {
    let gain = values(1, WIDTH);
    [Norm::rms(&gain, eps).unwrap(), Norm::layer(&gain, Some(&values(2, WIDTH)), eps).unwrap()]
}

/// Multiples of 1/8, so that they survive a large shift exactly.
fn row() -> Vec<f32> {
    values(3, WIDTH).iter().map(|value| (value * 64.0).round() / 8.0).collect()
}

fn mapped(x: &[f32], f: impl Fn(f32) -> f32) -> Vec<f32> {
    x.iter().copied().map(f).collect()
}

#[test]
fn only_layer_norm_ignores_a_common_shift() {
    for (engine, shift) in engines().flat_map(|engine| [(engine.clone(), 3.0), (engine, -1e6)]) {
        let errors = both(1e-6).map(|norm| {
            let shifted = norm.forward(&engine, &mapped(&row(), |x| x + shift)).unwrap();
            common::error(&shifted, &norm.forward(&engine, &row()).unwrap())
        });
        assert!(errors[0] > 0.1 && errors[1] < 1e-6, "{errors:?}");
    }
}

#[test]
fn rms_norm_ignores_a_positive_scale_up_to_eps() {
    for engine in engines() {
        let scaled = |eps, scale| both(eps)[0].forward(&engine, &mapped(&row(), |x| x * scale)).unwrap();
        [1e-30, 0.3, 1e30].into_iter().for_each(|scale| assert_close(&scaled(0.0, scale), &scaled(0.0, 1.0), 1e-6));
        assert_close(&scaled(1e-6, 1000.0), &scaled(1e-6, 1.0), 1e-6);
        assert!(common::error(&scaled(1e-6, 1e-4), &scaled(1e-6, 1.0)) > 0.1);
    }
}

#[test]
fn zeros_give_finite_output() {
    for (engine, eps) in engines().flat_map(|engine| [(engine.clone(), 0.0), (engine, 1e-6)]) {
        let [rms, layer] = both(eps).map(|norm| norm.forward(&engine, &[0.0f32; WIDTH]).unwrap());
        assert_eq!((rms, layer), (vec![0.0; WIDTH], values(2, WIDTH)));
    }
}

#[test]
fn rows_are_independent() {
    // Enough rows to be divided among threads.
    let mut x = values(0, 6000 * WIDTH);
    x[WIDTH] = f32::NAN;
    for norm in both(1e-6) {
        let (engine, together) = (engine(), norm.forward(&engine(), &x).unwrap());
        assert!(together[WIDTH..2 * WIDTH].iter().all(|value| value.is_nan()));
        for (x, y) in x.chunks(WIDTH).zip(together.chunks(WIDTH)).step_by(2) {
            assert_same_bits(&norm.forward(&engine, x).unwrap(), y);
        }
    }
}

#[test]
fn half_precision_input_is_accumulated_in_f32() {
    let x = [1000.0, 2000.0, 3000.0, 4000.0];
    for (engine, norm) in engines().flat_map(|engine| {
        [Norm::rms(&[1.0; 4], 1e-6), Norm::layer(&[1.0; 4], None, 1e-6)].map(|norm| (engine.clone(), norm.unwrap()))
    }) {
        assert_close(&norm.forward(&engine, &x.map(f16::from_f32)).unwrap(), &norm.forward(&engine, &x).unwrap(), 1e-3);
        let rounded = x.map(bf16::from_f32);
        assert_eq!(
            norm.forward(&engine, &rounded).unwrap(),
            norm.forward(&engine, &rounded.map(bf16::to_f32)).unwrap()
        );
    }
}

#[test]
fn bad_arguments_are_named() {
    assert_fails(Norm::rms(&[], 1e-6), &["width"]);
    assert_fails(Norm::rms(&[1.0], -1.0), &["eps"]);
    assert_fails(Norm::layer(&[1.0], Some(&[1.0, 2.0]), 0.0), &["bias", "[1]", "[2]"]);
    assert_fails(both(0.0)[0].forward(&engine(), &[0.0f32; 5]), &["input"]);
}

/// Runs [1, 2, 3, 4] through blocks whose attention gives the constant `branch`, and whose MLP gives 0.
fn constant_blocks(layers: usize, block: BlockConfig, branch: f32, final_norm: bool) -> Vec<f32> {
    let filled = |name: &str, shape: &[usize], value| Named {
        name: name.into(),
        shape: shape.into(),
        values: vec![value; shape.iter().product()],
    };
    let mut one = renamed(&layer(4)[..3], |name| format!("attn.{name}"));
    one.extend([
        filled("attn.o_proj.weight", &[4, 4], 0.0),
        filled("attn.o_proj.bias", &[4], branch),
        filled("attn_norm.weight", &[4], 1.0),
        filled("mlp.up_proj.weight", &[3, 4], 1.0),
        filled("mlp.down_proj.weight", &[4, 3], 0.0),
        filled("mlp_norm.weight", &[4], 1.0),
    ]);
    let mut all: Vec<_> = (0..layers).flat_map(|i| renamed(&one, |name| format!("layers.{i}.{name}"))).collect();
    all.extend(final_norm.then(|| filled("norm.weight", &[4], 1.0)));
    let block = block.with_mlp(MlpKind::Gelu, 3).with_norm_eps(0.0).with_final_norm(final_norm);
    let model = Model::from_tensors(&Config::new(4, 1).with_blocks(layers, block), &in_memory(&all), "").unwrap();
    model.forward(&engine(), Batch::new(&RAMP, 1, 1)).unwrap()
}

const RAMP: [f32; 4] = [1.0, 2.0, 3.0, 4.0];

#[test]
fn with_a_zero_branch_pre_norm_is_the_identity_and_post_norm_is_the_norm() {
    let (x, gain) = (widen(&RAMP), [1.0; 4]);
    let normed = [reference::rms_norm(&x, &gain, 0.0), reference::layer_norm(&x, &gain, None, 0.0)];
    for (kind, normed) in [NormKind::Rms, NormKind::Layer].into_iter().zip(normed) {
        assert_eq!(constant_blocks(1, BlockConfig::new(kind, Placement::Pre), 0.0, false), RAMP);
        assert_close(&constant_blocks(1, BlockConfig::new(kind, Placement::Post), 0.0, false), &normed, 1e-6);
    }
}

#[test]
fn under_pre_norm_the_stream_grows_while_its_layer_norm_stays_put() {
    let block = || BlockConfig::new(NormKind::Layer, Placement::Pre);
    let normed = reference::layer_norm(&widen(&RAMP), &[1.0; 4], None, 0.0);
    for (layers, branch, rms) in [(1, 0.0, 2.7386128), (1, 1.0, 3.6742346), (3, 1.0, 5.6124861)] {
        let stream = constant_blocks(layers, block(), branch, false);
        assert_close(&[(stream.iter().map(|x| x * x).sum::<f32>() / 4.0).sqrt()], &[rms], 1e-7);
        assert_close(&constant_blocks(layers, block(), branch, true), &normed, 1e-6);
    }
}

/// The derivative of `f` at `x` along `direction`, by central differences.
fn derivative(f: impl Fn(&[f64]) -> Vec<f64>, x: &[f64], direction: &[f64]) -> Vec<f64> {
    const STEP: f64 = 1e-5;
    let at = |step: f64| f(&x.iter().zip(direction).map(|(x, d)| x + step * d).collect::<Vec<_>>());
    at(STEP).iter().zip(at(-STEP)).map(|(ahead, behind)| (ahead - behind) / (2.0 * STEP)).collect()
}

fn unit(index: usize) -> Vec<f64> {
    (0..WIDTH).map(|i| f64::from(i == index)).collect()
}

#[test]
fn rms_norm_has_the_expected_jacobian() {
    let (x, eps, size) = (widen(&values(0, WIDTH)), 0.01, WIDTH as f64);
    let s = (x.iter().map(|x| x * x).sum::<f64>() / size + eps).sqrt();
    for j in 0..WIDTH {
        let column = derivative(|x| reference::rms_norm(x, &[1.0; WIDTH], eps), &x, &unit(j));
        for (i, identity) in unit(j).into_iter().enumerate() {
            assert!((column[i] - (identity / s - x[i] * x[j] / (size * s.powi(3)))).abs() < 1e-8);
        }
    }
}

#[test]
fn layer_norm_is_flat_along_ones_and_along_the_centred_input() {
    let x = widen(&values(0, WIDTH));
    let mean = x.iter().sum::<f64>() / WIDTH as f64;
    let steepest = |direction: &[f64]| {
        let slopes = derivative(|x| reference::layer_norm(x, &[1.0; WIDTH], None, 0.0), &x, direction);
        slopes.iter().fold(0.0, |steepest, slope| slope.abs().max(steepest))
    };
    assert!(steepest(&[1.0; WIDTH]) < 1e-8);
    assert!(steepest(&x.iter().map(|x| x - mean).collect::<Vec<_>>()) < 1e-8);
    assert!(steepest(&unit(0)) > 0.1);
}
