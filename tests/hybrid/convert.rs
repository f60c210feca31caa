//! Turns a checkpoint into a GGUF file, by the rules of llama.cpp's converter.

use crate::{
    checkpoint::*,
    common::{files::Named, gguf::GgufWriter},
};

/// Parts of names, in the order in which they are replaced.
const RENAMES: &str = "model.layers=blk model.embed_tokens=token_embd model.norm=output_norm lm_head=output \
    input_layernorm=attn_norm post_attention_layernorm=post_attention_norm self_attn.o_proj=attn_output \
    self_attn.=attn_ linear_attn.in_proj_qkvz=ssm_in linear_attn.in_proj_ba=ssm_ba linear_attn.in_proj_qkv=attn_qkv \
    linear_attn.in_proj_z=attn_gate linear_attn.in_proj_b=ssm_beta linear_attn.in_proj_a=ssm_alpha \
    linear_attn.A_log=ssm_a linear_attn.dt_bias=ssm_dt.bias linear_attn.=ssm_ \
    mlp.shared_expert_gate=ffn_gate_inp_shexp mlp.gate.=ffn_gate_inp. mlp.=ffn_ _proj= nextn.eh=nextn.eh_proj";

fn gguf_name(name: &str) -> String {
    let rules = RENAMES.split_whitespace().filter_map(|rule| rule.split_once('='));
    let name = rules.fold(name.into(), |name: String, (from, to)| name.replace(from, to));
    match name.split_once("shared_expert.") {
        Some((start, end)) => format!("{start}{}", end.replace(".weight", "_shexp.weight")),
        None => name,
    }
}

/// Rewrites each `rows × columns` matrix of runs of `run` values as its transpose.
pub fn transpose(values: &mut [f32], rows: usize, columns: usize, run: usize) {
    for matrix in values.chunks_mut(rows * columns * run) {
        let old = matrix.to_vec();
        for (index, to) in matrix.chunks_mut(run).enumerate() {
            to.copy_from_slice(&old[(index % rows * columns + index / rows) * run..][..run]);
        }
    }
}

fn convert_values(architecture: &str, Named { name, values, .. }: &mut Named) {
    let is = |end: &str| name.trim_end_matches(".weight").ends_with(end);
    if architecture == "llama" {
        if is("q_proj") || is("k_proj") {
            transpose(values, 2, HEAD_DIM / 2, WIDTH);
        }
        return;
    }
    if is("norm") && !is("linear_attn.norm") {
        values.iter_mut().for_each(|value| *value += 1.0);
    } else if is("A_log") {
        values.iter_mut().for_each(|value| *value = -value.exp());
    }
    if architecture != "qwen3next" && name.contains("linear_attn") && !is("norm") {
        let first = if is("in_proj_qkv") || is("conv1d") { values.len() / (2 * KEYS + VALUES) * 2 * KEYS } else { 0 };
        let run = if is("out_proj") { LINEAR_DIM } else { (values.len() - first) / VALUE_HEADS };
        transpose(&mut values[first..], KEY_HEADS, VALUE_HEADS / KEY_HEADS, run);
    }
}

pub fn convert(checkpoint: &Checkpoint) -> GgufWriter {
    let architecture = match checkpoint.config["model_type"].as_str().unwrap() {
        "qwen3_5_text" => "qwen35",
        "qwen3_5_moe_text" => "qwen35moe",
        "qwen3_next" => "qwen3next",
        other => other,
    };
    let mut sizes = vec![("block_count", 2), ("context_length", 400), ("embedding_length", WIDTH)];
    sizes.extend([
        ("feed_forward_length", D_FF),
        ("attention.head_count", HEADS),
        ("attention.head_count_kv", KV_HEADS),
    ]);
    if architecture != "llama" {
        sizes.extend([("rope.dimension_count", HEAD_DIM / 2), ("full_attention_interval", 2), ("ssm.conv_kernel", 4)]);
        sizes.extend([("ssm.state_size", LINEAR_DIM), ("ssm.group_count", KEY_HEADS), ("ssm.inner_size", VALUES)]);
        sizes.push(("ssm.time_step_rank", VALUE_HEADS));
    }
    if checkpoint.config.get("num_experts").is_some() {
        sizes.extend([("expert_count", EXPERTS), ("expert_used_count", 2), ("expert_feed_forward_length", D_FF)]);
        sizes.push(("expert_shared_feed_forward_length", D_FF));
    }
    let mut file = GgufWriter::new();
    file.set("general.architecture", architecture).set("tokenizer.ggml.model", "none");
    file.set(&format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-6f32);
    for (key, size) in sizes {
        file.set(&format!("{architecture}.{key}"), size as u32);
    }

    for mut tensor in checkpoint.tensors.iter().cloned() {
        convert_values(architecture, &mut tensor);
        let mut name = gguf_name(&tensor.name);
        if let Some((start, end)) = tensor.name.split_once(".experts.") {
            let Some(end) = end.strip_prefix("0.") else { continue };
            let experts =
                checkpoint.tensors.iter().filter(|other| other.name.starts_with(&format!("{start}.experts.")));
            tensor.values = experts.filter(|other| other.name.ends_with(end)).flat_map(|e| e.values.clone()).collect();
            tensor.shape.insert(0, EXPERTS);
            name = gguf_name(&format!("{start}.{end}")).replace(".weight", "_exps.weight");
        } else if architecture == "llama" {
            name = name.replace("post_attention_norm", "ffn_norm");
        }
        tensor.shape.retain(|&size| size != 1);
        file.floats(&name, &tensor.shape, &tensor.values);
    }
    file
}

/// Replaces two or more matrices with one that has all their rows.
pub fn merge(file: &mut GgufWriter, block: usize, parts: &[&str], merged: &str) {
    let mut take = |part: &&str| {
        let name = format!("blk.{block}.{part}.weight");
        file.tensors.remove(file.tensors.iter().position(|tensor| tensor.name == name).unwrap())
    };
    let mut whole = take(&parts[0]);
    for part in parts[1..].iter().map(&mut take) {
        whole.shape[0] += part.shape[0];
        whole.bytes.extend(part.bytes);
    }
    whole.name = format!("blk.{block}.{merged}.weight");
    file.tensors.push(whole);
}
