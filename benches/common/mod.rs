//! Workloads that several benchmarks time: each is a closure that reuses its buffers.

#![allow(dead_code, reason = "each benchmark uses some of them")]

pub mod kernels;

use linattn::{Batch, Config, Engine, GatedAttention, Gates, Heads, LinearAttention, Mode, Model, Qkv};
use linattn_kernels::Random;

pub struct Workload {
    /// What one run needs at least: chunking earns no credit for its extra work.
    pub flops: usize,
    pub run: Box<dyn FnMut()>,
}

impl Workload {
    pub fn new(flops: usize, run: impl FnMut() + 'static) -> Self {
        Self { flops, run: Box::new(run) }
    }
}

pub fn values(len: usize) -> Vec<f32> {
    Random::new(len as u64).uniform(len, 1.0)
}

/// `shape` is `[batch, tokens, heads, head size]`.
pub fn operator(engine: &Engine, mode: Mode, shape: [usize; 4]) -> Workload {
    let (engine, len) = (engine.clone(), shape.iter().product());
    let (inputs, mut out) = (values(3 * len), values(len));
    Workload::new(4 * len * shape[3], move || {
        let [q, k, v] = [0, 1, 2].map(|i| Heads::new(&inputs[i * len..][..len], shape).unwrap());
        LinearAttention::new().with_mode(mode).forward_into(&engine, &Qkv::new(q, k, v).unwrap(), &mut out).unwrap();
    })
}

/// The same for the gated delta rule.
pub fn gated_delta(engine: &Engine, shape @ [batch, tokens, heads, size]: [usize; 4]) -> Workload {
    let (engine, len) = (engine.clone(), shape.iter().product());
    let (inputs, mut out, gates) = (values(3 * len), values(len), [-0.1, 0.5].map(|gate| vec![gate; len / size]));
    Workload::new(6 * len * size, move || {
        let [q, k, v] = [0, 1, 2].map(|i| Heads::new(&inputs[i * len..][..len], shape).unwrap());
        let [decay, beta] = gates.each_ref().map(|gate| Heads::new(gate, [batch, tokens, heads, 1]).unwrap());
        let (qkv, gates) = (Qkv::new(q, k, v).unwrap(), Gates::new().with_decay(decay).with_beta(beta));
        GatedAttention::new().with_qk_l2norm(true).forward_into(&engine, &qkv, &gates, &mut out).unwrap();
    })
}

pub fn forward(engine: &Engine, config: &Config, sequences: usize, tokens: usize) -> Workload {
    let (engine, model) = (engine.clone(), Model::seeded(config, 0).unwrap());
    let x = values(sequences * tokens * config.d_model());
    let mut y = x.clone();
    Workload::new(sequences * tokens * model.flops_per_token(), move || {
        model.forward_into(&engine, Batch::new(&x, sequences, tokens), &mut y).unwrap();
    })
}

/// One token for each of `streams`.
pub fn step(engine: &Engine, config: &Config, streams: usize) -> Workload {
    let (engine, model) = (engine.clone(), Model::seeded(config, 0).unwrap());
    let (x, mut states) = (values(streams * config.d_model()), vec![model.new_state().unwrap(); streams]);
    let mut y = x.clone();
    Workload::new(streams * model.flops_per_token(), move || match &mut states[..] {
        [state] => model.step_into(&engine, &x, state, &mut y).unwrap(),
        states => model.step_many_into(&engine, &x, states, &mut y).unwrap(),
    })
}
