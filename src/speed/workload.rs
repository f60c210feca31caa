//! What `bench` and `tune` time. Each workload reuses its buffers from run to run.

use std::{hint::black_box, ops::Deref};

use linattn_kernels::{Buffer, Kernels, Random, StateShape, even_runs};
use serde::Serialize;

use super::shape::{Kind, Shape};
use crate::{
    Config, Engine, GatedAttention, Gates, Heads, Linear, LinearAttention, Mode, Model, Qkv, Result, State,
    error::try_zeros,
    exec::{TuningKey, memory},
    model::{AnyBatch, Network, Spans},
    nn::ends::Tokens,
};

type Run<'a> = Box<dyn FnMut(&Engine) -> Result<()> + Send + 'a>;

/// What most of a workload's products are made in.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Arithmetic {
    #[default]
    F32,
    Int8,
}

pub(crate) struct Workload<'a> {
    pub name: String,
    /// The fewest that a run needs: chunking earns no credit for its extra work.
    pub flops: usize,
    /// The weights of a decoding step, or else the inputs, outputs, states and weights, once each.
    pub bytes: usize,
    pub arithmetic: Arithmetic,
    pub key: TuningKey,
    pub run: Run<'a>,
}

/// Values in `low..high`, on a cache line as PyTorch would put them.
fn values(len: usize, [low, high]: [f32; 2]) -> Buffer {
    let (mut buffer, mut random) = (Buffer::zeros(len), Random::new(len as u64));
    for part in buffer.chunks_mut(4096) {
        let units = random.uniform(part.len(), 0.5);
        part.iter_mut().zip(units).for_each(|(value, unit)| *value = low + (unit + 0.5) * (high - low));
    }
    buffer
}

const SIGNED: [f32; 2] = [-1.0, 1.0];

impl<'a> Workload<'a> {
    fn new(flops: usize, floats: usize, run: impl FnMut(&Engine) -> Result<()> + Send + 'a) -> Self {
        let (bytes, key) = (floats * size_of::<f32>(), TuningKey::new([0; 4]));
        Self { name: String::new(), flops, bytes, arithmetic: Arithmetic::F32, key, run: Box::new(run) }
    }

    /// Multiply-adds that touch no memory, on every thread. A run is so short that some are never interrupted, and
    /// threads draw its tasks, so that one which starts late does not set the time.
    pub fn peak(engine: &Engine, arithmetic: Arithmetic) -> Self {
        const ROUNDS: usize = 10_000;
        const TASKS_PER_THREAD: usize = 64;
        let saturate = if arithmetic == Arithmetic::Int8 { Kernels::saturate_dot } else { Kernels::saturate_fma };
        let tasks = TASKS_PER_THREAD * engine.threads();
        Self::new(saturate(engine.kernels, 1) * ROUNDS * tasks, 0, move |engine| {
            engine.run(usize::MAX, |exec| exec.for_each(0..tasks, |exec, _| _ = saturate(exec.kernels, ROUNDS)));
            Ok(())
        })
    }

    /// Reading `bytes`, shared among the threads, from whichever cache or memory holds that many.
    pub fn reading(bytes: usize) -> Result<Self> {
        let mut data = memory::buffer("measuring the read rate", bytes.div_ceil(size_of::<f32>()))?;
        data.fill(1.0);
        Ok(Self::new(0, data.len(), move |engine| {
            engine.run(usize::MAX, |exec| {
                exec.for_each(even_runs(data.len(), exec.threads, 1024), |exec, part| {
                    black_box(exec.kernels.saturate_reads(&data[part]));
                });
            });
            Ok(())
        }))
    }

    pub fn of_shape(shape: &Shape) -> Result<Self> {
        let workload = match (shape.kind, &shape.sizes[..]) {
            (Kind::Layer, &[batch, tokens, heads, size]) => {
                Self::of_model(Model::seeded(&Config::new(heads * size, heads), 0)?.network, batch, tokens)?
            }
            (kind, &[batch, tokens, heads, size]) => Self::operator(kind, [batch, tokens, heads, size]),
            (_, sizes) => Self::projection(sizes[0], [sizes[2], sizes[1]])?,
        };
        Ok(Self { name: shape.to_string(), ..workload })
    }

    fn projection(rows: usize, [outputs, inputs]: [usize; 2]) -> Result<Self> {
        let linear = Linear::new(&values(outputs * inputs, SIGNED), [outputs, inputs], None)?;
        let (x, mut y) = (values(rows * inputs, SIGNED), Buffer::zeros(rows * outputs));
        let floats = x.len() + y.len() + outputs * inputs;
        Ok(Self::new(rows * linear.flops_per_row(), floats, move |engine| linear.forward_into(engine, &x, &mut y)))
    }

