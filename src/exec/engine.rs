use std::{
    borrow::Cow,
    env, io,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, LazyLock},
};

use linattn_kernels::Kernels;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Exec, Forks, MIN_AWAKE_TASK_FLOPS, Sizes, Tuning, TuningKey, team::Team};
use crate::{Backend, Error, Result, limits};

/// Less work than this, about 2 ms, stays with its caller and a [`Team`]. For more, entering the pool costs little.
const MIN_POOL_FLOPS: usize = 200_000_000;

static GLOBAL_TEAM: LazyLock<Team> = LazyLock::new(Team::default);

/// A back end, threads and tuning values. It is cheap to clone, and many threads may share one.
///
/// Output bits depend on the back end, the chunk size and the crossover, and on nothing else here.
#[derive(Clone, Debug)]
pub struct Engine {
    serial: Exec,
    threads: Threads,
    /// The sizes for the models and operators that a tuning file names.
    tuned: Arc<[(TuningKey, Sizes)]>,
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
    Simulated(usize),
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
}

impl EngineBuilder {
    /// Forces a back end. The default is `LINATTN_BACKEND` if set, or else the CPU's fastest.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Gives the engine its own pool or, with 1, keeps all work on the calling thread.
    ///
    /// The default is the rayon pool that each call comes from, or else rayon's global pool.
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
    /// operator gets the entry that was tuned for it, or else the newest.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// Makes the engine. Fails if the CPU lacks the back end, the tuning file has no entry for the
    /// two, or a size is 0 or past its limit.
    pub fn build(self) -> Result<Engine> {
        let kernels = match (self.backend, env::var_os("LINATTN_BACKEND")) {
            (Some(backend), _) => kernels_named(backend.name())?,
            (None, Some(name)) if !name.is_empty() => kernels_named(&name.to_string_lossy())?,
            (None, _) => Kernels::best(),
        };
        let overridden = |base: Sizes| Sizes {
            chunk_size: self.chunk_size.unwrap_or(base.chunk_size),
            block_size: self.block_size.unwrap_or(base.block_size),
            crossover: self.crossover.unwrap_or(base.crossover),
        };
        let entries = self.tuning.as_ref().map_or(Ok(Vec::new()), |tuning| tuning.entries(kernels.backend()))?;
        let sizes = overridden(entries.first().map_or_else(Sizes::for_this_cpu, |&(_, sizes)| sizes));
        sizes.check()?;
        let tuned = entries.into_iter().filter_map(|(key, sizes)| Some((key?, overridden(sizes)))).collect();
        let threads = match self.threads {
            None => {
                // Rayon would panic once the system refused another thread.
                let asked = env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
                limits::at_most("RAYON_NUM_THREADS", asked.unwrap_or(0), limits::MAX_THREADS as u64)?;
                Threads::Ambient
            }
            Some(1) => Threads::Caller,
            Some(threads) => {
                limits::positive("the thread count", threads, limits::MAX_THREADS)?;
                let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|i| format!("linattn-{i}"));
                let pool = Arc::new(pool.build().map_err(io::Error::other)?);
                Threads::Own(pool.clone(), Team::of(&pool).into())
            }
        };
        Ok(Engine { serial: Exec::serial(kernels, sizes), threads, tuned })
    }
}

fn kernels_named(name: &str) -> Result<Kernels> {
    Backend::from_name(name).and_then(Kernels::new).ok_or_else(|| Error::Backend { name: name.into() })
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

    /// The back end in use.
    pub fn backend(&self) -> Backend {
        self.serial.kernels.backend()
    }

    /// The most threads that a call from here would use.
    pub fn threads(&self) -> usize {
        match &self.threads {
            Threads::Ambient => rayon::current_num_threads(),
            Threads::Caller => 1,
            Threads::Own(pool, _) => pool.current_num_threads(),
            #[cfg(feature = "cli")]
            Threads::Simulated(threads) => *threads,
        }
    }

    /// See [`EngineBuilder::chunk_size`].
    pub fn chunk_size(&self) -> usize {
        self.serial.chunk_size
    }

    /// See [`EngineBuilder::block_size`].
    pub fn block_size(&self) -> usize {
        self.serial.block_size
    }

    /// See [`EngineBuilder::crossover`].
    pub fn crossover(&self) -> usize {
        self.serial.crossover
    }

    /// The same back end and threads, with these sizes for all work.
    pub(crate) fn with_sizes(&self, sizes: Sizes) -> Self {
        Self { serial: Exec::serial(self.serial.kernels, sizes), threads: self.threads.clone(), tuned: Arc::default() }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn sizes(&self) -> Sizes {
        Sizes { chunk_size: self.chunk_size(), block_size: self.block_size(), crossover: self.crossover() }
    }

    /// With the sizes that were tuned for this kind of work, if any were.
    pub(crate) fn tuned_for(&self, key: TuningKey) -> Cow<'_, Self> {
        let entry = self.tuned.iter().find(|(own, _)| *own == key);
        entry.map_or(Cow::Borrowed(self), |&(_, sizes)| Cow::Owned(self.with_sizes(sizes)))
    }

    /// An engine that divides work for this many threads, and runs it on the caller's. See [`super::simulation`].
    #[cfg(feature = "cli")]
    pub(crate) fn simulating(&self, threads: usize) -> Self {
        Self { threads: Threads::Simulated(threads), ..self.clone() }
    }

    /// Runs `work` on a thread of the engine's pool.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.install_dyn(&mut || result = Some(super::call_once(&mut work)));
        result.expect("the work has run")
    }

    /// Not generic, so that rayon's code is compiled once.
    #[inline(never)]
    fn install_dyn(&self, work: &mut (dyn FnMut() + Send)) {
        match &self.threads {
            Threads::Ambient if !self.is_in_pool() => rayon::scope(|_| work()),
            Threads::Own(pool, _) => pool.install(work),
            _ => work(),
        }
    }

    fn is_in_pool(&self) -> bool {
        match &self.threads {
            Threads::Ambient => rayon::current_thread_index().is_some(),
            Threads::Own(pool, _) => pool.current_thread_index().is_some(),
            _ => false,
        }
    }

    /// The settings for work on the calling thread. Other threads help only if it is one of the pool's.
    pub(crate) fn here(&self) -> Exec {
        match self.threads {
            #[cfg(feature = "cli")]
            Threads::Simulated(threads) => Exec { threads, forks: Forks::Simulated, ..self.serial },
            _ => Exec { threads: if self.is_in_pool() { self.threads() } else { 1 }, ..self.serial },
        }
    }

    /// Runs about `flops` of work, on as many threads as it is worth.
    pub(crate) fn run<T: Send>(&self, flops: usize, work: impl FnOnce(Exec) -> T + Send) -> T {
        if flops < MIN_POOL_FLOPS { self.run_here(flops, work) } else { self.install(|| work(self.here())) }
    }

    /// [`run`](Self::run) without leaving the calling thread, which never allocates for it after the first time.
    pub(crate) fn run_here<T>(&self, flops: usize, work: impl FnOnce(Exec) -> T) -> T {
        let team = match &self.threads {
            _ if flops < 2 * MIN_AWAKE_TASK_FLOPS || self.is_in_pool() => return work(self.here()),
            Threads::Ambient => &GLOBAL_TEAM,
            Threads::Own(_, team) => &**team,
            _ => return work(self.here().awake()),
        };
        let threads = self.threads().min(flops / MIN_AWAKE_TASK_FLOPS);
        team.lead(threads, || work(Exec { threads, forks: Forks::Team, ..self.serial.awake() }))
    }
}
