//! The four outputs, for every layout of a batch.

use allocation_counter::measure;
use linattn::{Batch, Engine, Error, Output};
use linattn_kernels::reference::{log_sum_exp, project};
use serde_json::json;

use crate::{
    OUTPUTS,
    checkpoint::{Checkpoint, VOCAB, WIDTH, ids},
    common::{assert_close, assert_fails, assert_same_bits, engine, engines, widen},
    models,
};

#[test]
fn the_outputs_agree_with_the_logits() {
    // Log-likelihoods take this vocabulary in three tiles, of which the last is short.
    const VOCAB: usize = 1100;
    let mut checkpoint = Checkpoint::new("gla", json!({"vocab_size": VOCAB, "num_hidden_layers": 1}));
    let ids = [7, 0, 511, 512, 1023, 1024, 1099, 3];
    let (model, logits) = (checkpoint.load().unwrap(), checkpoint.logits(&ids));
    let next = logits.chunks(VOCAB).zip(&ids[1..]).map(|(row, &id)| row[id as usize] - log_sum_exp(row));
    let likelihoods: Vec<_> = [0.0].into_iter().chain(next).collect();
    let head = widen(&checkpoint.tensors["lm_head.weight"].values);
    for engine in engines() {
        let run = |output| model.forward(&engine, Batch::new(&ids, 1, ids.len()), output).unwrap();
        assert_close(&run(Output::LastLogits), &logits[logits.len() - VOCAB..], 1e-5);
        assert_close(&run(Output::LogLikelihoods), &likelihoods, 1e-6);
        let from_hidden: Vec<_> =
            run(Output::Hidden).chunks(WIDTH).flat_map(|row| project(&widen(row), &head, None)).collect();
        assert_close(&run(Output::Logits), &from_hidden, 1e-6);
    }
}

#[test]
fn a_sequence_has_the_same_bits_in_any_batch() {
    const TOKENS: usize = 70;
    let engine = Engine::builder().threads(2).block_size(12).build().unwrap();
    for (model, output) in models().iter().flat_map(|model| OUTPUTS.map(|output| (model, output))) {
        let per_token = output != Output::LastLogits;
        let lengths = [2, usize::from(!per_token), 5, TOKENS, 1, 33, 3];
        let (mut padded, mut packed, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
        let (mut for_padded, mut for_packed) = (Vec::new(), Vec::new());
        let width = model.forward(&engine, Batch::new(&[0], 1, 1), output).unwrap().len();
        for (seed, &length) in lengths.iter().enumerate() {
            let ids = ids(seed as u64, length);
            let alone = model.forward(&engine, Batch::new(&ids, 1, length), output).unwrap();
            // Padding is never read, so it need not be in the vocabulary.
            padded.extend(ids.iter().copied().chain([u32::MAX; TOKENS]).take(TOKENS));
            packed.extend(ids);
            offsets.push(packed.len());
            for_packed.extend(&alone);
            for_padded.extend(&alone);
            for_padded.resize((seed + 1) * width * if per_token { TOKENS } else { 1 }, 0.0);
        }
        let mut y = vec![f32::NAN; for_padded.len()];
        model.forward_into(&engine, Batch::padded(&padded, &lengths, TOKENS), output, &mut y).unwrap();
        assert_same_bits(&y, &for_padded);
        assert_same_bits(&model.forward(&engine, Batch::packed(&packed, &offsets), output).unwrap(), &for_packed);
        assert!(model.forward(&engine, Batch::new(&[], 0, 0), output).unwrap().is_empty());
    }
}

#[test]
fn bits_do_not_depend_on_the_threads() {
    // Wide enough that rows, columns and the vocabulary are all divided.
    let fields = json!({"hidden_size": 256, "intermediate_size": 400, "vocab_size": 1100, "num_hidden_layers": 1,
        "use_short_conv": true, "expand_v": 2, "head_dim": 100});
    let model = Checkpoint::new("gated_deltanet", fields).load().unwrap();
    for (tokens, output) in [1, 20, 450].into_iter().flat_map(|tokens| OUTPUTS.map(|output| (tokens, output))) {
        let [one, several] = [1, 3].map(|threads| {
            let (engine, mut states) =
                (Engine::builder().threads(threads).build().unwrap(), [model.new_state().unwrap()]);
            model.advance(&engine, Batch::new(&[5, 6], 1, 2), output, &mut states).unwrap();
            model.advance(&engine, Batch::new(&ids(0, tokens), 1, tokens), output, &mut states).unwrap()
        });
        assert_same_bits(&one, &several);
    }
}

#[test]
fn memory_does_not_grow_with_the_tokens() {
    let model = Checkpoint::new("delta_net", json!({"vocab_size": 4000, "num_hidden_layers": 1})).load().unwrap();
    let engine = Engine::builder().threads(1).block_size(96).build().unwrap();
    let [short, long] = [192, 960].map(|tokens| {
        let (ids, mut y) = (ids(0, tokens), vec![0.0; tokens]);
        let score =
            || model.forward_into(&engine, Batch::new(&ids, 1, tokens), Output::LogLikelihoods, &mut y).unwrap();
        // A new thread has no scratch memory yet.
        std::thread::scope(|scope| scope.spawn(|| measure(score).bytes_max).join().unwrap())
    });
    assert_eq!(short, long);
    assert!(short < 96 * 4000 * 4 / 2, "{short} bytes is too near a block's logits");
}

#[test]
fn bad_batches_are_refused_and_change_nothing() {
    let ([model, other, ..], engine) = (models(), engine());
    let mut states = vec![model.new_state().unwrap(); 2];
    let mut advance = |batch, output| model.advance(&engine, batch, output, &mut states);
    let error = assert_fails(advance(Batch::packed(&[1, 2, 3, 37], &[0, 1, 4]), Output::Logits), &["37", "[1, 2]"]);
    assert!(matches!(error, Error::TokenId { id: 37, vocab_size: VOCAB, .. }));
    assert_fails(advance(Batch::packed(&[1], &[0, 1, 1]), Output::LastLogits), &["sequence 1", "no token"]);
    assert_fails(advance(Batch::new(&[1, 2, 3], 2, 2), Output::Hidden), &["the input"]);
    assert_fails(advance(Batch::new(&[1], 1, 1), Output::Hidden), &["the states"]);
    let batch = Batch::new(&[1, 2], 2, 1);
    assert_fails(model.advance_into(&engine, batch, Output::Logits, &mut states, &mut [0.0; VOCAB]), &["the output"]);
    assert_fails(other.advance(&engine, batch, Output::Logits, &mut states), &["different model"]);
    assert!(states.iter().all(|state| state.tokens() == 0));
}

#[test]
fn a_reference_that_cannot_fit_is_an_error() {
    let fields = json!({"vocab_size": 200_000, "hidden_size": 4, "num_hidden_layers": 1});
    let (model, ids) = (Checkpoint::new("delta_net", fields).load().unwrap(), vec![0; 1 << 22]);
    assert_fails(model.forward_reference(Batch::new(&ids, 1, ids.len())), &["memory"]);
}
