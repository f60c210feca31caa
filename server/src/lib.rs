//! The HTTP side of `linattn serve`: OpenAI's routes, over a [`Backend`] that runs the model.
//!
//! It promises no stable interface. It knows nothing of models, so that the program in the crate `linattn` can use it.

mod backend;
mod chat;
mod completions;
mod embeddings;
mod error;
mod generation;
mod grammar;
mod metrics;
mod options;
mod reply;
mod routes;

use std::{future::Future, io, net::TcpListener, sync::Arc};

use axum::serve::ListenerExt;
pub use backend::{Backend, Constraint, Event, Events, Input, Job, Load, Logprobs, Prompt, Sampling, Task, Vocabulary};
pub use routes::Settings;

/// Threads for templates, tokenising and grammars. The model's threads need the cores.
const BLOCKING_THREADS: usize = 2;

/// Serves until SIGTERM or Ctrl-C, and then until the running requests have ended. A second signal ends the process.
/// `ready` is called once signals are caught.
pub fn serve(
    listener: TcpListener,
    backend: Arc<dyn Backend>,
    settings: Settings,
    ready: impl FnOnce(),
) -> io::Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(BLOCKING_THREADS).enable_all().build()?;
    runtime.block_on(async {
        listener.set_nonblocking(true)?;
        // Or each piece of a stream would wait for the last one's acknowledgement.
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        let first = stop_signal()?;
        ready();
        let shutdown = async {
            first.await;
            tokio::spawn(async {
                if let Ok(second) = stop_signal() {
                    second.await;
                    std::process::exit(130);
                }
            });
        };
        axum::serve(listener, routes::router(backend, settings)).with_graceful_shutdown(shutdown).await
    })
}

#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move { _ = futures_util::future::select(Box::pin(terminate.recv()), Box::pin(interrupt.recv())).await })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
