//! Shares a small call between its caller and a pool's threads.
//!
//! Entering a pool puts the caller to sleep, and waking a thread takes 30 to 50 µs. So the caller of a small call
//! starts on it at once, and offers parts of it on a board. Workers of the pool watch that board for a moment after
//! each job, and are still awake for the next call of a decoding loop. No caller waits for a job that nobody has taken.

use std::{
    cell::Cell,
    hint,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::Instant,
};

use linattn_kernels::Board;
use rayon::ThreadPool;

use super::spin::PATIENCE;

thread_local! {
    /// The team whose work this thread is doing.
    static CURRENT: Cell<Option<Arc<Shared>>> = const { Cell::new(None) };
}

#[derive(Debug, Default)]
pub(super) struct Team(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    board: Board,
    /// Without one, rayon's global pool.
    pool: Option<Weak<ThreadPool>>,
    /// The workers that watch the board or are on their way to it, and how many the latest call can use.
    watchers: AtomicUsize,
    wanted: AtomicUsize,
    /// A thread that only wakes workers. That allocates, which a decoding step must not do.
    waker: OnceLock<Option<Thread>>,
    is_closed: AtomicBool,
}

impl Team {
    pub fn of(pool: &Arc<ThreadPool>) -> Self {
        Self(Arc::new(Shared { pool: Some(Arc::downgrade(pool)), ..Shared::default() }))
    }

    /// Runs `work`, whose calls of [`join`] may use `threads` threads.
    pub fn lead<T>(&self, threads: usize, work: impl FnOnce() -> T) -> T {
        if self.0.wanted.load(Relaxed) != threads - 1 {
            self.0.wanted.store(threads - 1, Relaxed);
        }
        as_member(&self.0, work)
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
        self.0.waker.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

fn as_member<T>(team: &Arc<Shared>, work: impl FnOnce() -> T) -> T {
    let outer = CURRENT.replace(Some(team.clone()));
    let result = work();
    CURRENT.set(outer);
    result
}

/// Runs both, at once if a worker of the current team is free.
pub(super) fn join(a: impl FnOnce(), b: impl FnOnce() + Send) {
    let team = CURRENT.take().expect("only members of a team join through it");
    CURRENT.set(Some(team.clone()));
    if team.watchers.load(Relaxed) < team.wanted.load(Relaxed) {
        // If the system refuses a thread, the caller works alone.
        let start = || {
            let team = team.clone();
            let waker = thread::Builder::new().name("linattn-waker".into()).spawn(move || wake_workers(&team));
            waker.ok().map(|waker| waker.thread().clone())
        };
        team.waker.get_or_init(start).iter().for_each(Thread::unpark);
    }
    team.board.join(a, b, pause);
}

fn wake_workers(team: &Arc<Shared>) {
    while !team.is_closed.load(Relaxed) {
        for _ in team.watchers.load(Relaxed)..team.wanted.load(Relaxed) {
            team.watchers.fetch_add(1, Relaxed);
            spawn_watcher(team);
        }
        thread::park();
    }
}

fn spawn_watcher(team: &Arc<Shared>) {
    let own = team.clone();
    let watch = move || {
        as_member(&own, || watch(&own.board));
        own.watchers.fetch_sub(1, Relaxed);
    };
    match team.pool.as_ref().map(Weak::upgrade) {
        Some(Some(pool)) => pool.spawn(watch),
        // The engine is gone.
        Some(None) => {}
        None => rayon::spawn(watch),
    }
}

fn watch(board: &Board) {
    let mut last_job = Instant::now();
    while last_job.elapsed() < PATIENCE {
        if board.help() {
            last_job = Instant::now();
        } else {
            pause();
            // The pool may have larger work too.
            rayon::yield_now();
        }
    }
}

fn pause() {
    thread_local! {
        static PAUSES: Cell<u32> = const { Cell::new(0) };
    }
    // With more threads than cores, the one that is awaited may need this core.
    const SPINS_PER_YIELD: u32 = 32;
    PAUSES.set((PAUSES.get() + 1) % SPINS_PER_YIELD);
    if PAUSES.get() == 0 { thread::yield_now() } else { hint::spin_loop() }
}
