//! What calls allocate on the calling thread.

mod common;

use allocation_counter::measure;
use common::{engine, values};
use linattn::{Batch, BlockConfig, Config, Engine, Heads, LinearAttention, MlpKind, Mode, Model, Qkv};

fn stack(width: usize, mode: Mode) -> Model {
    let config = Config::new(width, 2).with_attention(LinearAttention::new().with_mode(mode));
    Model::seeded(&config.with_blocks(2, BlockConfig::default().with_mlp(MlpKind::SwiGlu, 24)), 0).unwrap()
}

#[test]
fn a_warm_step_allocates_nothing() {
    // Past the start of compensation; and large enough that a batch would go to the pool.
    for (width, steps) in [(8, 2100), (320, 70)] {
        for engine in [engine(), Engine::builder().threads(2).build().unwrap()] {
            let (model, x, mut y) = (stack(width, Mode::Causal), values(0, width), vec![0.0; width]);
            let mut state = model.new_state().unwrap();
            let mut step = || model.step_into(&engine, &x, &mut state, &mut y).unwrap();
            step();
            assert_eq!(measure(|| (0..steps).for_each(|_| step())).count_total, 0);
        }
    }
}

/// The most that `work` holds at once, on a thread with no scratch memory yet.
fn peak_bytes(work: impl FnOnce(&Engine) + Send) -> u64 {
    let engine = Engine::builder().threads(1).build().unwrap();
    std::thread::scope(|scope| scope.spawn(|| measure(|| work(&engine)).bytes_max).join().unwrap())
}

#[test]
fn scratch_does_not_grow_with_the_sequence() {
    for mode in [Mode::Causal, Mode::Bidirectional] {
        let peaks = [384, 9600].map(|tokens| {
            let (model, x, mut y) = (stack(8, mode), values(0, tokens * 8), vec![0.0; tokens * 8]);
            let heads = Heads::new(&x, [1, tokens, 2, 4]).unwrap();
            let (operator, qkv) = (LinearAttention::new().with_mode(mode), Qkv::new(heads, heads, heads).unwrap());
            [
                peak_bytes(|engine| model.forward_into(engine, Batch::new(&x, 1, tokens), &mut y).unwrap()),
                peak_bytes(|engine| operator.forward_into(engine, &qkv, &mut y).unwrap()),
            ]
        });
        assert!(peaks[0].iter().all(|&bytes| bytes > 0));
        assert_eq!(peaks[0], peaks[1]);
    }
}
