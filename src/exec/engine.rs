use std::{
    env, io,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use linattn_kernels::Kernels;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Exec, Sizes, Tuning};
use crate::{Backend, Error, Result, limits};

/// The least work that is worth waking a pool for: about 100 µs.
const MIN_POOL_FLOPS: usize = 12_000_000;

/// A back end, threads and tuning values. It is cheap to clone, and many threads may share one.
///
/// Output bits depend on the back end, the chunk size and the crossover, and on nothing else here.
#[derive(Clone, Debug)]
pub struct Engine {
    serial: Exec,
    threads: Threads,
}

// An engine never changes, and a rayon pool outlives a panic in its work.
impl UnwindSafe for Engine {}
impl RefUnwindSafe for Engine {}

#[derive(Clone, Debug)]
enum Threads {
    /// The rayon pool that the caller is in, or else the global one.
    Ambient,
    Caller,
    Own(Arc<ThreadPool>),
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

    /// Takes the sizes that are not set here from a tuning file, not from the CPU's cache sizes.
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
        let base = self.tuning.map_or_else(|| Ok(Sizes::for_this_cpu()), |tuning| tuning.sizes(kernels.backend()))?;
        let sizes = Sizes {
            chunk_size: self.chunk_size.unwrap_or(base.chunk_size),
            block_size: self.block_size.unwrap_or(base.block_size),
            crossover: self.crossover.unwrap_or(base.crossover),
        };
        sizes.check()?;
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
                Threads::Own(Arc::new(pool.build().map_err(io::Error::other)?))
            }
        };
        Ok(Engine { serial: Exec::serial(kernels, sizes), threads })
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
            Threads::Own(pool) => pool.current_num_threads(),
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

    /// The same back end and threads with other sizes.
    #[cfg(feature = "cli")]
    pub(crate) fn with_sizes(&self, sizes: Sizes) -> Self {
        Self { serial: Exec::serial(self.serial.kernels, sizes), threads: self.threads.clone() }
    }

    /// Runs `work` on a thread of the engine's pool. Put a decoding loop in it to let
    /// [`Model::step`](crate::Model::step) use every thread.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.threads {
            Threads::Ambient if !self.is_in_pool() => rayon::scope(|_| work()),
            Threads::Own(pool) => pool.install(work),
            _ => work(),
        }
    }

    fn is_in_pool(&self) -> bool {
        match &self.threads {
            Threads::Ambient => rayon::current_thread_index().is_some(),
            Threads::Caller => false,
            Threads::Own(pool) => pool.current_thread_index().is_some(),
        }
    }

    /// The settings for work that starts on the calling thread. Entering a pool takes time and
    /// now and then allocates, so other threads help only if the caller is already in it.
    pub(crate) fn here(&self) -> Exec {
        Exec { threads: if self.is_in_pool() { self.threads() } else { 1 }, ..self.serial }
    }

    /// Runs about `flops` of work: in the pool, unless it is tiny.
    pub(crate) fn run<T: Send>(&self, flops: usize, work: impl FnOnce(Exec) -> T + Send) -> T {
        if flops < MIN_POOL_FLOPS { work(self.here()) } else { self.install(|| work(self.here())) }
    }
}
