use linattn_kernels::{Activation, DEPTH_BLOCK, Epilogue, PANEL, Packed, Random, reference};

use crate::{Matrix, activation::ALL, assert_close, on_every_backend, size};

/// Packs `weight` as `f32`, or cuts it to bf16 and packs that.
fn pack(random: &mut Random, weight: &mut [f32], outputs: usize) -> Packed {
    let inputs = weight.len() / outputs;
    if random.pick(&[false, true]) {
        return Packed::new(weight, outputs, inputs, random.pick(&[1, 7, 64, DEPTH_BLOCK]));
    }
    weight.iter_mut().for_each(|value| *value = f32::from_bits(value.to_bits() >> 16 << 16));
    let bits: Vec<_> = weight.iter().map(|value| (value.to_bits() >> 16) as u16).collect();
    Packed::from_bf16(&bits, outputs, inputs, random.pick(&[2, 6, 64, DEPTH_BLOCK]))
}

#[test]
fn matches_the_reference() {
    on_every_backend(150, |kernels, random| {
        let (rows, inputs, outputs) = (size(random, 27), size(random, 150), size(random, 200));
        let (mut weight, bias) = (random.uniform(outputs * inputs, 1.0), random.uniform(outputs, 1.0));
        let packed = pack(random, &mut weight, outputs);
        assert_eq!(packed.unpack(), weight);

        let (activation, expected_activation) = random.pick(&ALL);
        let bias = random.pick(&[None, Some(&bias[..])]);
        let epilogue = Epilogue { bias, accumulate: random.pick(&[false, true]), activation };
        let (x, before) = (Matrix::random(random, rows, inputs, 1.0), Matrix::random(random, rows, outputs, 1.0));
        let mut out = before.clone();
        kernels.project(x.view(), &packed, 0, epilogue, out.view_mut());

        out.assert_surroundings_intact();
        let (weight, bias) = (reference::widen(&weight), bias.map(reference::widen));
        for row in 0..rows {
            let sums = reference::project(&x.wide_row(row), &weight, bias.as_deref());
            let residual = before.wide_row(row).into_iter().map(|old| if epilogue.accumulate { old } else { 0.0 });
            let expected: Vec<_> = sums.iter().zip(residual).map(|(sum, old)| expected_activation(sum + old)).collect();
            // Each of the additions rounds a sum of about √inputs.
            assert_close(out.view().row(row), &expected, f64::from(f32::EPSILON) * (inputs + 8) as f64);
        }
    });
}

#[test]
fn bits_do_not_depend_on_the_split() {
    on_every_backend(60, |kernels, random| {
        let (rows, inputs, outputs) = (size(random, 20), size(random, 70), size(random, 200));
        let mut weight = random.uniform(outputs * inputs, 1.0);
        let packed = pack(random, &mut weight, outputs);
        let bias = random.uniform(outputs, 1.0);
        let epilogue = Epilogue { bias: Some(&bias), accumulate: true, activation: Activation::Gelu };
        let x = Matrix::random(random, rows, inputs, 1.0);
        let mut whole = Matrix::random(random, rows, outputs, 1.0);
        let mut pieces = whole.clone();
        kernels.project(x.view(), &packed, 0, epilogue, whole.view_mut());

        let (row, col) = (random.between(0, rows), random.between(0, outputs / PANEL) * PANEL);
        let (top, bottom) = pieces.view_mut().split_rows(row);
        for (rows, out) in [(0..row, top), (row..rows, bottom)] {
            let (left, right) = out.split_cols(col);
            kernels.project(x.view().slice_rows(rows.clone()), &packed, 0, epilogue, left);
            kernels.project(x.view().slice_rows(rows), &packed, col, epilogue, right);
        }
        assert_eq!(whole.bits(), pieces.bits());
    });
}
