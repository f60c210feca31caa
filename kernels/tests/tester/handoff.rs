//! Work that is handed between threads.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use linattn_kernels::Board;

fn with_helpers(helpers: usize, work: impl FnOnce(&Board)) {
    let (board, ended) = (Board::default(), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..helpers {
            scope.spawn(|| {
                while !ended.load(SeqCst) {
                    board.help();
                    thread::yield_now();
                }
            });
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&board)));
        ended.store(true, SeqCst);
        outcome.unwrap();
    });
}

/// Nests as deep as there are counters, which is more than the board has slots.
fn count(board: &Board, counters: &mut [u32]) {
    if let [first, rest @ ..] = counters {
        board.join(|| count(board, rest), || *first += 1, thread::yield_now);
    }
}

#[test]
fn each_job_runs_once_with_or_without_helpers() {
    for helpers in [0, 3] {
        let mut counters = [0; 200];
        with_helpers(helpers, |board| (0..50).for_each(|_| count(board, &mut counters)));
        assert_eq!(counters, [50; 200]);
    }
}

#[test]
fn a_panic_on_either_side_waits_for_the_other() {
    for helper_panics in [false, true] {
        with_helpers(1, |board| {
            let (taken, mut finished) = (AtomicBool::new(false), false);
            let own = || {
                while !taken.load(SeqCst) {
                    thread::yield_now();
                }
                assert!(helper_panics);
            };
            let lent = || {
                taken.store(true, SeqCst);
                (0..100).for_each(|_| thread::yield_now());
                finished = true;
                assert!(!helper_panics);
            };
            assert!(catch_unwind(AssertUnwindSafe(|| board.join(own, lent, thread::yield_now))).is_err());
            assert!(finished);
        });
    }
}