    /// `gated` decays each key channel, and `gated_delta` each head. Their state is updated in place.
    fn operator(kind: Kind, shape @ [batch, tokens, heads, size]: [usize; 4]) -> Self {
        let (len, per_head) = (shape.iter().product::<usize>(), [batch, tokens, heads, 1]);
        let is_gated = matches!(kind, Kind::Gated | Kind::GatedDelta);
        let decay_shape = if kind == Kind::Gated { shape } else { per_head };
        // Keys shorter than 1 keep the delta rule stable.
        let key_limit = if is_gated { (size as f32).powf(-0.5) } else { 1.0 };
        let [q, k, v] = [1.0, key_limit, 0.9].map(|limit| values(len, [-limit, limit]));
        let (decay, beta) = (values(decay_shape.iter().product(), [-0.2, 0.0]), values(len / size, [0.0, 1.0]));
        let (mut state, mut out) = (Buffer::zeros(batch * heads * size * size), Buffer::zeros(len));

        let flops = len * size * if kind == Kind::GatedDelta { 6 } else { 4 };
        let floats = 4 * len + if is_gated { decay.len() + state.len() } else { 0 };
        let key = TuningKey::of_operator(is_gated, StateShape { key_dim: size, value_dim: size });
        let workload = Self::new(flops, floats, move |engine| {
            let qkv = Qkv::new(Heads::new(&q, shape)?, Heads::new(&k, shape)?, Heads::new(&v, shape)?)?;
            let gates = Gates::new().with_decay(Heads::new(&decay, decay_shape)?);
            let gates = if kind == Kind::GatedDelta { gates.with_beta(Heads::new(&beta, per_head)?) } else { gates };
            let mode = if kind == Kind::Bidirectional { Mode::Bidirectional } else { Mode::Causal };
            match is_gated {
                true => GatedAttention::new().advance_into(engine, &qkv, &gates, &mut state, &mut out),
                false => LinearAttention::new().with_mode(mode).forward_into(engine, &qkv, &mut out),
            }
        });
        Self { key, ..workload }
    }

    /// Whole sequences or, with one token each, a decoding step. A language model gives all its logits.
    pub fn of_model(
        network: impl Deref<Target = Network> + Send + 'a,
        sequences: usize,
        tokens: usize,
    ) -> Result<Self> {
        let (rows, decodes, vocab_size) = (sequences * tokens, tokens == 1, network.input.vocab_size());
        let (vectors, ids) = match (vocab_size, &mut Random::new(0)) {
            (Some(ids), random) => (Buffer::default(), (0..rows).map(|_| random.between(0, ids - 1) as u32).collect()),
            (None, _) => (values(rows * network.input.width(), SIGNED), Vec::new()),
        };
        let mut y = try_zeros(if network.output.is_pooled { sequences } else { rows } * network.output_width())?;
        let offsets: Vec<_> = (0..=sequences).map(|sequence| sequence * tokens).collect();
        network.check_room_for_states(if decodes { sequences } else { 0 })?;
        let mut states =
            decodes.then(|| (0..sequences).map(|_| network.new_state()).collect::<Result<Vec<_>>>()).transpose()?;

        let name = if decodes { format!("decode {sequences}") } else { format!("prefill {sequences}x{tokens}") };
        let floats =
            network.weights.bytes_per_token / size_of::<f32>() + if decodes { 0 } else { vectors.len() + y.len() };
        let (flops, key) = (rows * network.flops_per_token, network.tuning_key);
        let arithmetic = if network.weights.multiplies_integers() { Arithmetic::Int8 } else { Arithmetic::F32 };
        // A stream with softmax layers slows as it grows, so it is kept short.
        let longest = network.context_length.into_iter().chain(network.has_caches.then_some(256)).min();
        let run = move |engine: &Engine| {
            states.iter_mut().flatten().filter(|state| Some(state.tokens()) == longest).for_each(State::reset);
            let x = if vocab_size.is_some() { Tokens::Ids(&ids) } else { Tokens::Vectors(&vectors) };
            network.advance(engine, AnyBatch { x, spans: Spans::packed(&offsets) }, states.as_deref_mut(), &mut y)
        };
        Ok(Self { name, key, arithmetic, ..Self::new(flops, floats, run) })
    }
}
