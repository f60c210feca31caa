use linattn_kernels::{Curve, Kernels, MatMut, reference};

use crate::{Matrix, assert_close, on_every_backend, size};

const ALL: [Curve; 6] =
    [Curve::Sigmoid, Curve::LogSigmoid, Curve::Softplus, Curve::SquaredRelu, Curve::TanhGelu, Curve::Tanh];

#[test]
fn gates_match_the_reference() {
    on_every_backend(150, |kernels, random| {
        let (curve, floor) = (random.pick(&ALL), random.pick(&[f32::NEG_INFINITY, -0.3]));
        let (rows, cols, limit) = (size(random, 4), size(random, 200), random.pick(&[1.0, 6.0, 80.0]));
        let (x, factors) = (Matrix::random(random, rows, cols, limit), random.uniform(cols, 2.0));
        let mut out = x.clone();
        kernels.gate(curve, &factors, floor, out.view_mut());
        out.assert_surroundings_intact();
        for row in 0..rows {
            for ((&got, x), &factor) in out.view().row(row).iter().zip(x.wide_row(row)).zip(&factors) {
                let expected = (reference::curve(curve, x) * f64::from(factor)).max(floor.into());
                // A slow decay is a tiny gate, so the error must be relative. GELU's tail need not be.
                let scale = if curve == Curve::TanhGelu { x.abs() } else { expected.abs() };
                assert_close(&[got], &[expected], 6e-7 * scale + 1e-37);
            }
        }
    });
}

#[test]
fn extreme_values_stay_sane() {
    for (kernels, curve) in Kernels::available().flat_map(|kernels| ALL.map(|curve| (kernels, curve))) {
        let x = [f32::NAN, -1e18, -104.0, -0.0, 0.0, 104.0, 1e18];
        let mut out = x;
        kernels.gate(curve, &[1.0; 7], -f32::MAX, MatMut::new(&mut out, 7));
        assert!(out[0].is_nan(), "{curve:?} lost a NaN");
        for (&got, &x) in out.iter().zip(&x).skip(1) {
            let expected = reference::curve(curve, x.into());
            assert_close(&[got], &[expected], 2e-7 * expected.abs() + 1e-37);
        }
    }
}
