//! Which threads do the work. The global pool starts only once a process, so no test here may use it.

mod common;

use std::sync::atomic::{AtomicI64, Ordering};

use common::{engine, values};
use linattn::{
    AttentionState, Batch, Config, Engine, Error, GatedAttention, Gates, Heads, LinearAttention, Mode, Model, Qkv,
};
use rayon::ThreadPoolBuilder;

#[test]
fn tiny_work_and_work_with_a_pool_leave_the_global_pool_alone() {
    let (model, x) = (Model::seeded(&Config::new(64, 2), 0).unwrap(), values(0, 800 * 64));
    let large = |engine: &Engine| model.forward(engine, Batch::new(&x, 2, 400)).unwrap();

    // It is large enough to be loaded on threads.
    let (folder, config) = (tempfile::tempdir().unwrap(), r#"{"model_type": "linattn", "d_model": 544, "n_heads": 2}"#);
    common::files::write_model(folder.path(), config, &common::files::layer(544), safetensors::Dtype::F32);
    let load = || linattn::Loader::new().quantize(linattn::Quantization::Q8_0).load(&folder).unwrap().fingerprint();
    assert_eq!(load(), ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(load));

    model.forward(&engine(), Batch::new(&x[..20 * 64], 2, 10)).unwrap();
    large(&Engine::builder().threads(1).build().unwrap());
    large(&Engine::builder().threads(2).build().unwrap());
    ThreadPoolBuilder::new().num_threads(3).build().unwrap().install(|| {
        assert_eq!(engine().threads(), 3);
        large(&engine());
    });
    assert!(ThreadPoolBuilder::new().build_global().is_ok(), "something started the global pool");
}

/// Whether `work` ran attention on both threads of the caller's pool. A thread that did keeps its
/// scratch memory: 30 kB for chunks of 64, where rayon itself keeps about 5 kB.
fn both_threads_attend(calls: usize, work: impl Fn() + Sync) -> bool {
    let least_kept = AtomicI64::new(i64::MAX);
    let watched = |thread: rayon::ThreadBuilder| {
        least_kept.fetch_min(allocation_counter::measure(|| thread.run()).bytes_current, Ordering::Relaxed);
    };
    ThreadPoolBuilder::new()
        .num_threads(2)
        .build_scoped(watched, |pool| {
            // On a busy machine, the second thread needs time to start, and may miss any one call.
            pool.broadcast(|_| ());
            pool.install(|| (0..calls).for_each(|_| work()));
        })
        .unwrap();
    least_kept.into_inner() > 18_000
}

#[test]
fn small_calls_from_many_threads_share_one_pool_and_keep_their_bits() {
    let (model, x) = (Model::seeded(&Config::new(256, 4), 0).unwrap(), values(0, 256));
    let steps = |engine: &Engine| {
        let mut state = model.new_state().unwrap();
        (0..100).flat_map(|_| model.step(engine, &x, &mut state).unwrap()).collect::<Vec<_>>()
    };
    let [alone, shared] = [1, 3].map(|threads| Engine::builder().threads(threads).build().unwrap());
    let expected = steps(&alone);
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| assert_eq!(steps(&shared), expected)))));
}

#[test]
fn one_sequence_with_one_narrow_head_is_shared_among_threads() {
    let (x, tokens) = (values(0, 20_000 * 16), 20_000);
    let heads = Heads::new(&x, [1, tokens, 1, 16]).unwrap();
    let qkv = Qkv::new(heads, heads, heads).unwrap();
    let [shared, serial] =
        [Engine::builder(), Engine::builder().threads(1)].map(|builder| builder.chunk_size(64).build().unwrap());
    for mode in [Mode::Causal, Mode::Bidirectional] {
        let operator = LinearAttention::new().with_mode(mode);
        let model = Model::seeded(&Config::new(16, 1).with_attention(operator), 0).unwrap();
        assert!((1..100).any(|calls| both_threads_attend(calls, || drop(operator.forward(&shared, &qkv)))));
        assert!(
            (1..100)
                .any(|calls| both_threads_attend(calls, || drop(model.forward(&shared, Batch::new(&x, 1, tokens)))))
        );
        assert!(!both_threads_attend(3, || drop(operator.forward(&serial, &qkv))));
    }
}

#[test]
fn a_pool_that_is_busy_elsewhere_holds_up_no_call() {
    let (model, x) = (Model::seeded(&Config::new(64, 2), 0).unwrap(), values(0, 800 * 64));
    let [alone, shared] = [1, 3].map(|threads| Engine::builder().threads(threads).build().unwrap());
    let (busy, released) = (std::sync::Barrier::new(4), std::sync::Barrier::new(4));
    std::thread::scope(|scope| {
        scope.spawn(|| shared.install(|| rayon::broadcast(|_| [&busy, &released].map(|barrier| barrier.wait()))));
        busy.wait();
        let y = model.forward(&shared, Batch::new(&x, 2, 400));
        released.wait();
        assert_eq!(y.unwrap(), model.forward(&alone, Batch::new(&x, 2, 400)).unwrap());
    });
}

/// Each of the long calls would take several seconds.
#[test]
fn an_interrupted_call_leaves_its_states_as_they_were() {
    let config = r#"{"model_type": "linattn", "format_version": 2, "d_model": 1024, "n_heads": 2,
        "input": {"kind": "embedding", "vocab_size": 2}, "pooling": "mean"}"#;
    let (model, ids) = (Model::seeded(&Config::from_json(config).unwrap(), 0).unwrap(), vec![1; 1 << 19]);
    let (tokens, x) = (1 << 20, values(0, 1 << 14));
    let [keys, narrow] = [x.len(), 16].map(|width| Heads::strided(&x, [1, tokens, 1, width], [0; 3]).unwrap());
    let qkv = Qkv::new(keys, keys, narrow).unwrap();
    for threads in [1, 2] {
        let caller = std::thread::current().id();
        let should_stop = move || std::thread::current().id() == caller;
        let engine = Engine::builder().threads(threads).interrupt(should_stop).build().unwrap();
        let mut states = [(); 2].map(|()| model.new_state().unwrap());
        model.advance_ids(&engine, Batch::new(&ids[..6], 2, 3), &mut states).unwrap();
        let before = model.states_to_bytes(&states).unwrap();
        // The caller's own share ends at once, and it waits for the other thread.
        let outcome = model.advance_ids(&engine, Batch::packed(&ids, &[0, 1, ids.len()]), &mut states);
        assert!(matches!(outcome, Err(Error::Interrupted)));
        assert!(model.states_to_bytes(&states).unwrap() == before);

        let mut sums = [AttentionState::new(1, x.len(), 16).unwrap()];
        assert!(matches!(LinearAttention::new().advance(&engine, &qkv, &mut sums), Err(Error::Interrupted)));
        assert!(sums[0].tokens() == 0 && sums[0].to_array().iter().all(|&sum| sum == 0.0));

        let mut state = vec![1.0; x.len() * 16];
        let outcome = GatedAttention::new().advance(&engine, &qkv, &Gates::new(), &mut state);
        assert!(matches!(outcome, Err(Error::Interrupted)) && state.iter().all(|&value| value == 1.0));
    }
}
