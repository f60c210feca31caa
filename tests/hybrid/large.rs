//! Models that are just large enough for the paths that real ones take: blocks of tokens that all threads share,
//! weights that are read in slabs, and heads and hidden layers that are rounded where they are made.

use linattn::{Batch, BlockConfig, Config, Engine, Loader, MlpKind, Model, Output, Precision, Quantization};
use serde_json::json;

use crate::{
    checkpoint::{Checkpoint, VOCAB, ids},
    common::{assert_close, assert_same_bits, values},
    logits, one_thread,
};

const WIDTH: usize = 1024;
/// A gate and an up projection then have more than a million weights.
const D_FF: usize = 544;
const HEAD_DIM: usize = 32;

/// Gated DeltaNet layers with 4 key heads and 8 value heads, each with an MLP or with `experts`.
fn qwen(layers: usize, experts: usize) -> Checkpoint {
    let config = json!({"model_type": if experts > 0 { "qwen3_5_moe_text" } else { "qwen3_5_text" }, "vocab_size": VOCAB,
        "hidden_size": WIDTH, "intermediate_size": D_FF, "num_hidden_layers": layers, "tie_word_embeddings": true,
        "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": HEAD_DIM, "linear_value_head_dim": HEAD_DIM});
    let mut model = Checkpoint { config, tensors: Vec::new() };
    let mlp = |model: &mut Checkpoint, at: String, d_ff| {
        model.matrices(&at, &[("gate_proj", d_ff, WIDTH), ("up_proj", d_ff, WIDTH), ("down_proj", WIDTH, d_ff)]);
    };
    model.add("model.embed_tokens.weight", &[VOCAB, WIDTH]);
    model.add("model.norm.weight", &[WIDTH]);
    for layer in (0..layers).map(|index| format!("model.layers.{index}")) {
        let at = format!("{layer}.linear_attn");
        ["input", "post_attention"]
            .iter()
            .for_each(|name| model.add(&format!("{layer}.{name}_layernorm.weight"), &[WIDTH]));
        model.matrices(&at, &[("in_proj_qkv", 16 * HEAD_DIM, WIDTH), ("in_proj_z", 8 * HEAD_DIM, WIDTH)]);
        model.matrices(&at, &[("in_proj_b", 8, WIDTH), ("in_proj_a", 8, WIDTH), ("out_proj", WIDTH, 8 * HEAD_DIM)]);
        model.add(&format!("{at}.conv1d.weight"), &[16 * HEAD_DIM, 1, 4]);
        model.add(&format!("{at}.norm.weight"), &[HEAD_DIM]);
        ["dt_bias", "A_log"].iter().for_each(|name| model.add(&format!("{at}.{name}"), &[8]));
        if experts == 0 {
            mlp(&mut model, format!("{layer}.mlp"), D_FF);
            continue;
        }
        (0..experts).for_each(|expert| mlp(&mut model, format!("{layer}.mlp.experts.{expert}"), D_FF));
        mlp(&mut model, format!("{layer}.mlp.shared_expert"), 32);
        model.matrices(&format!("{layer}.mlp"), &[("gate", experts, WIDTH), ("shared_expert_gate", 1, WIDTH)]);
        model = model.with(json!({"num_experts": experts, "num_experts_per_tok": 1, "moe_intermediate_size": D_FF,
            "shared_expert_intermediate_size": 32}));
    }
    model
}

fn with_threads(threads: usize) -> Engine {
    Engine::builder().threads(threads).build().unwrap()
}

