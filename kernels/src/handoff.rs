//! Hands borrowed work to a thread that is already looking for some, without allocating or sleeping.
//!
//! It starts no threads. It is here because lending a closure to another thread needs `unsafe`.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{
            AtomicBool, AtomicPtr,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

/// The most jobs that are on offer at once. Any more stay with their own thread.
const SLOTS: usize = 128;

type Panic = Box<dyn Any + Send>;

struct Job<'a> {
    /// The work, and its panic if it had one. Only the thread that has taken the job locks it.
    work: Mutex<(&'a mut (dyn FnMut() + Send), Option<Panic>)>,
    is_done: AtomicBool,
}

impl Job<'_> {
    fn run(&self) {
        let (work, panic) = &mut *self.work.lock().unwrap_or_else(PoisonError::into_inner);
        *panic = catch_unwind(AssertUnwindSafe(work)).err();
    }
}

/// The jobs that are on offer.
#[derive(Debug)]
pub struct Board {
    // Invariant: a slot is null, or points to a `Job` whose owner is inside `join`. Whoever empties the slot has the
    // job, and the owner does not return before it has the job back or sees `is_done`.
    slots: [AtomicPtr<()>; SLOTS],
}

impl Default for Board {
    fn default() -> Self {
        Self { slots: [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS] }
    }
}

impl Board {
    /// Runs `a`, and then `b` unless another thread has taken it. While that thread is busy, this one takes other jobs
    /// or calls `pause`. A panic in any of them goes on from here, once `b` has ended.
    pub fn join(&self, a: impl FnOnce(), b: impl FnOnce() + Send, pause: fn()) {
        let mut b = Some(b);
        let mut b = || b.take().into_iter().for_each(|b| b());
        let job = Job { work: Mutex::new((&mut b, None)), is_done: AtomicBool::new(false) };
        let (offer, empty) = (ptr::from_ref(&job).cast::<()>().cast_mut(), ptr::null_mut());
        let slot = self
            .slots
            .iter()
            .find(|slot| slot.load(Relaxed).is_null() && slot.compare_exchange(empty, offer, Release, Relaxed).is_ok());

        let mut own_panic = catch_unwind(AssertUnwindSafe(a)).err();
        if slot.is_none_or(|slot| slot.compare_exchange(offer, empty, Relaxed, Relaxed).is_ok()) {
            job.run();
        } else {
            while !job.is_done.load(Acquire) {
                if !self.help() {
                    own_panic = own_panic.or(catch_unwind(pause).err());
                }
            }
        }
        if let Some(panic) = own_panic.or(job.work.into_inner().unwrap_or_else(PoisonError::into_inner).1) {
            resume_unwind(panic);
        }
    }

    /// Runs one job, if any is on offer, and returns whether it did. It never panics.
    pub fn help(&self) -> bool {
        let offered = self.slots.iter().filter(|slot| !slot.load(Relaxed).is_null());
        let Some(job) = offered.map(|slot| slot.swap(ptr::null_mut(), Acquire)).find(|job| !job.is_null()) else {
            return false;
        };
        let job = job.cast::<Job<'_>>();
        // SAFETY: by the invariant, the job and all that it borrows live until `is_done` is set, and its closure is
        // `Send`. That store is the last use of the job.
        unsafe {
            (*job).run();
            (*job).is_done.store(true, Release);
        }
        true
    }
}
