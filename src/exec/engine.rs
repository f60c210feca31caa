use std::{
    borrow::Cow,
    cell::OnceCell,
    env,
    ffi::OsString,
    fmt::Display,
    io,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, LazyLock},
};

use linattn_kernels::{Kernels, MatrixUnit};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{
    Precision, Sizes, Tuning, TuningKey,
    cpu::{LOGICAL_CPUS, PHYSICAL_CORES},
    interrupt::{Interrupt, Question},
    loops::{Context, Exec, Executor},
    team::Team,
};
use crate::{Backend, Error, Result, limits};

/// The work of a call, about 5 µs, that repays having one more thread in it.
const FLOPS_PER_THREAD: usize = 500_000;

/// A call with less work, about 0.1 s on one core, is never interrupted.
const MIN_INTERRUPTED_FLOPS: usize = 10_000_000_000;

/// A back end, threads and tuning values. It is cheap to clone, and many threads may share one.
///
/// Output bits depend on the back end, the chunk size and the crossover, and on nothing else here.
#[derive(Clone, Debug)]
pub struct Engine {
    pub(crate) kernels: Kernels,
    sizes: Sizes,
    threads: Threads,
    /// The sizes for the models and operators that a tuning file names.
    tuned: Arc<[(TuningKey, Sizes)]>,
    interrupt: Option<Question>,
}

// An engine never changes, and a rayon pool outlives a panic in its work.
impl UnwindSafe for Engine {}
impl RefUnwindSafe for Engine {}

#[derive(Clone, Debug)]
enum Threads {
    /// The rayon pool that the caller is in, or else the global one.
    Ambient,
    Caller,
    Own(Arc<ThreadPool>, Arc<Team>),
    #[cfg(feature = "cli")]
    Simulated(super::estimate::Machine),
}

/// Settings for an [`Engine`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    backend: Option<Backend>,
    threads: Option<usize>,
    chunk_size: Option<usize>,
    block_size: Option<usize>,
    crossover: Option<usize>,
    tuning: Option<Tuning>,
    interrupt: Option<Question>,
}

impl EngineBuilder {
    /// Forces a back end. The default is `LINATTN_BACKEND` if set, or else the CPU's fastest.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Gives the engine its own pool. The thread that makes a call is one of the `threads` that work on it.
    ///
    /// The default is the rayon pool that each call comes from, or else rayon's global pool. Unless you have sized
    /// that, [`Engine::default_threads`] of its threads are used.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Tokens per chunk of causal attention. With 1, it runs as the plain recurrence.
    pub fn chunk_size(self, tokens: usize) -> Self {
        Self { chunk_size: Some(tokens), ..self }
    }

    /// Tokens that a thread takes through a model together, while they are in its cache.
    pub fn block_size(self, tokens: usize) -> Self {
        Self { block_size: Some(tokens), ..self }
    }

    /// The fewest tokens for which gated attention takes the chunked form, not the recurrence.
    pub fn crossover(self, tokens: usize) -> Self {
        Self { crossover: Some(tokens), ..self }
    }

