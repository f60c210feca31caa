use linattn_kernels::{NormParams, reference};

use crate::{Matrix, assert_close, largest, on_every_backend, size};

#[test]
fn matches_the_reference() {
    on_every_backend(300, |kernels, random| {
        let (rows, cols, center) = (size(random, 4), size(random, 300), random.pick(&[false, true]));
        let (gain, bias) = (random.uniform(cols, 2.0), random.uniform(cols, 1.0));
        let bias = random.pick(&[None, Some(&bias[..])]).filter(|_| center);
        let params = NormParams { center, gain: &gain, bias, eps: random.pick(&[0.0, 1e-6, 0.1]) };

        let (spread, offset) =
            random.pick(&[(1.0, 0.0), (1.0, 1e6), (0.0, 0.0), (0.0, 1e30), (1e-25, 0.0), (3e38, 0.0)]);
        let mut x = Matrix::random(random, rows, cols, spread);
        (0..rows).for_each(|row| x.view_mut().row(row).iter_mut().for_each(|value| *value += offset));

        let (mut out, mut in_place) = (Matrix::random(random, rows, cols, 1.0), x.clone());
        kernels.norm(params, Some(x.view()), out.view_mut());
        kernels.norm(params, None, in_place.view_mut());
        out.assert_surroundings_intact();
        in_place.assert_surroundings_intact();

        let (gain, bias, eps) = (reference::widen(&gain), bias.map(reference::widen), f64::from(params.eps));
        for row in 0..rows {
            let expected = match center {
                true => reference::layer_norm(&x.wide_row(row), &gain, bias.as_deref(), eps),
                false => reference::rms_norm(&x.wide_row(row), &gain, eps),
            };
            assert_close(out.view().row(row), &expected, 2e-6 * largest(&expected));
            assert_eq!(out.view().row(row), in_place.view().row(row));
        }
    });
}
