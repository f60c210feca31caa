//! The process's one engine. It has a pool of its own, because rayon's global pool cannot be
//! started again in a forked child.

use std::{
    cell::{Cell, OnceCell, RefCell},
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use linattn::{Backend, Engine, EngineBuilder, Tuning};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::error::{invalid, raise};

/// Taking the GIL more often than this would slow a small model down.
pub const SIGNALS_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
struct Settings {
    threads: Option<usize>,
    backend: Option<Backend>,
    tuning: Option<Tuning>,
}

impl Settings {
    fn build(&self) -> linattn::Result<Engine> {
        let builder = Engine::builder().threads(self.threads.map_or_else(Engine::default_threads, Ok)?);
        let builder = self.tuning.clone().into_iter().fold(builder, EngineBuilder::tuning);
        self.backend.into_iter().fold(builder, EngineBuilder::backend).interrupt(is_interrupted).build()
    }
}

thread_local! {
    /// What a signal's handler has raised during this thread's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// Only the main thread runs handlers, so no other should wait for the GIL to ask.
    static IS_MAIN: OnceCell<bool> = const { OnceCell::new() };
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import("threading")?;
    Ok(threading.call_method0("current_thread")?.is(threading.call_method0("main_thread")?))
}

/// Runs the handlers of any signals that have come. It is called without the GIL.
fn run_handlers() -> PyResult<()> {
    if IS_MAIN.with(|is_main| is_main.get() == Some(&false)) {
        return Ok(());
    }
    Python::attach(|py| {
        let is_main = is_main_thread(py)?;
        IS_MAIN.with(|known| known.set(is_main).ok());
        py.check_signals()
    })
}

/// [`is_interrupted`], for those who ask too often to take the GIL each time.
pub fn is_interrupted_lately() -> bool {
    thread_local!(static LAST_ASKED: Cell<Instant> = Cell::new(Instant::now()));
    if LAST_ASKED.get().elapsed() < SIGNALS_EVERY {
        return false;
    }
    LAST_ASKED.set(Instant::now());
    is_interrupted()
}

fn is_interrupted() -> bool {
    RAISED.set(RAISED.take().or_else(|| run_handlers().err()));
    RAISED.with_borrow(Option::is_some)
}

struct Current {
    settings: Settings,
    engine: Engine,
    /// The process that has the engine's threads.
    process: u32,
}

/// Python forks with the GIL held. Nothing releases the GIL while it holds this lock, so no child
/// inherits the lock closed.
fn current(_: Python<'_>) -> MutexGuard<'static, Option<Current>> {
    static CURRENT: Mutex<Option<Current>> = Mutex::new(None);
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Replaces the engine, or fails and leaves it. Calls under way keep the one that they have.
fn configure(py: Python<'_>, change: impl FnOnce(&mut Settings)) -> PyResult<Engine> {
    let mut current = current(py);
    let mut settings = current.as_ref().map(|current| current.settings.clone()).unwrap_or_default();
    change(&mut settings);
    let (engine, process) = (settings.build().map_err(raise)?, process::id());
    let old = current.replace(Current { settings, engine: engine.clone(), process });
    // Dropping a parent's pool would take locks that its threads may have held at the fork.
    mem::forget(old.filter(|old| old.process != process));
    Ok(engine)
}

fn engine(py: Python<'_>) -> PyResult<Engine> {
    let ours = current(py).as_ref().filter(|current| current.process == process::id()).map(|ours| ours.engine.clone());
    ours.map_or_else(|| configure(py, |_| {}), Ok)
}

/// Runs library code without the GIL.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> linattn::Result<T> + Send) -> PyResult<T> {
    // PyO3 would make a panic a `BaseException`, which programs do not expect to catch.
    let outcome = py.detach(|| catch_unwind(AssertUnwindSafe(work)));
    RAISED.take().map_or(Ok(()), Err)?;
    outcome.map_err(|_| PyRuntimeError::new_err("a bug in linattn: see standard error"))?.map_err(raise)
}

/// Runs arithmetic on the engine, without the GIL.
pub fn compute<T: Send>(py: Python<'_>, work: impl FnOnce(&Engine) -> linattn::Result<T> + Send) -> PyResult<T> {
    let engine = engine(py)?;
    detached(py, || work(&engine))
}

#[pyfunction]
pub fn set_num_threads(py: Python<'_>, threads: usize) -> PyResult<()> {
    configure(py, |settings| settings.threads = Some(threads)).map(drop)
}

#[pyfunction]
pub fn get_num_threads(py: Python<'_>) -> PyResult<usize> {
    Ok(engine(py)?.threads())
}

#[pyfunction]
pub fn set_backend(py: Python<'_>, name: &str) -> PyResult<()> {
    let unknown = || invalid(format!("there is no back end {name:?}; this CPU has: {}", backends().join(", ")));
    let backend = Backend::from_name(name).ok_or_else(unknown)?;
    configure(py, |settings| settings.backend = Some(backend)).map(drop)
}

#[pyfunction]
pub fn backend(py: Python<'_>) -> PyResult<&'static str> {
    Ok(engine(py)?.backend().name())
}

#[pyfunction]
pub fn backends() -> Vec<&'static str> {
    Backend::available().map(Backend::name).collect()
}

#[pyfunction]
pub fn set_tuning(py: Python<'_>, path: Option<PathBuf>) -> PyResult<()> {
    let tuning = path.map(Tuning::load).transpose().map_err(raise)?;
    configure(py, |settings| settings.tuning = tuning).map(drop)
}
