//! Loops that are offered to other threads.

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
                    board.help(0);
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
fn count(board: &Board, depth: usize, counters: &mut [u32]) {
    match counters {
        [only] => *only += 1,
        _ => {
            let mut parts: [_; 2] = counters.split_at_mut(1).into();
            board.for_each(depth, &mut parts, |part| count(board, depth + 1, part), &mut || _ = board.help(depth + 1));
        }
    }
}

#[test]
fn each_task_runs_once_with_or_without_helpers() {
    for helpers in [0, 3] {
        let mut counters = [0; 100];
        with_helpers(helpers, |board| {
            for _ in 0..50 {
                count(board, 0, &mut counters);
                board.for_each(0, &mut counters, |counter| *counter += 1, &mut thread::yield_now);
                board.for_each(0, &mut counters[..0], |counter| *counter += 1, &mut thread::yield_now);
            }
        });
        assert_eq!(counters, [100; 100]);
    }
}

#[test]
fn a_panic_on_either_side_waits_for_the_other() {
    for helper_panics in [false, true] {
        with_helpers(1, |board| {
            let [taken, finished] = [const { AtomicBool::new(false) }; 2];
            let run = |is_lent: &mut bool| {
                if *is_lent {
                    taken.store(true, SeqCst);
                    (0..100).for_each(|_| thread::yield_now());
                    finished.store(true, SeqCst);
                }
                while !taken.load(SeqCst) {
                    thread::yield_now();
                }
                assert_ne!(*is_lent, helper_panics);
            };
            let both = || board.for_each(0, &mut [false, true], run, &mut thread::yield_now);
            assert!(catch_unwind(AssertUnwindSafe(both)).is_err());
            assert!(finished.load(SeqCst));
        });
    }
}
