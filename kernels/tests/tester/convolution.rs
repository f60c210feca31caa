use linattn_kernels::{Filters, reference};

use crate::{Matrix, assert_close, on_every_backend, size};

#[test]
fn matches_the_reference_however_rows_are_split() {
    on_every_backend(150, |kernels, random| {
        let (rows, channels, taps) = (size(random, 12), size(random, 100), random.pick(&[1, 2, 3, 4, 4, 5, 9]));
        let (weights, bias) = (Matrix::random(random, taps, channels, 1.0), random.uniform(channels, 1.0));
        let remembered = random.between(0, taps);
        let [history, x, mut out] = [remembered, rows, rows].map(|rows| Matrix::random(random, rows, channels, 1.0));
        let (filters, mut in_parts) = (Filters { taps: weights.view(), bias: &bias }, out.clone());
        kernels.convolve(filters, history.view(), x.view(), out.view_mut());
        out.assert_surroundings_intact();

        let taps: Vec<_> = (0..taps).flat_map(|tap| weights.wide_row(tap)).collect();
        let mut seen: Vec<_> = (0..remembered).map(|row| history.wide_row(row)).collect();
        for row in 0..rows {
            seen.push(x.wide_row(row));
            assert_close(out.view().row(row), &reference::convolve(&seen, &taps, &reference::widen(&bias)), 2e-6);
        }

        let cut = random.between(0, rows);
        let (front, back) = in_parts.view_mut().split_rows(cut);
        kernels.convolve(filters, history.view(), x.view().slice_rows(0..cut), front);
        kernels.convolve(filters, history.view(), x.view(), back);
        assert_eq!(in_parts.bits(), out.bits());
    });
}