#[test]
fn large_experts_match_the_reference_and_keep_their_bits() {
    let (checkpoint, offsets, ids) = (qwen(1, 2), [0, 600, 601, 601, 700], ids(0, 700));
    let [exact, fast] = [Precision::Exact, Precision::Fast].map(|precision| {
        checkpoint.load_with(Loader::new().quantize(Quantization::Q8_0).precision(precision)).unwrap()
    });
    let expected = exact.forward_reference(Batch::new(&ids[..20], 1, 20)).unwrap();
    for (model, tolerance) in [(exact, 3e-5), (fast, 0.05)] {
        let alone: Vec<_> = offsets.windows(2).flat_map(|bounds| logits(&model, &ids[bounds[0]..bounds[1]])).collect();
        assert_close(&alone[..20 * VOCAB], &expected, tolerance);
        for engine in [2, 40].map(with_threads) {
            assert_same_bits(&model.forward(&engine, Batch::packed(&ids, &offsets), Output::Logits).unwrap(), &alone);
            let last = model.forward(&engine, Batch::new(&ids[600..601], 1, 1), Output::Logits).unwrap();
            assert_same_bits(&last, &alone[600 * VOCAB..601 * VOCAB]);
        }
    }
}

#[test]
fn a_model_past_the_cache_matches_the_reference_and_keeps_its_bits() {
    // 35 MB of weights.
    let config = Config::new(WIDTH, 16).with_blocks(1, BlockConfig::default().with_mlp(MlpKind::SwiGlu, 1536));
    let (model, x) = (Model::seeded(&config, 0).unwrap(), values(0, 2 * 540 * WIDTH));
    let batch = Batch::padded(&x, &[540, 9], 540);
    let alone = model.forward(&one_thread(), batch).unwrap();
    let short = 540 * WIDTH..549 * WIDTH;
    assert_close(&alone[short.clone()], &model.forward_reference(Batch::new(&x[short], 1, 9)).unwrap(), 1e-5);
    assert_same_bits(&model.forward(&with_threads(3), batch).unwrap(), &alone);
}

#[cfg(feature = "cli")]
#[test]
fn threads_wait_six_times_in_a_gated_delta_net_block() {
    let barriers = |layers| -> Vec<u64> {
        let folder = tempfile::tempdir().unwrap();
        qwen(layers, 0).write(folder.path());
        let arguments = "bench . --quantize q8_0 --tokens 100 --rounds 1 --estimate 8 --threads 1 --json";
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_linattn"));
        let output = command.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let workloads = report["workloads"].as_array().unwrap();
        workloads.iter().map(|workload| workload["estimates"][0]["barriers"].as_u64().unwrap()).collect()
    };
    // A prompt, one stream, and 64. Loops with little work stay on one thread.
    let added: Vec<_> = barriers(2).iter().zip(barriers(1)).map(|(two, one)| two - one).collect();
    assert!(added.len() == 3 && added.iter().all(|barriers| (4..=6).contains(barriers)), "{added:?}");
}

#[cfg(feature = "text")]
#[test]
fn a_step_reads_enough_of_a_prompt_for_every_expert() {
    use linattn::text::{Batcher, Sampling};

    use crate::{
        checkpoint::{EXPERTS, WIDTH},
        common::drafts::with_words,
    };

    let steps_to_first_token = |experts: usize| {
        let fields = json!({"num_experts": experts, "num_experts_per_tok": 1, "max_position_embeddings": 999});
        let mut checkpoint = Checkpoint::new("qwen3_5_moe_text").with(fields);
        checkpoint.tensors.retain(|tensor| !tensor.name.ends_with(".mlp.gate.weight"));
        for mlp in ["model.layers.0.mlp", "model.layers.1.mlp"] {
            checkpoint.matrices(mlp, &[("gate", experts, WIDTH)]);
            (EXPERTS..experts).for_each(|expert| checkpoint.mlp(&format!("{mlp}.experts.{expert}")));
        }
        let model = with_words(checkpoint.load().unwrap());
        let mut batcher = Batcher::new(&model, &one_thread());
        batcher.submit(&ids(1, 600).into(), &Sampling::new()).unwrap();
        (1..9).find(|_| !batcher.step().is_empty())
    };
    assert_eq!([EXPERTS, 32].map(steps_to_first_token), [Some(2), Some(1)]);
}
