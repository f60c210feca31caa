//! Times the layer's `forward` and `step` on each back end. Criterion's "elements" are FLOPs.

mod common;

use criterion::{BenchmarkId, Criterion, Throughput};
use linattn::{Backend, Config, Engine};

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let (base, small) = (Config::new(512, 8), Config::new(128, 4));
    let mut group = criterion.benchmark_group("layer");
    for backend in Backend::available() {
        let engine = Engine::builder().backend(backend).build().unwrap();
        for (name, mut workload) in [
            ("forward_8x1024x512", common::forward(&engine, &base, 8, 1024)),
            ("forward_32x256x128", common::forward(&engine, &small, 32, 256)),
            ("step_512", common::step(&engine, &base, 1)),
            ("step_many_32x512", common::step(&engine, &base, 32)),
        ] {
            group.throughput(Throughput::Elements(workload.flops as u64));
            group.bench_function(BenchmarkId::new(name, backend), |b| b.iter(&mut workload.run));
        }
    }
    group.finish();
    criterion.final_summary();
}
