//! Seeded checkpoints, and their logits by flash-linear-attention's definitions.
//!
//! The library's own reference starts from the layers that the loader built. This starts from the
//! config and the tensor names, and makes each tensor as it first asks for it.

use std::{collections::BTreeMap, path::Path};

use linattn::LanguageModel;
use linattn_kernels::{Curve, reference as math};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::{
    Random,
    files::{Named, named, write_model},
    widen,
};

type Row = Vec<f64>;

pub const MODEL_TYPES: [&str; 4] = ["linear_attn", "gla", "delta_net", "gated_deltanet"];
pub const VOCAB: usize = 37;
pub const WIDTH: usize = 24;

pub fn ids(seed: u64, len: usize) -> Vec<u32> {
    let mut random = Random::new(seed);
    (0..len).map(|_| random.between(0, VOCAB - 1) as u32).collect()
}

#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    pub tensors: BTreeMap<String, Named>,
    /// Inputs of each convolution, and the state of each head, while `logits` runs.
    histories: BTreeMap<String, Vec<Row>>,
    states: BTreeMap<(String, usize), Row>,
}

impl Checkpoint {
    /// A small model with fla's defaults, except for `fields`.
    pub fn new(model_type: &str, fields: Value) -> Self {
        let mut config = json!({"model_type": model_type, "vocab_size": VOCAB, "hidden_size": WIDTH,
            "intermediate_size": 20, "num_hidden_layers": 2, "num_heads": 2});
        if model_type == "gated_deltanet" {
            config["head_dim"] = 10.into();
        }
        fields.as_object().unwrap().iter().for_each(|(name, value)| config[name] = value.clone());
        let mut new = Self { config, tensors: BTreeMap::new(), histories: BTreeMap::new(), states: BTreeMap::new() };
        new.logits(&[0]);
        new
    }

    pub fn write(&self, folder: &Path, dtype: Dtype) {
        write_model(folder, &self.config.to_string(), &self.tensors.values().cloned().collect::<Vec<_>>(), dtype);
    }

    pub fn load(&self) -> linattn::Result<LanguageModel> {
        let folder = tempdir().unwrap();
        self.write(folder.path(), Dtype::BF16);
        LanguageModel::load(&folder)
    }

    pub fn logits(&mut self, ids: &[u32]) -> Row {
        self.histories.clear();
        self.states.clear();
        ids.iter().flat_map(|&id| self.token(id as usize)).collect()
    }

    fn number(&self, field: &str, default: f64) -> f64 {
        self.config[field].as_f64().unwrap_or(default)
    }

    fn size(&self, field: &str, default: usize) -> usize {
        self.number(field, default as f64) as usize
    }

    fn flag(&self, field: &str, default: bool) -> bool {
        self.config.get(field).map_or(default, |value| value == true)
    }

