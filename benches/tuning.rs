//! Sweeps the chunk and cache sizes, and weighs fusion and strong decay. Criterion's "elements" are FLOPs.

mod common;

use std::{fmt::Display, time::Duration};

use common::{
    Workload, forward, gated_delta,
    kernels::{aligned, gated, gemm},
    operator,
};
use criterion::{BenchmarkId, Criterion, Throughput};
use linattn::{Config, Engine, Mode};
use linattn_kernels::{Activation, DEPTH_BLOCK, Epilogue, Kernels, MatMut, MatRef, Packed};

/// `y += x·W + bias` on one block, in the product's own pass or in a second one.
fn residual(kernels: Kernels, fused: bool) -> Workload {
    let (rows, width) = (96, 128);
    let weights = Packed::new(&aligned(width * width), width, width, DEPTH_BLOCK);
    let (x, bias, mut product, mut y) =
        (aligned(rows * width), aligned(width), aligned(rows * width), aligned(rows * width));
    Workload::new(2 * rows * width * width, move || {
        let x = MatRef::new(&x, width);
        if fused {
            let epilogue = Epilogue { bias: Some(&bias), accumulate: true, activation: Activation::Identity };
            return kernels.project(x, &weights, 0, epilogue, MatMut::new(&mut y, width));
        }
        kernels.project(x, &weights, 0, Epilogue::default(), MatMut::new(&mut product, width));
        for (y, product) in y.chunks_mut(width).zip(product.chunks(width)) {
            y.iter_mut().zip(product).zip(&*bias).for_each(|((y, product), bias)| *y += product + bias);
        }
    })
}

fn sweep<T: Copy + Display>(criterion: &mut Criterion, name: &str, values: &[T], make: impl Fn(T) -> Workload) {
    let mut group = criterion.benchmark_group(name);
    for &value in values {
        let mut workload = make(value);
        group.throughput(Throughput::Elements(workload.flops as u64));
        group.bench_function(BenchmarkId::from_parameter(value), |b| b.iter(&mut workload.run));
    }
}

fn main() {
    let quick = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300));
    let criterion = &mut quick.measurement_time(Duration::from_secs(1)).configure_from_args();
    let default = Engine::new().unwrap();
    let kernels = Kernels::new(default.backend()).unwrap();

    let (chunks, with_chunk) = ([1, 4, 8, 16, 32, 64, 128], |size| Engine::builder().chunk_size(size).build().unwrap());
    for head in [32, 64, 128] {
        let shape = [2, 1024, 4, head];
        sweep(criterion, &format!("chunk_causal_{head}"), &chunks, |size| {
            operator(&with_chunk(size), Mode::Causal, shape)
        });
        sweep(criterion, &format!("chunk_gated_delta_{head}"), &chunks, |size| gated_delta(&with_chunk(size), shape));
    }
    for (width, sequences) in [(128, 32), (512, 4), (1024, 2)] {
        sweep(criterion, &format!("block_width_{width}"), &[24, 48, 96, 192, 384], |size| {
            let engine = Engine::builder().block_size(size).build().unwrap();
            forward(&engine, &Config::new(width, width / 64), sequences, 768)
        });
    }
    sweep(criterion, "depth_block", &[128, 256, 512, 1024, 2048], |size| {
        gemm(kernels, [default.block_size(), 2048, 1024], size)
    });
    sweep(criterion, "fused_residual", &[true, false], |fused| residual(kernels, fused));
    // A decay of −6 takes a chunk's products through the subnormal range, and −95 a single gate.
    for (form, chunk) in [("chunked", 16), ("recurrent", 1)] {
        for rule in ["delta_head", "additive_channel"] {
            let decays = [-0.1, -6.0, -95.0];
            sweep(criterion, &format!("decay_{rule}_{form}"), &decays, |decay| gated(kernels, rule, chunk, decay));
        }
    }
    criterion.final_summary();
}
