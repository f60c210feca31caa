//! Offers a parallel loop to threads that are already looking for work, without allocating or sleeping.
//!
//! It starts no threads, and has no rule for waiting. It is here because lending borrowed work needs `unsafe`.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{
            AtomicPtr, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

/// The most loops that are on offer at once. Any more stay with their own thread.
const SLOTS: usize = 64;

/// The parts of a slot's state: it has an owner; its loop may have tasks left; and the count of helpers inside.
const OWNED: usize = 1;
const OPEN: usize = 2;
const HELPER: usize = 4;

/// Invariant: from the setting of `OPEN` until the owner has seen it clear with no helper inside, `offer` points to a
/// live [`Loop`]. A helper reads `offer` only if `OPEN` was set when it counted itself in.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Slot {
    state: AtomicUsize,
    offer: AtomicPtr<()>,
    depth: AtomicUsize,
}

#[repr(align(128))]
struct Loop<'a> {
    /// The first task that nobody has claimed.
    next: AtomicUsize,
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Loop<'_> {
    fn claim(&self) -> usize {
        self.next.fetch_add(1, Relaxed)
    }

    /// Runs `task`, and then those that it can claim. A panic gives up the rest of the loop.
    fn work_from(&self, mut task: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while task < self.tasks {
                (self.run)(task);
                task = self.claim();
            }
        }));
        if let Err(panic) = outcome {
            self.next.fetch_max(self.tasks, Relaxed);
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
        }
    }
}

/// The loops that are on offer.
#[derive(Debug)]
pub struct Board {
    slots: [Slot; SLOTS],
    /// No later slot has ever been used.
    used: AtomicUsize,
}

impl Default for Board {
    fn default() -> Self {
        Self { slots: std::array::from_fn(|_| Slot::default()), used: AtomicUsize::new(0) }
    }
}

impl Board {
    /// Calls `run` once on each of `tasks`, here or on a thread that [helps](Self::help). It waits only for tasks that
    /// another thread has begun, and calls `wait` until those end. A panic goes on from here after that.
    ///
    /// `depth` is the number of loops that this one is inside.
    pub fn for_each<T: Send>(
        &self,
        depth: usize,
        tasks: &mut [T],
        run: impl Fn(&mut T) + Sync,
        wait: &mut dyn FnMut(),
    ) {
        let first = AtomicPtr::new(tasks.as_mut_ptr());
        // SAFETY: `run_loop` gives each index below the length to one call at most, and `tasks` is borrowed until all
        // those calls have ended.
        self.run_loop(depth, tasks.len(), &|task| run(unsafe { &mut *first.load(Relaxed).add(task) }), wait);
    }

    fn run_loop(&self, depth: usize, tasks: usize, run: &(dyn Fn(usize) + Sync), wait: &mut dyn FnMut()) {
        // The first task is always the owner's, so that its data can stay in one core's cache from loop to loop.
        let offer = Loop { next: AtomicUsize::new(1), tasks, run, panic: Mutex::new(None) };
        let slot = self.slots.iter().position(|slot| slot.state.fetch_or(OWNED, Acquire) & OWNED == 0).map(|index| {
            if self.used.load(Relaxed) <= index {
                self.used.fetch_max(index + 1, Relaxed);
            }
            let slot = &self.slots[index];
            slot.offer.store(ptr::from_ref(&offer).cast_mut().cast(), Relaxed);
            slot.depth.store(depth, Relaxed);
            slot.state.fetch_or(OPEN, Release);
            slot
        });
        offer.work_from(0);
        let mut own_panic = None;
        if let Some(slot) = slot {
            slot.state.fetch_and(!OPEN, Relaxed);
            while slot.state.load(Acquire) >= HELPER {
                own_panic = own_panic.or(catch_unwind(AssertUnwindSafe(&mut *wait)).err());
            }
            slot.state.fetch_and(!OWNED, Release);
        }
        if let Some(panic) = offer.panic.into_inner().unwrap_or_else(PoisonError::into_inner).or(own_panic) {
            resume_unwind(panic);
        }
    }

    /// Works on one loop of at least this `depth` until its tasks are all claimed. Returns whether any was on offer.
    /// It never panics.
    pub fn help(&self, depth: usize) -> bool {
        let is_wanted = |slot: &&Slot| slot.state.load(Relaxed) & OPEN != 0 && slot.depth.load(Relaxed) >= depth;
        let Some(slot) = self.slots[..self.used.load(Relaxed)].iter().find(is_wanted) else { return false };
        if slot.state.fetch_add(HELPER, Acquire) & OPEN != 0 {
            // SAFETY: by the invariant, the loop and all that it borrows live until this helper counts itself out.
            let offer = unsafe { &*slot.offer.load(Relaxed).cast::<Loop<'_>>() };
            offer.work_from(offer.claim());
            slot.state.fetch_and(!OPEN, Relaxed);
        }
        slot.state.fetch_sub(HELPER, Release);
        true
    }
}
