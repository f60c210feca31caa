use linattn_kernels::{Activation, EXP_MAX_ULP, Kernels, MatMut, reference};

use crate::{Matrix, assert_close, on_every_backend, size};

pub type WithReference = (Activation, fn(f64) -> f64);

/// The feature maps come first.
pub const ALL: [WithReference; 5] = [
    (Activation::Identity, |x| x),
    (Activation::Relu, reference::relu),
    (Activation::EluPlusOne, reference::elu_plus_one),
    (Activation::Gelu, reference::gelu),
    (Activation::Silu, reference::silu),
];

fn applied(kernels: Kernels, activation: Activation, values: &[f32]) -> Vec<f32> {
    let mut out = values.to_vec();
    kernels.activate(activation, MatMut::new(&mut out, values.len()));
    out
}

#[test]
fn activations_match_the_reference() {
    on_every_backend(100, |kernels, random| {
        let (activation, expected) = random.pick(&ALL);
        let (rows, cols, limit) = (size(random, 4), size(random, 200), random.pick(&[1.0, 6.0, 200.0]));
        let x = Matrix::random(random, rows, cols, limit);
        let mut out = x.clone();
        kernels.activate(activation, out.view_mut());
        out.assert_surroundings_intact();
        for row in 0..rows {
            for (&got, x) in out.view().row(row).iter().zip(x.wide_row(row)) {
                assert_close(&[got], &[expected(x)], 3e-7 * x.abs().max(1.0));
            }
        }
    });
}

#[test]
fn swiglu_and_products_match_the_reference() {
    on_every_backend(30, |kernels, random| {
        let (rows, cols) = (size(random, 4), size(random, 100));
        let (gate, up) = (Matrix::random(random, rows, cols, 8.0), Matrix::random(random, rows, cols, 1.0));
        let (mut out, plain) = (gate.clone(), random.pick(&[false, true]));
        if plain {
            kernels.multiply(out.view_mut(), up.view());
        } else {
            kernels.swiglu(out.view_mut(), up.view());
        }
        out.assert_surroundings_intact();
        for row in 0..rows {
            let pairs = gate.wide_row(row).into_iter().zip(up.wide_row(row));
            let expected: Vec<_> =
                pairs.map(|(gate, up)| up * if plain { gate } else { reference::silu(gate) }).collect();
            assert_close(out.view().row(row), &expected, 2e-6);
        }
    });
}

#[test]
fn extreme_values_stay_sane() {
    for kernels in Kernels::available() {
        for (activation, expected) in ALL {
            let x = [f32::NAN, -f32::MAX, -1e10, -104.0, -0.0, 0.0, 100.0, 1e10, f32::MAX];
            let out = applied(kernels, activation, &x);
            assert!(out[0].is_nan(), "{activation:?} lost a NaN");
            for (&got, &x) in out.iter().zip(&x).skip(1) {
                let expected = expected(f64::from(x));
                assert_close(&[got], &[expected], 1e-7 * expected.abs() + 1e-37);
            }
        }
        assert_eq!(applied(kernels, Activation::EluPlusOne, &[f32::NEG_INFINITY]), [0.0]);
    }
}

/// Tries every `step`th float from −87.3 to 0.
fn check_exp(step: usize) {
    let (zero, lowest) = ((-0.0f32).to_bits(), (-87.3f32).to_bits());
    for kernels in Kernels::available() {
        let mut bits = (zero..=lowest).step_by(step).peekable();
        let mut worst = 0.0f64;
        while bits.peek().is_some() {
            let x: Vec<_> = bits.by_ref().take(4096).map(f32::from_bits).collect();
            for (got, x) in applied(kernels, Activation::EluPlusOne, &x).into_iter().zip(x) {
                let expected = f64::from(x).exp();
                let ulp = f64::from((expected as f32).next_up() - expected as f32);
                let error = (f64::from(got) - expected).abs() / ulp;
                assert!(error <= EXP_MAX_ULP, "{}: exp({x}) is {error} ULP off", kernels.backend());
                worst = worst.max(error);
            }
        }
        println!("{}: {worst:.3} ULP", kernels.backend());
    }
}

#[test]
fn exp_keeps_its_bound_on_a_sample() {
    check_exp(9973);
}

#[test]
#[ignore = "a billion values per back end; .ci/long runs it"]
fn exp_keeps_its_bound_on_every_float() {
    check_exp(1);
}