    /// Takes the sizes that are not set here from a tuning file, not from the CPU's cache sizes. A model or an
    /// operator gets the entry that was tuned for it, if there is one.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// Lets long calls be stopped. They ask `should_stop` on the calling thread, about every 50 ms. Once it says yes,
    /// the call fails with [`Error::Interrupted`]. Its states are then as they were, but its output is part-written.
    ///
    /// A call that gives each of its streams only a few tokens is not stopped, since keeping their states would slow it.
    /// The program must be built with `panic = "unwind"`, which is the default.
    pub fn interrupt(self, should_stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Some(Question(Arc::new(should_stop))), ..self }
    }

    /// Makes the engine. Fails if the CPU lacks the back end, the tuning file has no entry for the
    /// two, or a size is 0 or past its limit.
    pub fn build(self) -> Result<Engine> {
        let kernels = match (self.backend, env::var_os("LINATTN_BACKEND")) {
            (Some(backend), _) => kernels_named(backend.name())?,
            (None, Some(name)) if !name.is_empty() => kernels_named(&name.to_string_lossy())?,
            (None, _) => Kernels::best(),
        };
        let kernels = with_asked_unit(kernels, env::var_os("LINATTN_AMX").unwrap_or_default())?;
        let overridden = |base: Sizes| Sizes {
            chunk_size: self.chunk_size.unwrap_or(base.chunk_size),
            block_size: self.block_size.unwrap_or(base.block_size),
            crossover: self.crossover.unwrap_or(base.crossover),
        };
        let entries = self.tuning.as_ref().map_or(Ok(Vec::new()), |tuning| tuning.entries(kernels.backend()))?;
        // An entry of the first format has no key, and serves for all work.
        let for_all = entries.iter().find(|(key, _)| key.is_none());
        let sizes = overridden(for_all.map_or_else(Sizes::for_this_cpu, |&(_, sizes)| sizes));
        sizes.check()?;
        let tuned = entries.into_iter().filter_map(|(key, sizes)| Some((key?, overridden(sizes)))).collect();
        let threads = match self.threads {
            // Rayon would panic once the system refused another thread.
            None => Engine::default_threads().map(|_| Threads::Ambient)?,
            Some(1) => Threads::Caller,
            Some(threads) => {
                limits::positive("the thread count", threads, limits::MAX_THREADS)?;
                let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|i| format!("linattn-{i}"));
                let refused = |error: &dyn Display| {
                    io::Error::other(format!("cannot start the threads, so ask for fewer: {error}"))
                };
                let pool = Arc::new(pool.build().map_err(|error| refused(&error))?);
                Threads::Own(pool.clone(), Team::outside(Some(pool)).map_err(|error| refused(&error))?.into())
            }
        };
        Ok(Engine { kernels, sizes, threads, tuned, interrupt: self.interrupt })
    }
}

fn kernels_named(name: &str) -> Result<Kernels> {
    Backend::from_name(name).and_then(Kernels::new).ok_or_else(|| Error::Backend { name: name.into() })
}

/// AMX is used only on request, because it has so far been tested only through a stand-in.
fn with_asked_unit(kernels: Kernels, asked: OsString) -> Result<Kernels> {
    match asked.to_str() {
        Some("" | "0") => Ok(kernels),
        Some("1") => kernels.with_matrix_unit(MatrixUnit::Amx).ok_or_else(|| {
            Error::invalid("LINATTN_AMX is 1, but that needs a CPU with AMX, Linux 5.16 or later, and an x86 back end")
        }),
        _ => Err(Error::invalid(format!("LINATTN_AMX must be 0 or 1, but is {asked:?}"))),
    }
}

impl Engine {
    /// An engine with the default settings. Fails if `LINATTN_BACKEND` names none that the CPU has.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the default settings.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// `RAYON_NUM_THREADS` if that is set, and otherwise the number of physical cores that the process may use. Two
    /// threads on one core would share its arithmetic units, and hold up the others. Fails if the variable is past
    /// [its limit](limits::MAX_THREADS).
    pub fn default_threads() -> Result<usize> {
        let threads = asked_threads().unwrap_or(limits::MAX_THREADS.min(*PHYSICAL_CORES));
        limits::at_most("RAYON_NUM_THREADS", threads as u64, limits::MAX_THREADS as u64).map(|()| threads)
    }

    /// The back end in use.
    pub fn backend(&self) -> Backend {
        self.kernels.backend()
    }

