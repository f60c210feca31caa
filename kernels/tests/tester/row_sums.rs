use linattn_kernels::{Divisor, Kernels, reference};

use crate::{Matrix, assert_close, largest, on_every_backend, size};

#[test]
fn log_sum_exp_matches_the_reference() {
    on_every_backend(150, |kernels, random| {
        let (cols, spread, offset) =
            (size(random, 1100), random.pick(&[0.0, 5.0, 500.0]), random.pick(&[0.0, -300.0, 300.0]));
        let mut x = Matrix::random(random, 1, cols, spread);
        x.view_mut().row(0).iter_mut().for_each(|value| *value += offset);
        let expected = reference::log_sum_exp(&x.wide_row(0));
        assert_close(&[kernels.log_sum_exp(x.view().row(0))], &[expected], 1e-7 * expected.abs() + 2e-6);
    });
}

#[test]
fn log_sum_exp_keeps_a_nan_and_skips_minus_infinity() {
    for (kernels, at) in Kernels::available().flat_map(|kernels| [(kernels, 3), (kernels, 34)]) {
        let mut x = [f32::NEG_INFINITY; 35];
        x[at] = -7.0;
        assert_eq!(kernels.log_sum_exp(&x), -7.0);
        x[37 - at] = f32::NAN;
        assert!(kernels.log_sum_exp(&x).is_nan());
    }
}

#[test]
fn the_largest_value_and_the_weights_above_a_floor_match_the_reference() {
    on_every_backend(150, |kernels, random| {
        let (cols, scale) = (size(random, 600), random.pick(&[0.1, 1.0, 30.0]));
        let x = Matrix::random(random, 1, cols, 5.0);
        let (wide, x) = (x.wide_row(0), x.view().row(0));
        let (top, floor) = (kernels.largest(x), random.pick(&[f32::NEG_INFINITY, x[0], x[cols - 1]]));
        assert_eq!(top, x.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        let above = wide.iter().filter(|&&value| value > floor.into());
        let expected: f64 = above.map(|value| (f64::from(scale) * (value - f64::from(top))).exp()).sum();
        assert_close(&[kernels.sum_exp_above(x, floor, top, scale)], &[expected], 1e-5 * expected);
    });
}

#[test]
fn division_matches_the_reference() {
    on_every_backend(100, |kernels, random| {
        let (rows, cols, limit) = (size(random, 4), size(random, 150), random.pick(&[0.0, 1e-9, 1.0]));
        let (divisor, offset) = random.pick(&[
            (Divisor::Sum(1e-4), limit),
            (Divisor::AbsoluteSum(1e-6), 0.0),
            (Divisor::Length(0.0), 0.0),
            (Divisor::Length(1e-6), 0.0),
        ]);
        let mut x = Matrix::random(random, rows, cols, limit);
        (0..rows).for_each(|row| x.view_mut().row(row).iter_mut().for_each(|value| *value += offset));
        let mut out = x.clone();
        kernels.divide_rows(divisor, out.view_mut());
        out.assert_surroundings_intact();
        for row in 0..rows {
            let expected = reference::divide(&x.wide_row(row), divisor);
            assert_close(out.view().row(row), &expected, 1e-6 * largest(&expected));
        }
    });
}
