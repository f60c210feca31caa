//! Runs the operator cases in `../shared/cases/ops`, or under `$LINATTN_CASES`, on every back end.
//!
//! Each is a safetensors file with the arguments by name, `expected`, and `op`, `options` and
//! `tolerance` in its metadata.

mod common;

use std::{collections::HashMap, env, fs, io::Write, path::PathBuf};

use linattn::{
    AttentionState, Engine, FeatureMap, GatedAttention, Gates, Heads, LinearAttention, Mode, Norm, Qkv, f16,
};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    mode: Option<Mode>,
    feature_map: Option<FeatureMap>,
    normalize: Option<bool>,
    eps: Option<f32>,
    scale: Option<f32>,
    qk_l2norm: Option<bool>,
}

/// Shapes and values, widened to `f32`.
type Arguments = HashMap<String, (Vec<usize>, Vec<f32>)>;

fn arguments(bytes: &[u8]) -> Arguments {
    let decode = |dtype, bytes: &[u8]| match dtype {
        Dtype::BOOL => f32::from(bytes[0]),
        Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
        Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
        Dtype::I32 => i32::from_le_bytes(bytes.try_into().unwrap()) as f32,
        Dtype::I64 => i64::from_le_bytes(bytes.try_into().unwrap()) as f32,
        other => panic!("no decoder for {other}"),
    };
    let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        let values = view.data().chunks(view.dtype().bitsize() / 8).map(|bytes| decode(view.dtype(), bytes));
        (name, (view.shape().to_vec(), values.collect()))
    });
    tensors.collect()
}

/// The output at once and, where the operator can be resumed, in two parts and token by token.
fn attention(engine: &Engine, options: &Options, arguments: &Arguments) -> Vec<Vec<f32>> {
    let known = ["q", "k", "v", "key_mask", "cu_seqlens", "expected"];
    assert!(arguments.keys().all(|name| known.contains(&name.as_str())), "an argument would be ignored");
    let operator = LinearAttention::new()
        .with_mode(options.mode.unwrap_or_default())
        .with_feature_map(options.feature_map.unwrap_or_default())
        .with_normalize(options.normalize.unwrap_or(true))
        .with_eps(options.eps.unwrap_or(1e-6));
    let shapes = ["q", "k", "v"].map(|name| <[usize; 4]>::try_from(&arguments[name].0[..]).unwrap());
    let data = ["q", "k", "v"].map(|name| &arguments[name].1[..]);
    let [batch, tokens, ..] = shapes[1];
    let mask =
        arguments.get("key_mask").map_or(vec![true; batch * tokens], |mask| mask.1.iter().map(|&x| x != 0.0).collect());
    let qkv = |data: [_; 3], shapes: [_; 3], mask| {
        let [q, k, v] = [0, 1, 2].map(|i| Heads::new(data[i], shapes[i]).unwrap());
        Qkv::new(q, k, v).unwrap().with_key_mask(mask).unwrap()
    };

    if let Some((_, offsets)) = arguments.get("cu_seqlens") {
        let offsets: Vec<_> = offsets.iter().map(|&offset| offset as usize).collect();
        return vec![operator.forward(engine, &qkv(data, shapes, &mask).with_cu_seqlens(&offsets).unwrap()).unwrap()];
    }
    let mut outputs = vec![operator.forward(engine, &qkv(data, shapes, &mask)).unwrap()];
    for cuts in
        [vec![0, tokens / 3, tokens], (0..=tokens).collect()].iter().filter(|_| operator.mode() != Mode::Bidirectional)
    {
        let mut output = Vec::new();
        for first in (0..batch).map(|sequence| sequence * tokens) {
            let mut states = [AttentionState::new(shapes[2][2], shapes[1][3], shapes[2][3]).unwrap()];
            for rows in cuts.windows(2).map(|cut| first + cut[0]..first + cut[1]) {
                let shapes = shapes.map(|[_, _, heads, width]| [1, rows.len(), heads, width]);
                let data = [0, 1, 2]
                    .map(|i| &data[i][rows.start * shapes[i][2] * shapes[i][3]..][..shapes[i].iter().product()]);
                output.extend(operator.advance(engine, &qkv(data, shapes, &mask[rows]), &mut states).unwrap());
            }
        }
        outputs.push(output);
    }
    outputs
}

