//! Times whole workloads against the cores' FMA peak, and prints the table in PERF.md.
//!
//! `cargo bench --bench roofline [-- WORD]` keeps the rows whose name has the word.

mod common;

use common::{Workload, forward, operator, projection, step, timing::print_table};
use linattn::{Backend, BlockConfig, Config, Engine, LinearAttention, MlpKind, Mode};
use linattn_kernels::Kernels;

fn peak(engine: &Engine) -> Workload {
    const ROUNDS: usize = 10_000_000;
    let kernels = Kernels::new(engine.backend()).unwrap();
    Workload::new(kernels.saturate_fma(ROUNDS) * rayon::current_num_threads(), move || {
        rayon::broadcast(|_| kernels.saturate_fma(ROUNDS));
    })
}

fn workloads(engine: &Engine) -> Vec<(&'static str, Workload)> {
    let base = Config::new(512, 8);
    let bidirectional = base.clone().with_attention(LinearAttention::new().with_mode(Mode::Bidirectional));
    let stack = base.clone().with_blocks(4, BlockConfig::default().with_mlp(MlpKind::SwiGlu, 1408));
    let alone = Engine::builder().backend(engine.backend()).threads(1).build().unwrap();
    vec![
        ("FMA peak", peak(engine)),
        ("projection 8192×512×1536", projection(engine, [8192, 512, 1536])),
        ("projection 1000×3000×1000", projection(engine, [1000, 3000, 1000])),
        ("layer 8×1024, width 512, 8 heads", forward(engine, &base, 8, 1024)),
        ("the same, bidirectional", forward(engine, &bidirectional, 8, 1024)),
        ("layer 32×256, width 128, 4 heads", forward(engine, &Config::new(128, 4), 32, 256)),
        ("layer 1×16384, width 256, 4 heads", forward(engine, &Config::new(256, 4), 1, 16384)),
        ("layer 3×333, width 600, 6 heads", forward(engine, &Config::new(600, 6), 3, 333)),
        ("stack 2×1024, 4 SwiGLU blocks of width 512", forward(engine, &stack, 2, 1024)),
        ("operator 4×2048, 8 heads of 64", operator(engine, Mode::Causal, [4, 2048, 8, 64])),
        ("operator 2×4800, 8 heads of 32, bidirectional", operator(engine, Mode::Bidirectional, [2, 4800, 8, 32])),
        ("operator 1×16384, 1 head of 128", operator(engine, Mode::Causal, [1, 16384, 1, 128])),
        ("operator 1×65536, 1 head of 16", operator(engine, Mode::Causal, [1, 65536, 1, 16])),
        ("the same on one thread", operator(&alone, Mode::Causal, [1, 65536, 1, 16])),
        ("step, width 512, 8 heads", step(engine, &base, 1)),
        ("the same, 32 streams", step(engine, &base, 32)),
    ]
}

fn main() {
    let word = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    // The other back ends have no fused multiply-add to take as a peak.
    for backend in Backend::available().filter(|backend| ![Backend::Portable, Backend::Scalar].contains(backend)) {
        let engine = Engine::builder().backend(backend).build().unwrap();
        let mut rows = workloads(&engine);
        rows.retain(|(name, _)| name.contains(&word) || name.contains("peak"));
        print_table(&format!("{backend}, {} threads", engine.threads()), rows);
    }
}
