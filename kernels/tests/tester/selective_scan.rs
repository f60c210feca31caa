use linattn_kernels::{MatMut, MatRef, SelectiveInputs, reference};

use crate::{Matrix, assert_close, largest, on_every_backend, size};

#[test]
fn matches_the_reference_however_tokens_and_channels_are_split() {
    on_every_backend(100, |kernels, random| {
        let (tokens, channels, rows) = (size(random, 40), size(random, 70), random.pick(&[1, 3, 8, 16, 16, 21]));
        let [x, mut dt, mut out] = [(); 3].map(|()| Matrix::random(random, tokens, channels, 1.0));
        let [b, c] = [(); 2].map(|()| Matrix::random(random, tokens, rows, 1.0));
        let (fastest, skip) = (random.pick(&[0.01, 2.0, 1e4]), random.uniform(channels, 1.0));
        let [mut rates, mut state] = [fastest, 1.0].map(|limit| Matrix::random(random, rows, channels, limit));
        (0..tokens).for_each(|token| dt.view_mut().row(token).iter_mut().for_each(|dt| *dt = dt.abs()));
        (0..rows).for_each(|row| rates.view_mut().row(row).iter_mut().for_each(|rate| *rate = -rate.abs()));
        let (mut state_in_parts, mut out_in_parts) = (state.clone(), out.clone());

        let whole = |matrix: &Matrix| (0..rows).flat_map(|row| matrix.wide_row(row)).collect::<Vec<_>>();
        let (mut expected, wide_rates) = (whole(&state), whole(&rates));
        let inputs =
            SelectiveInputs { x: x.view(), dt: dt.view(), b: b.view(), c: c.view(), rates: rates.view(), skip: &skip };
        kernels.selective_scan(inputs, state.view_mut(), out.view_mut());
        [&state, &out].into_iter().for_each(Matrix::assert_surroundings_intact);
        for token in 0..tokens {
            let [x, dt, b, c] = [&x, &dt, &b, &c].map(|all| all.wide_row(token));
            reference::selective_update(&mut expected, &b, &x, &dt, &wide_rates);
            let mut read = reference::gated_query(&expected, &c, 1.0);
            read.iter_mut().zip(x).zip(&skip).for_each(|((read, x), &skip)| *read += f64::from(skip) * x);
            assert_close(out.view().row(token), &read, 1e-5 * (1.0 + largest(&read)));
        }
        for (row, expected) in expected.chunks(channels).enumerate() {
            assert_close(state.view().row(row), expected, 1e-5);
        }

        let (token, channel) = (random.between(0, tokens), random.between(0, channels));
        for (run, own) in
            [0..token, token..tokens].into_iter().flat_map(|run| [(run.clone(), 0..channel), (run, channel..channels)])
        {
            let [x, dt, b, c] = [&x, &dt, &b, &c].map(|all| all.view().slice_rows(run.clone()));
            let part = SelectiveInputs { x, dt, b, c, ..inputs }.slice_channels(own.clone());
            let state = state_in_parts.view_mut().slice_cols(own.clone());
            kernels.selective_scan(part, state, out_in_parts.view_mut().slice_rows(run).slice_cols(own));
        }
        assert_eq!([state_in_parts.bits(), out_in_parts.bits()], [state.bits(), out.bits()]);
    });
}

#[test]
fn a_state_fades_to_zero_and_not_to_a_subnormal_number() {
    on_every_backend(1, |kernels, _| {
        let (zeros, ones, mut out, mut state) = ([0.0; 200], [1.0; 200], [0.0; 200], [1.0]);
        let [x, one, rates] = [&zeros[..], &ones, &[-1.0]].map(|values| MatRef::new(values, 1));
        let inputs = SelectiveInputs { x, dt: one, b: one, c: one, rates, skip: &[0.0] };
        kernels.selective_scan(inputs, MatMut::new(&mut state, 1), MatMut::new(&mut out, 1));
        assert!(state == [0.0] && !out.iter().any(|value| value.is_subnormal()));
    });
}