/// As [`attention`], with the last state of each way to run it.
fn gated(engine: &Engine, options: &Options, arguments: &Arguments) -> Vec<(&'static str, Vec<f32>)> {
    let known = ["q", "k", "v", "decay", "beta", "state", "cu_seqlens", "expected", "expected_state"];
    assert!(arguments.keys().all(|name| known.contains(&name.as_str())), "an argument would be ignored");
    let operator = GatedAttention::new().with_qk_l2norm(options.qk_l2norm.unwrap_or(false));
    let operator = options.scale.map_or(operator, |scale| operator.with_scale(scale));
    let offsets = arguments
        .get("cu_seqlens")
        .map(|(_, offsets)| offsets.iter().map(|&offset| offset as usize).collect::<Vec<_>>());
    let (batch, tokens) = (arguments["q"].0[0], arguments["q"].0[1]);

    let mut results = Vec::new();
    let ways = [vec![0, tokens], vec![0, tokens / 3, tokens], (0..=tokens).collect()];
    for cuts in &ways[..if offsets.is_some() { 1 } else { 3 }] {
        let (mut state, mut outputs) = (arguments.get("state").map(|state| state.1.clone()), vec![Vec::new(); batch]);
        for cut in cuts.windows(2) {
            let part = |name: &str| {
                let (shape, data) = arguments.get(name)?;
                let (heads, width) = (shape[2], shape.get(3).copied().unwrap_or(1));
                let strides = [tokens * heads * width, heads * width, width];
                Some(
                    Heads::strided(&data[cut[0] * strides[1]..], [batch, cut[1] - cut[0], heads, width], strides)
                        .unwrap(),
                )
            };
            let [q, k, v] = ["q", "k", "v"].map(|name| part(name).unwrap());
            let qkv =
                offsets.iter().fold(Qkv::new(q, k, v).unwrap(), |qkv, offsets| qkv.with_cu_seqlens(offsets).unwrap());
            let gates = part("decay").into_iter().fold(Gates::new(), Gates::with_decay);
            let gates = part("beta").into_iter().fold(gates, Gates::with_beta);
            let state = state.get_or_insert_with(|| vec![0.0; qkv.state_shape().iter().product()]);
            let out = operator.advance(engine, &qkv, &gates, state).unwrap();
            outputs
                .iter_mut()
                .zip(out.chunks((out.len() / batch).max(1)))
                .for_each(|(all, new)| all.extend_from_slice(new));
        }
        results.push(("expected", outputs.concat()));
        results
            .extend(state.filter(|_| arguments.contains_key("expected_state")).map(|state| ("expected_state", state)));
    }
    results
}

/// Results, each with the name of what it should equal.
fn outputs(engine: &Engine, operator: &str, options: &Options, arguments: &Arguments) -> Vec<(&'static str, Vec<f32>)> {
    let values = |name: &str| arguments.get(name).map(|(_, values)| &values[..]);
    let norm = match operator {
        "linear_attention" => {
            return attention(engine, options, arguments).into_iter().map(|out| ("expected", out)).collect();
        }
        "gated_attention" => return gated(engine, options, arguments),
        "rms_norm" => Norm::rms(values("weight").unwrap(), options.eps.unwrap_or(1e-6)),
        "layer_norm" => Norm::layer(values("weight").unwrap(), values("bias"), options.eps.unwrap_or(1e-5)),
        other => panic!("unknown operator {other}"),
    };
    vec![("expected", norm.unwrap().forward(engine, values("x").unwrap()).unwrap())]
}

#[test]
fn operator_cases() {
    // Written past the test harness, which would swallow it.
    let report = |line: String| writeln!(std::io::stderr(), "{line}").unwrap();
    let given = env::var_os("LINATTN_CASES").map(PathBuf::from);
    let folder = given.clone().unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/cases").into()).join("ops");
    if given.is_none() && !folder.exists() {
        return report(format!("operator cases SKIPPED: there is no {}", folder.display()));
    }
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();

    let (mut ran, mut failures) = (0, Vec::new());
    for path in paths {
        let (name, bytes) = (path.file_stem().unwrap().display(), fs::read(&path).unwrap());
        let about = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        let (options, arguments) = (serde_json::from_str(&about["options"]).unwrap(), arguments(&bytes));
        let outputs = common::engines().flat_map(|engine| outputs(&engine, &about["op"], &options, &arguments));
        let error = outputs.map(|(name, output)| common::error(&output, &arguments[name].1)).fold(0.0, f64::max);
        report(format!("case {name}: error {error:.1e}, allowed {}", about["tolerance"]));
        failures.extend((error > about["tolerance"].parse().unwrap()).then(|| name.to_string()));
        ran += 1;
    }
    assert!(ran > 0 && failures.is_empty(), "{ran} cases ran, and these failed: {failures:?}");
}
