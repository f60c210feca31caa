//! Counts instructions under Callgrind; `.ci/instructions` compares them with `instructions.json`.
//!
//! The back end, the threads and the tuning values are pinned, so that only code changes a count.

#![allow(missing_docs, reason = "the macros generate public items")]

mod common;

use common::Workload;
use iai_callgrind::{library_benchmark, library_benchmark_group, main};
use linattn::{Backend, BlockConfig, Config, Engine, MlpKind};
use linattn_kernels::Kernels;

/// The workload called `name`, run once so that its scratch memory exists.
fn warm(name: &str) -> Workload {
    let engine = Engine::builder().backend(Backend::Avx2).threads(1).chunk_size(16).block_size(96).build().unwrap();
    let layer = Config::new(128, 4);
    let stack = layer.clone().with_blocks(2, BlockConfig::default().with_mlp(MlpKind::SwiGlu, 256));
    let mut workload = match name {
        "forward" => common::forward(&engine, &layer, 2, 200),
        "stack_forward" => common::forward(&engine, &stack, 4, 40),
        "step" => common::step(&engine, &layer, 1),
        kernel => common::kernels::named(Kernels::new(Backend::Avx2).unwrap(), kernel),
    };
    (workload.run)();
    workload
}

macro_rules! counted {
    ($($name:ident)*) => {
        // The workload is returned so that freeing it is not counted.
        #[library_benchmark(setup = warm)]
        $(#[bench::$name(stringify!($name))])*
        fn count(mut workload: Workload) -> Workload {
            (workload.run)();
            workload
        }

        const _: () = assert!([$(stringify!($name)),*].len() == common::kernels::NAMES.len() + 3, "a kernel is not counted");
    };
}

counted! {
    gemm gemv bf16_gemm bf16_gemv f16_gemm f16_gemv round_int8 round_long_int8 q2_k_gemm iq4_xs_gemm iq2_xs_gemm
    q8_0_gemm q8_0_few q8_0_gemv q4_0_gemm q4_0_few q4_0_gemv
    q4_k_gemm q4_k_few q4_k_gemv q4_k_exact q5_k_gemm q5_k_few q5_k_gemv q6_k_gemm q6_k_few q6_k_gemv
    q4_1_few q5_0_few q5_1_few q2_k_few q3_k_few iq4_nl_few iq4_xs_few bf16_pack q4_k_pack q6_k_pack
    iq1_s_few iq1_m_few iq2_xxs_few iq2_xs_few iq2_s_few iq3_xxs_few iq3_s_few
    mxfp4_few nvfp4_few tq1_0_few tq2_0_few q1_0_few q2_0_few
    rank1_update single_query fused_step chunked_update chunked_query chunked_scan compensated_scan
    additive_chunked additive_head_chunked additive_channel_chunked
    delta_chunked delta_head_chunked delta_channel_chunked
    additive_recurrent additive_head_recurrent additive_channel_recurrent
    delta_recurrent delta_head_recurrent delta_channel_recurrent
    dplr_channel_chunked dplr_channel_recurrent selective_scan selective_step
    softmax_tile softmax_step f16_softmax_tile f16_softmax_step rotate
    elu gelu swiglu rms_norm layer_norm gate convolution sum_norm log_sum_exp
    forward stack_forward step
}

library_benchmark_group!(name = all; benchmarks = count);
main!(library_benchmark_groups = all);
