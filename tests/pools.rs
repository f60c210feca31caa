//! Which threads do the work. The global pool starts only once a process, so this is one test.

mod common;

use common::{engine, values};
use linattn::{Batch, Config, Engine, Model};
use rayon::ThreadPoolBuilder;

#[test]
fn tiny_work_and_work_with_a_pool_leave_the_global_pool_alone() {
    let (model, x) = (Model::seeded(&Config::new(64, 2), 0).unwrap(), values(0, 800 * 64));
    let large = |engine: &Engine| model.forward(engine, Batch::new(&x, 2, 400)).unwrap();

    model.forward(&engine(), Batch::new(&x[..20 * 64], 2, 10)).unwrap();
    large(&Engine::builder().threads(1).build().unwrap());
    large(&Engine::builder().threads(2).build().unwrap());
    ThreadPoolBuilder::new().num_threads(3).build().unwrap().install(|| {
        assert_eq!(engine().threads(), 3);
        large(&engine());
    });
    assert!(ThreadPoolBuilder::new().build_global().is_ok(), "something started the global pool");
}
