//! Quantising while loading, and fast arithmetic.

use linattn::{Batch, Engine, Linear, Loader, Output, Precision, Quantization};
use safetensors::Dtype;
use tempfile::tempdir;

use crate::{
    checkpoint::{Checkpoint, ids},
    common::{
        assert_close, assert_fails, assert_same_bits, engines, error,
        files::{layer, write_model},
        values,
    },
    logits,
};

const TYPES: [(&str, f64); 5] = [("q8_0", 0.02), ("q5_1", 0.2), ("q5_0", 0.2), ("q4_1", 0.4), ("q4_0", 0.4)];

#[test]
fn exact_arithmetic_on_rounded_weights_matches_the_reference_and_fast_is_near() {
    let (checkpoint, ids) = (Checkpoint::new("llama"), ids(0, 20));
    let (whole, batch) = (logits(&checkpoint.load().unwrap(), &ids), Batch::new(&ids, 1, ids.len()));
    for (name, most_error) in TYPES {
        let loader = Loader::new().quantize(name.parse().unwrap());
        let [fast, exact] =
            [loader.clone(), loader.precision(Precision::Exact)].map(|with| checkpoint.load_with(with).unwrap());
        let expected = exact.forward_reference(batch).unwrap();
        assert!((1e-4..most_error).contains(&error(&whole, &expected)), "{name}");
        for engine in engines() {
            assert_close(&exact.forward(&engine, batch, Output::Logits).unwrap(), &expected, 3e-5);
            let error = error(&fast.forward(&engine, batch, Output::Logits).unwrap(), &expected);
            assert!((1e-4..0.05).contains(&error), "{name}: {error}");
        }
    }
    assert_fails("q3_k".parse::<Quantization>(), &["q3_k", "q8_0"]);
}

#[test]
fn our_own_format_is_quantised_too_where_its_rows_are_whole_blocks() {
    for (width, precision) in [(64, Precision::Fast), (40, Precision::Exact)] {
        let (folder, x) = (tempdir().unwrap(), values(0, 9 * width));
        let config = format!(r#"{{"model_type": "linattn", "d_model": {width}, "n_heads": 2}}"#);
        write_model(folder.path(), &config, &layer(width), Dtype::F32);
        let [float, rounded] =
            [Loader::new(), Loader::new().quantize(Quantization::Q8_0)].map(|with| with.load(&folder).unwrap());
        assert_eq!((float.precision(), rounded.precision()), (Precision::Exact, precision));
        let [float, rounded] =
            [float, rounded].map(|model| model.forward(&Engine::new().unwrap(), Batch::new(&x, 1, 9)).unwrap());
        assert_close(&rounded, &float, if precision == Precision::Fast { 0.05 } else { 0.0 });
    }
}

#[test]
fn a_large_matrix_gives_the_same_bits_however_it_is_divided() {
    let (shape @ [outputs, inputs], rows) = ([2100, 520], 130);
    let (linear, x) = (Linear::new(&values(0, outputs * inputs), shape, None).unwrap(), values(1, rows * inputs));
    let alone: Vec<_> = x.chunks(inputs).flat_map(|row| linear.forward(&crate::one_thread(), row).unwrap()).collect();
    for threads in [1, 3] {
        let engine = Engine::builder().threads(threads).block_size(48).build().unwrap();
        assert_same_bits(&linear.forward(&engine, &x).unwrap(), &alone);
    }
}
