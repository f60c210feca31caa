//! Lets Ctrl-C end the wait for work that cannot be stopped, such as a download or a load.

use std::{sync::mpsc, thread};

use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{engine::SIGNALS_EVERY, error::raise};

/// Runs `work` on a thread of its own. After an exception it goes on there, and its result is dropped, so it may
/// change nothing that Python can see.
pub fn abandonable<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> linattn::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        let waiting = &mut receiver;
        match py.detach(move || waiting.recv_timeout(SIGNALS_EVERY)) {
            Ok(outcome) => return outcome.map_err(raise),
            Err(mpsc::RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => return Err(PyRuntimeError::new_err("a bug in linattn: see standard error")),
        }
    }
}
