//! The prompt cache, with every kind of state.

use linattn::text::{Batcher, Sampling};

use crate::{
    checkpoint::{all_models, ids},
    common::{
        drafts::{run_all, with_words},
        engine,
    },
};

#[test]
fn a_cached_beginning_changes_no_bit_in_any_architecture() {
    for model in all_models().map(with_words) {
        let mut batcher = Batcher::new(&model, &engine()).with_cache(1 << 24);
        let [fresh, cached] = [(); 2].map(|()| {
            let sampling = Sampling::new().with_seed(1).with_max_tokens(4).with_logprobs(2);
            batcher.submit(&ids(1, 40).into(), &sampling).unwrap();
            run_all(&mut batcher).0.remove(0)
        });
        assert_eq!([fresh.cached_tokens, cached.cached_tokens], [0, 32]);
        assert_eq!((fresh.ids, fresh.logprobs), (cached.ids, cached.logprobs));
    }
}
