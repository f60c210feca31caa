//! Times each kernel on each back end. Criterion's "elements" are FLOPs.

mod common;

use criterion::{BenchmarkId, Criterion, Throughput};
use linattn_kernels::Kernels;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for name in common::kernels::NAMES {
        let mut group = criterion.benchmark_group(name);
        for kernels in Kernels::available() {
            let mut workload = common::kernels::named(kernels, name);
            group.throughput(Throughput::Elements(workload.flops as u64));
            group.bench_function(BenchmarkId::from_parameter(kernels.backend()), |b| b.iter(&mut workload.run));
        }
    }
    criterion.final_summary();
}
