//! Sweeps the chunk and cache sizes, and weighs fusion and compensation. Each table starts with the default.

mod common;

use common::{
    Workload, forward,
    kernels::{aligned, gemm, named},
    operator,
    timing::print_table,
};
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

/// The default, and then the other candidates.
fn from_default(default: usize, candidates: &[usize]) -> impl Iterator<Item = usize> {
    [default].into_iter().chain(candidates.iter().copied().filter(move |&size| size != default))
}

fn main() {
    let default = Engine::new().unwrap();
    let kernels = Kernels::new(default.backend()).unwrap();
    println!("back end {}, {} threads", default.backend(), default.threads());

    for head_size in [32, 64, 128] {
        let rows = from_default(default.chunk_size(), &[1, 8, 16, 32, 64]).map(|size| {
            let engine = Engine::builder().chunk_size(size).build().unwrap();
            (size, operator(&engine, Mode::Causal, [2, 1024, 4, head_size]))
        });
        print_table(&format!("chunk size, heads of {head_size}"), rows);
    }
    for (width, sequences) in [(128, 32), (512, 4), (1024, 2)] {
        let rows = from_default(default.block_size(), &[24, 48, 96, 192, 384]).map(|size| {
            (
                size,
                forward(
                    &Engine::builder().block_size(size).build().unwrap(),
                    &Config::new(width, width / 64),
                    sequences,
                    768,
                ),
            )
        });
        print_table(&format!("block size, width {width}"), rows);
    }
    let rows = from_default(DEPTH_BLOCK, &[128, 256, 512, 1024, 2048]);
    print_table(
        "depth block, 2048 inputs",
        rows.map(|size| (size, gemm(kernels, [default.block_size(), 2048, 1024], size))),
    );

    print_table("bias and residual", [("fused", residual(kernels, true)), ("separate", residual(kernels, false))]);
    print_table("state", ["chunked_scan", "compensated_scan"].map(|name| (name, named(kernels, name))));
}