    fn text(&self, field: &str, default: &str) -> String {
        self.config[field].as_str().unwrap_or(default).into()
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Row {
        widen(&self.tensors.entry(name.into()).or_insert_with(|| named(name, shape)).values)
    }

    fn linear(&mut self, module: &str, x: &[f64], outputs: usize, biased: bool) -> Row {
        let bias = biased.then(|| self.tensor(&format!("{module}.bias"), &[outputs]));
        math::project(x, &self.tensor(&format!("{module}.weight"), &[outputs, x.len()]), bias.as_deref())
    }

    fn norm(&mut self, module: Option<&str>, x: &[f64]) -> Row {
        let gain = module.map_or(vec![1.0; x.len()], |module| self.tensor(&format!("{module}.weight"), &[x.len()]));
        math::rms_norm(x, &gain, self.number("norm_eps", self.number("rms_norm_eps", 1e-6)))
    }

    fn token(&mut self, id: usize) -> Row {
        let (width, vocab) = (self.size("hidden_size", 0), self.size("vocab_size", 0));
        let by_ratio = ((width as f64 * self.number("hidden_ratio", 4.0) * 2.0 / 3.0) as usize).next_multiple_of(256);
        let mut x = self.tensor("model.embeddings.weight", &[vocab, width])[id * width..][..width].to_vec();
        for layer in (0..self.size("num_hidden_layers", 0)).map(|index| format!("model.layers.{index}")) {
            let normed = self.norm(Some(&format!("{layer}.attn_norm")), &x);
            x = zip(&x, &self.attention(&format!("{layer}.attn"), &normed), |x, y| x + y);
            let (normed, wide) =
                (self.norm(Some(&format!("{layer}.mlp_norm")), &x), self.size("intermediate_size", by_ratio));
            let [gate, up] =
                ["gate", "up"].map(|name| self.linear(&format!("{layer}.mlp.{name}_proj"), &normed, wide, false));
            let hidden = zip(&gate, &up, |gate, up| math::silu(gate) * up);
            x = zip(&x, &self.linear(&format!("{layer}.mlp.down_proj"), &hidden, width, false), |x, y| x + y);
        }
        let x = self.norm(Some("model.norm"), &x);
        self.linear(
            if self.flag("tie_word_embeddings", false) { "model.embeddings" } else { "lm_head" },
            &x,
            vocab,
            false,
        )
    }

    /// `[query heads, key heads, value heads, K, V]`.
    fn heads(&self, kind: &str, width: usize) -> [usize; 5] {
        let heads = self.size("num_heads", 0);
        if kind == "gated_deltanet" {
            let key_dim = self.size("head_dim", 0);
            let value_dim = (key_dim as f64 * self.number("expand_v", 2.0)) as usize;
            return [heads, heads, self.size("num_v_heads", heads), key_dim, value_dim];
        }
        let expand = |field, default| (width as f64 * self.number(field, default)) as usize / heads;
        let shared = self.size("num_kv_heads", heads);
        [heads, shared, shared, expand("expand_k", if kind == "gla" { 0.5 } else { 1.0 }), expand("expand_v", 1.0)]
    }

    /// q, k or v, with its convolution and activation.
    fn input(&mut self, kind: &str, (at, letter): (&str, &str), x: &[f64], width: usize) -> Row {
        let (is_delta, conv) = (kind.contains("delta"), format!("{at}.{letter}_conv1d"));
        let (mut y, convolved) =
            (self.linear(&format!("{at}.{letter}_proj"), x, width, false), self.flag("use_short_conv", is_delta));
        if convolved {
            let taps = self.size("conv_size", 4);
            let weight = self.tensor(&format!("{conv}.weight"), &[width, 1, taps]);
            let bias = self.flag("conv_bias", false).then(|| self.tensor(&format!("{conv}.bias"), &[width]));
            let rows = self.histories.entry(conv).or_insert_with(|| vec![vec![0.0; width]; taps]);
            rows.remove(0);
            rows.push(y);
            let channel = |c: usize| (0..taps).map(|tap| weight[c * taps + tap] * rows[tap][c]).sum::<f64>();
            y = (0..width).map(|c| channel(c) + bias.as_ref().map_or(0.0, |bias| bias[c])).collect();
        }
        match kind {
            "delta_net" if letter != "v" => map(&self.text("qk_activation", "silu"), &y),
            _ => map(if is_delta || convolved { "silu" } else { "identity" }, &y),
        }
    }

    /// One head of q or k.
    fn features(&mut self, kind: &str, (at, letter): (&str, &str), x: &[f64]) -> Row {
        let over = |x: Row, divisor: f64| x.iter().map(|x| x / divisor).collect();
        match (kind, self.text("feature_map", if kind == "gla" { "identity" } else { "elementwise_product" })) {
            ("gla", name) => map(&name, x),
            ("linear_attn", name) => {
                let y = if name == "elementwise_product" {
                    let owner = if self.flag("tie_feature_map_qk", false) { "k" } else { letter };
                    let [a, b] =
                        [1, 2].map(|i| self.linear(&format!("{at}.feature_map_{owner}.layer{i}"), x, x.len(), true));
                    zip(&a, &b, |a, b| a * b)
                } else {
                    map(&name, x)
                };
                let divisor =
                    if self.flag(&format!("norm_{letter}"), false) { y.iter().sum::<f64>() + 1e-4 } else { 1.0 };
                over(y, divisor)
            }
            _ if self.text("qk_norm", "l2") == "l2" => math::l2_norm(x),
            _ => over(x.to_vec(), x.iter().map(|x| x.abs()).sum::<f64>().max(1e-6)),
        }
    }

    /// The log-decays and betas of all value heads. Either may be empty.
    fn gates(&mut self, kind: &str, at: &str, x: &[f64], heads: usize, key_dim: usize) -> (Row, Row) {
        let decay = match kind {
            "gla" => {
                let low = self.linear(&format!("{at}.gk_proj.0"), x, 16, false);
                let logits = map("logsigmoid", &self.linear(&format!("{at}.gk_proj.1"), &low, heads * key_dim, true));
                logits.iter().map(|gate| (gate / 16.0).max(self.number("clamp_min", f64::MIN))).collect()
            }
            "gated_deltanet" => {
                let [rate, bias] = ["A_log", "dt_bias"].map(|name| self.tensor(&format!("{at}.{name}"), &[heads]));
                let step = zip(&self.linear(&format!("{at}.a_proj"), x, heads, false), &bias, |a, b| a + b);
                zip(&rate, &step, |rate, step| -rate.exp() * math::softplus(step))
            }
            _ => Vec::new(),
        };
        let beta = match (kind.contains("delta"), self.flag("use_beta", true)) {
            (false, _) => Vec::new(),
            (true, false) => vec![1.0; heads],
            (true, true) => map("sigmoid", &self.linear(&format!("{at}.b_proj"), x, heads, false)),
        };
        (decay, beta.iter().map(|beta| if self.flag("allow_neg_eigval", false) { 2.0 * beta } else { *beta }).collect())
    }

    fn attention(&mut self, at: &str, x: &[f64]) -> Row {
        let kind = &*self.text("model_type", "");
        let [query_heads, key_heads, value_heads, key_dim, value_dim] = self.heads(kind, x.len());
        let [q, k, v] = [("q", query_heads * key_dim), ("k", key_heads * key_dim), ("v", value_heads * value_dim)]
            .map(|(letter, width)| self.input(kind, (at, letter), x, width));
        let (decay, beta) = self.gates(kind, at, x, value_heads, key_dim);
        let (gated, norm) = match kind {
            "linear_attn" => (false, "norm"),
            "gla" if !self.flag("use_output_gate", true) => (false, "g_norm"),
            "gla" => (true, if self.flag("fuse_norm", true) { "g_norm_swish_gate" } else { "g_norm" }),
            _ => (self.flag("use_gate", kind == "gated_deltanet"), "o_norm"),
        };
        let norm = self.flag("elementwise_affine", true).then(|| format!("{at}.{norm}"));

        // As in fla, shared heads are repeated.
        let (heads, mut out) = (query_heads.max(value_heads), Vec::new());
        for head in 0..heads {
            let of =
                |x: &[f64], count: usize| x[head * count / heads * (x.len() / count)..][..x.len() / count].to_vec();
            let (q, k) = (
                self.features(kind, (at, "q"), &of(&q, query_heads)),
                self.features(kind, (at, "k"), &of(&k, key_heads)),
            );
            // One more column of ones gives the normaliser.
            let v = [of(&v, value_heads), vec![1.0]].concat();
            let state = self.states.entry((at.into(), head)).or_insert_with(|| vec![0.0; key_dim * v.len()]);
            math::gated_update(state, &k, &v, &of(&decay, value_heads), of(&beta, value_heads).pop());
            let mut y = math::gated_query(state, &q, (key_dim as f64).powf(-0.5));
            let normalizer = y.pop().filter(|_| self.flag("norm_feature_map", false)).map_or(1.0, |sum| sum + 1e-10);
            out.extend(self.norm(norm.as_deref(), &y.iter().map(|y| y / normalizer).collect::<Row>()));
        }
        if gated {
            let gate = self.linear(&format!("{at}.g_proj"), x, out.len(), false);
            out = zip(&out, &map(&self.text("output_gate_activation", "silu"), &gate), |y, gate| y * gate);
        }
        self.linear(&format!("{at}.o_proj"), &out, x.len(), false)
    }
}

fn zip(a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) -> Row {
    a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()
}

fn map(name: &str, x: &[f64]) -> Row {
    let f = |&x: &f64| match name {
        "identity" => x,
        "relu" => math::relu(x),
        "elu" => math::elu_plus_one(x),
        "silu" | "swish" => math::silu(x),
        "sigmoid" => math::sigmoid(x),
        "logsigmoid" => math::sigmoid(x).ln(),
        "sqrelu" => math::relu(x).powi(2),
        "gelu" => math::curve(Curve::TanhGelu, x),
        _ => panic!("no function is called {name}"),
    };
    x.iter().map(f).collect()
}
