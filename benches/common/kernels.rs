//! One workload per kernel, on one thread and in cache.

use linattn_kernels::{
    Activation, Buffer, Epilogue, HeadsMut, Kernels, Keys, MatMut, MatRef, NormParams, Packed, Rule, StateMut,
    StateRef, StateShape, scratch_len,
};

use super::{Workload, values};

pub const NAMES: [&str; 14] = [
    "gemm",
    "gemv",
    "rank1_update",
    "single_query",
    "fused_step",
    "chunked_update",
    "chunked_query",
    "chunked_scan",
    "compensated_scan",
    "elu",
    "gelu",
    "swiglu",
    "rms_norm",
    "layer_norm",
];

/// The workload of one of [`NAMES`]. Element-wise kernels count a FLOP per value.
pub fn named(kernels: Kernels, name: &str) -> Workload {
    match name {
        "gemm" => gemm(kernels, [96, 256, 256], 512),
        "gemv" => gemm(kernels, [1, 256, 256], 512),
        "rank1_update" => attention(kernels, Part::Update, 1, 0),
        "single_query" => attention(kernels, Part::Query, 1, 0),
        "fused_step" => attention(kernels, Part::Both, 1, 0),
        "chunked_update" => attention(kernels, Part::Update, 64, 0),
        "chunked_query" => attention(kernels, Part::Query, 64, 0),
        "chunked_scan" => attention(kernels, Part::Both, 16, 0),
        "compensated_scan" => attention(kernels, Part::Both, 16, 1 << 20),
        "elu" => rowwise(move |_, y| kernels.activate(Activation::EluPlusOne, y)),
        "gelu" => rowwise(move |_, y| kernels.activate(Activation::Gelu, y)),
        "swiglu" => rowwise(move |x, y| kernels.swiglu(y, x)),
        "rms_norm" | "layer_norm" => {
            let center = name == "layer_norm";
            rowwise(move |x, y| kernels.norm(NormParams { center, gain: x.row(0), bias: None, eps: 1e-6 }, Some(x), y))
        }
        _ => panic!("no kernel is called {name}"),
    }
}

pub fn aligned(len: usize) -> Buffer {
    let mut buffer = Buffer::zeros(len);
    buffer.copy_from_slice(&values(len));
    buffer
}

pub fn gemm(kernels: Kernels, [rows, inputs, outputs]: [usize; 3], depth_block: usize) -> Workload {
    let weights = Packed::new(&values(outputs * inputs), outputs, inputs, depth_block);
    let (x, mut y) = (aligned(rows * inputs), aligned(rows * outputs));
    Workload::new(2 * rows * inputs * outputs, move || {
        kernels.project(MatRef::new(&x, inputs), &weights, 0, Epilogue::default(), MatMut::new(&mut y, outputs));
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Update,
    Query,
    Both,
}

/// 128 tokens of a 64 × 64 head that has `seen` tokens behind it.
fn attention(kernels: Kernels, part: Part, chunk: usize, seen: u64) -> Workload {
    let (tokens, dim) = (128, 64);
    let shape = StateShape { key_dim: dim, value_dim: dim };
    let rule = Rule { feature_map: Activation::EluPlusOne, eps: Some(1e-6), strict: false, chunk };
    let (x, mut out) = (aligned(tokens * dim), aligned(tokens * dim));
    let [mut sums, mut residues, mut scratch] =
        [shape.head_len(), shape.head_len(), scratch_len(shape, chunk)].map(aligned);
    Workload::new(tokens * dim * dim * if part == Part::Both { 4 } else { 2 }, move || {
        let (x, out) = (MatRef::new(&x, dim), HeadsMut::new(MatMut::new(&mut out, dim), 1));
        let keys = Keys { k: x, v: x, mask: None };
        let state = StateMut { shape, sums: &mut sums, residues: &mut residues, tokens: seen };
        match part {
            Part::Update => kernels.update(rule, keys, state, &mut scratch),
            Part::Query => kernels.query(rule, x, StateRef { shape, sums: state.sums }, out, &mut scratch),
            Part::Both => kernels.scan(rule, x, keys, state, out, &mut scratch),
        }
    })
}

/// 8 rows of 512. Values that are mapped in place drift, which these branch-free kernels ignore.
fn rowwise(kernel: impl Fn(MatRef<'_>, MatMut<'_>) + 'static) -> Workload {
    let (x, mut y) = (aligned(8 * 512), aligned(8 * 512));
    Workload::new(x.len(), move || kernel(MatRef::new(&x, 512), MatMut::new(&mut y, 512)))
}
