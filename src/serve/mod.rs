//! The HTTP server: sockets, keys, limits and metrics. What a request means is in `api`.
//!
//! One thread moves the bytes of all connections, a few prepare requests, and one drives the model.

mod access;
mod connections;
mod log;
mod metrics;
mod outbox;
mod routes;
mod worker;

use std::{
    io,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
};

pub(crate) use self::access::{Access, parse_origin};
use self::routes::Routes;
use crate::{
    Error, Result,
    api::{Runner, Service},
    text::Batcher,
};

/// Templates and schemas recurse, and this is several times what their limits need.
const STACK_BYTES: usize = 8 << 20;

/// A server that has its port, and no model yet. A port that is taken is better found before a long load.
pub(crate) struct Server {
    listener: TcpListener,
    access: Access,
}

impl Server {
    pub fn bind(host: &str, port: u16, mut access: Access) -> Result<Self> {
        let refused =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot listen on {host}:{port}: {error}"));
        let addresses: Vec<_> = (host, port).to_socket_addrs().map_err(refused)?.collect();
        access.listen_on(host, &addresses)?;
        Ok(Self { listener: TcpListener::bind(&addresses[..]).map_err(refused)?, access })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until SIGTERM or Ctrl-C, and then lets the running requests end. Up to `queue` generations may wait for
    /// one of the batcher's streams. `ready` is called once signals are caught.
    pub fn run(self, mut service: Service, batcher: Batcher, queue: usize, ready: impl FnOnce()) -> Result<()> {
        service.max_generations = batcher.max_streams + queue;
        let (worker, thread) = worker::start(Runner::new(batcher))?;
        let routes = Arc::new(Routes::new(service, self.access, worker));
        let runtime =
            tokio::runtime::Builder::new_current_thread().thread_stack_size(STACK_BYTES).enable_all().build()?;
        let served = runtime.block_on(connections::accept(self.listener, routes.clone(), ready));
        // A request that is still being prepared has lost its client.
        runtime.shutdown_background();
        routes.worker.stop();
        // It writes the last snapshots as it ends.
        thread.join().map_err(|_| Error::invalid("a bug in linattn stopped the model; see above"))?;
        Ok(served?)
    }
}
