//! Batches, outputs and threads.

use linattn::{Batch, Engine, Loader, Output, Quantization};

use crate::{
    checkpoint::{Checkpoint, VOCAB, all_models, ids},
    common::{assert_close, assert_same_bits, engines},
    logits, one_thread,
};

#[test]
fn every_back_end_matches_the_reference() {
    // Past the first page of keys.
    let ids = ids(0, 140);
    for model in all_models() {
        let batch = Batch::new(&ids, 1, ids.len());
        let expected = model.forward_reference(batch).unwrap();
        for engine in engines() {
            assert_close(&model.forward(&engine, batch, Output::Logits).unwrap(), &expected, 3e-5);
        }
    }
}

#[test]
fn a_sequence_has_the_same_bits_in_any_batch_and_on_any_threads() {
    let (lengths, offsets, ids) = ([3, 0, 300, 17, 1], [0, 3, 3, 303, 320, 321], ids(1, 321));
    let sequences = || offsets.windows(2).map(|bounds| &ids[bounds[0]..bounds[1]]);
    let padded: Vec<_> = sequences().flat_map(|ids| ids.iter().copied().chain([u32::MAX; 300]).take(300)).collect();
    let fast = Checkpoint::new("qwen3_next").load_with(Loader::new().quantize(Quantization::Q8_0)).unwrap();
    for model in all_models().chain([fast]) {
        let alone: Vec<_> = sequences().flat_map(|ids| logits(&model, ids)).collect();
        for (threads, block) in [(1, 16), (2, 400), (5, 48)] {
            let engine = Engine::builder().threads(threads).block_size(block).build().unwrap();
            assert_same_bits(&model.forward(&engine, Batch::packed(&ids, &offsets), Output::Logits).unwrap(), &alone);
        }
        let y = model.forward(&one_thread(), Batch::padded(&padded, &lengths, 300), Output::Logits).unwrap();
        let real: Vec<_> =
            y.chunks(300 * VOCAB).zip(lengths).flat_map(|(y, length)| y[..length * VOCAB].to_vec()).collect();
        assert_same_bits(&real, &alone);
    }
}

#[test]
fn the_other_outputs_follow_from_the_logits() {
    let ids = ids(2, 40);
    for model in all_models() {
        let (all, batch) = (logits(&model, &ids), Batch::new(&ids, 1, ids.len()));
        assert_same_bits(&model.forward(&one_thread(), batch, Output::LastLogits).unwrap(), &all[39 * VOCAB..]);
        let [hidden, last] =
            [Output::Hidden, Output::LastHidden].map(|output| model.forward(&one_thread(), batch, output).unwrap());
        let own = &hidden[39 * model.d_model()..];
        assert_close(&last, &own.iter().map(|x| x * (last[0] / own[0])).collect::<Vec<_>>(), 1e-6);
        let log_likelihood =
            |(row, &id): (&[f32], &u32)| row[id as usize] - row.iter().map(|x| x.exp()).sum::<f32>().ln();
        let expected: Vec<_> = [0.0].into_iter().chain(all.chunks(VOCAB).zip(&ids[1..]).map(log_likelihood)).collect();
        assert_close(&model.forward(&one_thread(), batch, Output::LogLikelihoods).unwrap(), &expected, 1e-5);
    }
}

/// For these, the last layers skip the other tokens.
#[test]
fn last_logits_have_the_bits_of_all_logits_and_leave_the_same_streams() {
    let (offsets, ids) = ([0, 3, 4, 304, 321], ids(1, 321));
    for model in all_models() {
        let new_states = || Vec::from_iter((0..4).map(|_| model.new_state().unwrap()));
        let (mut spared, mut full) = (new_states(), new_states());
        // The second batch has empty sequences, which answer from their streams.
        for offsets in [offsets, [0, 0, 25, 25, 27]] {
            let batch = Batch::packed(&ids[..offsets[4]], &offsets);
            let last = model.advance(&one_thread(), batch, Output::LastLogits, &mut spared).unwrap();
            model.advance(&one_thread(), batch, Output::Logits, &mut full).unwrap();
            let none = Batch::packed(&[], &[0; 5]);
            assert_same_bits(&last, &model.advance(&one_thread(), none, Output::LastLogits, &mut full).unwrap());
        }
        assert!(model.states_to_bytes(&spared).unwrap() == model.states_to_bytes(&full).unwrap());
    }
}

#[test]
fn a_window_hides_exactly_the_older_tokens() {
    // With only its softmax layer, the model sees nothing but the window.
    let mut checkpoint = Checkpoint::new("gla");
    checkpoint.tensors.retain(|tensor| !tensor.name.contains("layers.0"));
    checkpoint.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("layers.1", "layers.0"));
    (checkpoint.config["num_hidden_layers"], checkpoint.config["attn"]["layers"][0]) = (1.into(), 0.into());
    let (model, ids) = (checkpoint.load().unwrap(), ids(3, 140));
    let last_with_change_at = |at: usize| {
        let mut ids = ids.clone();
        ids[at] = (ids[at] + 1) % VOCAB as u32;
        logits(&model, &ids).split_off(139 * VOCAB)
    };
    assert_eq!(last_with_change_at(119), logits(&model, &ids)[139 * VOCAB..]);
    assert_ne!(last_with_change_at(120), logits(&model, &ids)[139 * VOCAB..]);
}
