//! LoFTR's coarse transformer, built from linattn's public parts.
//!
//! ```text
//! cargo run --release --example loftr -- WEIGHTS.safetensors FEATURES.safetensors
//! ```
//!
//! The weights are those of the `loftr_coarse` module of Kolkir/Coarse_LoFTR_TRT: one head, and
//! layers that alternate between self- and cross-attention. The features file has `feat0` and
//! `feat1`, each `[1, tokens, width]`, and the `expected0` and `expected1` to compare with.

use std::{env, error::Error, process::ExitCode};

use linattn::{Engine, Heads, Linear, LinearAttention, Mode, Norm, Qkv, Tensors};

const LAYERS: usize = 4;
const HEADS: usize = 1;
const NORM_EPS: f32 = 1e-7;
const TOLERANCE: f32 = 1e-4;

struct Layer {
    width: usize,
    q: Linear,
    k: Linear,
    v: Linear,
    merge: Linear,
    norm1: Norm,
    up: Linear,
    down: Linear,
    norm2: Norm,
}

impl Layer {
    fn load(weights: &Tensors, index: usize, width: usize) -> linattn::Result<Self> {
        let read = |name: &str, shape: &[usize]| weights.read(&format!("layers.{index}.{name}"), shape);
        let linear = |name, shape: [usize; 2]| Linear::new(&read(&format!("{name}.weight"), &shape)?, shape, None);
        let norm = |name| {
            let bias = read(&format!("{name}.bias"), &[width])?;
            Norm::layer(&read(&format!("{name}.weight"), &[width])?, Some(&bias), NORM_EPS)
        };
        Ok(Self {
            width,
            q: linear("q_proj", [width, width])?,
            k: linear("k_proj", [width, width])?,
            v: linear("v_proj", [width, width])?,
            merge: linear("merge", [width, width])?,
            norm1: norm("norm1")?,
            up: linear("mlp.0", [2 * width, 2 * width])?,
            down: linear("mlp.2", [width, 2 * width])?,
            norm2: norm("norm2")?,
        })
    }

    /// Updates `x` with what it attends to in `source`.
    fn forward(&self, engine: &Engine, x: &[f32], source: &[f32]) -> linattn::Result<Vec<f32>> {
        let width = self.width;
        let projected = [self.q.forward(engine, x)?, self.k.forward(engine, source)?, self.v.forward(engine, source)?];
        let [q, k, v] =
            projected.each_ref().map(|data| Heads::new(data, [1, data.len() / width, HEADS, width / HEADS]));
        let attended = LinearAttention::new().with_mode(Mode::Bidirectional).forward(engine, &Qkv::new(q?, k?, v?)?)?;
        let message = self.norm1.forward(engine, &self.merge.forward(engine, &attended)?)?;

        let side_by_side: Vec<_> = x.chunks(width).zip(message.chunks(width)).flat_map(|(x, m)| [x, m]).collect();
        let mut hidden = self.up.forward(engine, &side_by_side.concat())?;
        hidden.iter_mut().for_each(|value| *value = value.max(0.0));
        let update = self.norm2.forward(engine, &self.down.forward(engine, &hidden)?)?;
        Ok(x.iter().zip(update).map(|(x, update)| x + update).collect())
    }
}

fn run(weights: &str, features: &str) -> Result<(), Box<dyn Error>> {
    let (engine, weights, features) = (Engine::new()?, Tensors::open(weights)?, Tensors::open(features)?);
    let (Some(shape0 @ &[1, _, width]), Some(&[1, tokens1, _])) = (features.shape("feat0"), features.shape("feat1"))
    else {
        return Err("the features file needs feat0 and feat1, each [1, tokens, width]".into());
    };
    let shape1 = &[1, tokens1, width];
    let (mut feat0, mut feat1) = (features.read("feat0", shape0)?, features.read("feat1", shape1)?);

    for index in 0..LAYERS {
        let (layer, cross) = (Layer::load(&weights, index, width)?, index % 2 == 1);
        feat0 = layer.forward(&engine, &feat0, if cross { &feat1 } else { &feat0 })?;
        feat1 = layer.forward(&engine, &feat1, if cross { &feat0 } else { &feat1 })?;
    }

    for (name, shape, got) in [("expected0", shape0, feat0), ("expected1", shape1, feat1)] {
        let expected = features.read(name, shape)?;
        // In the total order a NaN is the largest magnitude, so it cannot hide.
        let difference = got.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        let error = difference / expected.iter().map(|value| value.abs()).fold(f32::MIN_POSITIVE, f32::max);
        println!("{name}: error {error:.1e}, allowed {TOLERANCE:.0e}");
        if error.is_nan() || error > TOLERANCE {
            return Err(format!("the features differ from {name}").into());
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let [weights, features] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        eprintln!("usage: loftr WEIGHTS.safetensors FEATURES.safetensors");
        return ExitCode::from(2);
    };
    run(weights, features)
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