    /// The instructions that multiply rounded inputs by quantised weights.
    #[cfg(feature = "cli")]
    pub(crate) fn dot_product(&self) -> &'static str {
        self.kernels.matrix_unit().map_or(self.kernels.dot_product().name(), |_| "amx")
    }

    /// The most threads that a call from here would use.
    pub fn threads(&self) -> usize {
        static GLOBAL: LazyLock<usize> = LazyLock::new(|| match rayon::current_num_threads() {
            threads if threads == *LOGICAL_CPUS && asked_threads().is_none() => *PHYSICAL_CORES,
            threads => threads,
        });
        match &self.threads {
            Threads::Ambient if is_in_a_pool() => rayon::current_num_threads(),
            Threads::Ambient => *GLOBAL,
            Threads::Caller => 1,
            Threads::Own(pool, _) => pool.current_num_threads(),
            #[cfg(feature = "cli")]
            Threads::Simulated(machine) => machine.threads,
        }
    }

    /// See [`EngineBuilder::chunk_size`].
    pub fn chunk_size(&self) -> usize {
        self.sizes.chunk_size
    }

    /// See [`EngineBuilder::block_size`].
    pub fn block_size(&self) -> usize {
        self.sizes.block_size
    }

    /// See [`EngineBuilder::crossover`].
    pub fn crossover(&self) -> usize {
        self.sizes.crossover
    }

    /// The same back end and threads, with these sizes for all work.
    pub(crate) fn with_sizes(&self, sizes: Sizes) -> Self {
        Self { sizes, tuned: Arc::default(), ..self.clone() }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// With the sizes that were tuned for this kind of work, if any were.
    pub(crate) fn tuned_for(&self, key: TuningKey) -> Cow<'_, Self> {
        let entry = self.tuned.iter().find(|(own, _)| *own == key);
        entry.map_or(Cow::Borrowed(self), |&(_, sizes)| Cow::Owned(self.with_sizes(sizes)))
    }

    /// An engine that divides work for that machine, and runs it on the caller's thread.
    #[cfg(feature = "cli")]
    pub(crate) fn simulating(&self, machine: super::estimate::Machine) -> Self {
        Self { threads: Threads::Simulated(machine), ..self.clone() }
    }

    /// Runs `work` on a thread of the engine's pool, so that any use of rayon in it has the engine's threads.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.threads {
            Threads::Ambient => rayon::scope(|_| work()),
            Threads::Own(pool, _) => pool.install(work),
            _ => work(),
        }
    }

    /// Runs about `flops` of work, on the calling thread and as many others as it is worth.
    pub(crate) fn run<T>(&self, flops: usize, work: impl FnOnce(Exec) -> T) -> T {
        self.enter(flops, None, work)
    }

    /// Whether a call of `flops` should be interruptible, though that means copying `state_floats` first.
    pub(crate) fn may_interrupt(&self, flops: usize, state_floats: usize) -> bool {
        // The copy then adds a few percent at most.
        const FLOPS_PER_COPIED_FLOAT: usize = 4000;
        self.interrupt.is_some()
            && flops >= state_floats.saturating_mul(FLOPS_PER_COPIED_FLOAT).max(MIN_INTERRUPTED_FLOPS)
    }

    /// [`run`](Self::run), which fails if it `may_interrupt` and is told to stop. The caller then restores its states.
    pub(crate) fn try_run<T>(&self, flops: usize, may_interrupt: bool, work: impl FnOnce(Exec) -> T) -> Result<T> {
        let interrupt = self.interrupt.as_ref().filter(|_| may_interrupt).map(Interrupt::new);
        let run = || self.enter(flops, interrupt.as_ref(), work);
        match &interrupt {
            Some(interrupt) => interrupt.catch(run).ok_or(Error::Interrupted),
            None => Ok(run()),
        }
    }

    fn enter<T>(&self, flops: usize, interrupt: Option<&Interrupt<'_>>, work: impl FnOnce(Exec) -> T) -> T {
        // If the system refuses its recruiter, callers work alone.
        static GLOBAL_TEAM: LazyLock<Option<Team>> = LazyLock::new(|| Team::outside(None).ok());
        thread_local!(static POOL_TEAM: Arc<Team> = Team::inside().into());

        // Small work does not even ask for the size of the global pool, which would start it.
        let threads = match flops / FLOPS_PER_THREAD {
            0 | 1 => 1,
            most => most.min(self.threads()),
        };
        let (of, pool_team) = (|team| Executor::Team { team, members: threads - 1 }, OnceCell::new());
        let executor = match &self.threads {
            _ if threads == 1 => Executor::Caller,
            Threads::Ambient if is_in_a_pool() => of(&**pool_team.get_or_init(|| POOL_TEAM.with(Arc::clone))),
            Threads::Ambient => GLOBAL_TEAM.as_ref().map_or(Executor::Caller, of),
            Threads::Caller => Executor::Caller,
            Threads::Own(_, team) => of(team),
            #[cfg(feature = "cli")]
            Threads::Simulated(machine) => Executor::Simulated(*machine),
        };
        let (Sizes { chunk_size, block_size, crossover }, context) = (self.sizes, &Context { executor, interrupt });
        let (kernels, precision) = (self.kernels, Precision::Exact);
        work(Exec { kernels, chunk_size, block_size, crossover, precision, threads, depth: 0, context })
    }
}

fn is_in_a_pool() -> bool {
    rayon::current_thread_index().is_some()
}

/// As rayon reads the variable.
fn asked_threads() -> Option<usize> {
    env::var("RAYON_NUM_THREADS").ok()?.parse().ok().filter(|&threads| threads > 0)
}
