//! How work reaches other threads. There is no other way.
//!
//! The thread that makes a call leads it, from start to end. It runs each parallel loop by putting the loop's tasks on
//! its team's board, and claiming them from a counter. The other *members* are threads of a rayon pool, which watch
//! the board and claim from the same counter. So a slow core takes fewer tasks.
//!
//! The leader waits only for tasks that have been begun, and never for a member to arrive. A member that the system
//! keeps from running therefore costs no more than its share, however busy the machine or however many the threads.
//!
//! Rayon puts an idle thread to sleep within microseconds, and waking it takes as long as one loop of a decoding step.
//! So members keep watching between loops, and between the steps of a stream. After [`PATIENCE`] without work they
//! return to their pool, and an idle program uses no CPU.

use std::{
    hint, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use linattn_kernels::Board;
use rayon::ThreadPool;

/// How long a thread looks for work before it sleeps.
const PATIENCE: Duration = Duration::from_micros(300);

/// How long a member looks before it lets others have its core. The loops of a step follow each other sooner.
const EAGER: Duration = Duration::from_micros(20);

/// How long a leader sleeps at a time, once it has waited for [`PATIENCE`].
const NAP: Duration = Duration::from_micros(20);

#[derive(Debug)]
pub(super) struct Team {
    roster: Arc<Roster>,
    /// For leaders outside the pool: a thread that sleeps until it is told to fetch members. Spawning them allocates,
    /// which a decoding step must not do. A leader inside the pool has its neighbour do that.
    recruiter: Option<Thread>,
}

#[derive(Debug, Default)]
struct Roster {
    board: Board,
    /// Those that watch the board, or are on their way to it.
    members: AtomicUsize,
    /// How many have been asked for since the last recruiting.
    wanted: AtomicUsize,
    is_disbanded: AtomicBool,
}

impl Team {
    /// For leaders outside `pool`. Without one, the members come from rayon's global pool.
    pub fn outside(pool: Option<Arc<ThreadPool>>) -> io::Result<Self> {
        let roster = Arc::<Roster>::default();
        let own = roster.clone();
        let recruiter = thread::Builder::new().name("linattn-recruiter".into()).spawn(move || {
            while !own.is_disbanded.load(Relaxed) {
                own.recruit(pool.as_deref());
                thread::park();
            }
        })?;
        Ok(Self { roster, recruiter: Some(recruiter.thread().clone()) })
    }

    /// For one leader that is a thread of a pool. The members come from the same pool.
    pub fn inside() -> Self {
        Self { roster: Arc::default(), recruiter: None }
    }

    /// Calls `run` once on each of `tasks`, on this thread and up to `members` others, and returns when all have ended.
    ///
    /// A task may have loops of its own; `depth` counts those around this one. `waiting` is called during a long wait.
    pub fn for_each<T: Send>(
        &self,
        members: usize,
        depth: usize,
        tasks: &mut [T],
        run: &(dyn Fn(&mut T) + Sync),
        waiting: &(dyn Fn() + Sync),
    ) {
        let board = &self.roster.board;
        self.with_members(members, &mut || {
            let mut idle_since = None;
            board.for_each(depth, tasks, run, &mut || {
                // Only inner loops, since any other's task may be far longer than what is left of this one.
                if board.help(depth + 1) {
                    idle_since = None;
                } else if idle_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                    // Yielding here could hand a whole time slice to another program, at every loop.
                    hint::spin_loop();
                } else {
                    // The member that is awaited may need this core.
                    thread::sleep(NAP);
                    waiting();
                }
            });
        });
    }

    /// Runs `lead` at once, while any missing members are fetched.
    fn with_members(&self, members: usize, lead: &mut (dyn FnMut() + Send)) {
        if self.roster.members.load(Relaxed) >= members {
            return lead();
        }
        self.roster.wanted.fetch_max(members, Relaxed);
        if let Some(recruiter) = &self.recruiter {
            recruiter.unpark();
            lead();
        } else {
            rayon::join_context(|_| lead(), |neighbour| neighbour.migrated().then(|| self.roster.recruit(None)));
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.roster.is_disbanded.store(true, Relaxed);
        self.recruiter.iter().for_each(Thread::unpark);
    }
}

impl Roster {
    /// Spawns the missing members in `pool`, or else in the pool that rayon picks for this thread.
    fn recruit(self: &Arc<Self>, pool: Option<&ThreadPool>) {
        for _ in self.members.load(Relaxed)..self.wanted.swap(0, Relaxed) {
            self.members.fetch_add(1, Relaxed);
            let roster = self.clone();
            match pool {
                Some(pool) => pool.spawn(move || roster.serve()),
                None => rayon::spawn(move || roster.serve()),
            }
        }
    }

    /// What a member does.
    fn serve(&self) {
        let mut idle_since = Instant::now();
        loop {
            if self.board.help(0) {
                idle_since = Instant::now();
            } else if idle_since.elapsed() < EAGER {
                hint::spin_loop();
            } else if idle_since.elapsed() < PATIENCE {
                // The pool may have other work, and with more threads than cores the leader may need this core.
                rayon::yield_now();
                thread::yield_now();
            } else {
                break;
            }
        }
        self.members.fetch_sub(1, Relaxed);
    }
}
