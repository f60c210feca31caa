//! Takes one request from its headers to its response, within the limits that all requests share.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use hyper::{
    Method, Request, StatusCode,
    body::{Body as _, Incoming},
    header::{self, HeaderValue},
};
use serde_json::{Value, json};
use tokio::{
    select,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc::UnboundedReceiver},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    access::Access,
    log::LogLine,
    metrics,
    outbox::{Body, Line, Outbox},
    worker::Worker,
};
use crate::api::{ApiError, Exchange, Progress, Route, Service, now};

/// The largest body of a request, and the time in which it must arrive.
const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIME: Duration = Duration::from_secs(30);

/// A body or an answer up to this size needs no room, and never waits for a larger one.
const SMALL_BYTES: usize = 64 << 10;

/// The room for all larger bodies, and for all log-probabilities and vectors, until their answers have left.
const BODIES_BYTES: usize = 64 << 20;
const ANSWERS_BYTES: usize = 256 << 20;

/// How long a stream is silent at most.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

const JSON: &str = "application/json";

type Response = hyper::Response<Body>;
type Result<T> = std::result::Result<T, ApiError>;

pub(super) struct Routes {
    service: Arc<Service>,
    access: Access,
    pub worker: Worker,
    started: u64,
    /// For the generations that run or wait.
    places: Arc<Semaphore>,
    bodies: Arc<Semaphore>,
    answers: Arc<Semaphore>,
    /// The threads that prepare small requests, and large ones. They are few, since the model's need the cores.
    preparers: [Arc<Semaphore>; 2],
    /// By status.
    responses: Mutex<BTreeMap<u16, u64>>,
}

fn response(kind: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn short(kind: &'static str, text: impl ToString) -> Response {
    response(kind, Body::Short(Some(text.to_string().into())))
}

/// Takes from what all requests share, without waiting.
fn take(room: &Arc<Semaphore>, amount: usize) -> Result<OwnedSemaphorePermit> {
    let busy = || ApiError::new(503, "the server's queue is full; try again soon").with_code("queue_full");
    room.clone().try_acquire_many_owned(amount as u32).map_err(|_| busy())
}

impl Routes {
    pub fn new(service: Service, access: Access, worker: Worker) -> Self {
        let room = |amount| Arc::new(Semaphore::new(amount));
        let (places, bodies, answers) = (room(service.max_generations), room(BODIES_BYTES), room(ANSWERS_BYTES));
        let (service, preparers, responses) = (service.into(), [2, 1].map(room), Mutex::default());
        Self { service, access, worker, started: now(), places, bodies, answers, preparers, responses }
    }

    fn responses(&self) -> MutexGuard<'_, BTreeMap<u16, u64>> {
        self.responses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn respond(&self, request: Request<Incoming>, line: &Arc<Line>) -> Response {
        let route = Route::from_path(request.uri().path());
        let usual = if request.headers().contains_key("anthropic-version") { Route::Messages } else { Route::Chat };
        let origin = self.access.allowed_origin(request.headers()).cloned();
        // A request that goes to the model takes it along.
        let mut log = Some(LogLine::new(request.uri().path()));
        let result = self.try_respond(request, route, line, &mut log).await;
        log.iter_mut().for_each(|log| log.end(result.as_ref().err()));
        let mut response = result.unwrap_or_else(|error| {
            let mut response = short(JSON, error.body(route.unwrap_or(usual)));
            *response.status_mut() = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            response.headers_mut().extend((error.status == 503).then_some((header::RETRY_AFTER, 1.into())));
            response
        });
        response.headers_mut().insert(header::VARY, header::ORIGIN.into());
        response.headers_mut().extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        *self.responses().entry(response.status().as_u16()).or_default() += 1;
        response
    }

    async fn try_respond(
        &self,
        request: Request<Incoming>,
        route: Option<Route>,
        line: &Arc<Line>,
        log: &mut Option<LogLine>,
    ) -> Result<Response> {
        let (method, path, headers) = (request.method(), request.uri().path(), request.headers());
        // A browser asks first whether a page may send its request, and has no key for that.
        if method == Method::OPTIONS && self.access.allowed_origin(headers).is_some() {
            let (mut response, asked) =
                (short(JSON, "{}"), headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned());
            response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
            response.headers_mut().extend(asked.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
            return Ok(response);
        }
        self.access.check(headers, path != "/health")?;
        match route {
            Some(route) if method == Method::POST => return self.answer(route, request.into_body(), line, log).await,
            Some(_) => {}
            None if [Method::GET, Method::HEAD].contains(method) => return self.report(path),
            None => drop(self.report(path)?),
        }
        Err(ApiError::new(405, "the route takes another method"))
    }

    /// The routes that only tell about the server.
    fn report(&self, path: &str) -> Result<Response> {
        let Service { name, context, .. } = &*self.service;
        let model: Value = json!({"id": name, "object": "model", "created": self.started, "owned_by": "linattn", "max_model_len": context});
        match (path, path.strip_prefix("/v1/models/").map(percent_encoding::percent_decode_str)) {
            ("/health", _) if self.worker.is_alive() => Ok(short(JSON, json!({"status": "ok"}))),
            ("/health", _) => Err(ApiError::new(503, "the model has stopped")),
            ("/metrics", _) => {
                Ok(short("text/plain; version=0.0.4", metrics::render(&self.responses(), self.worker.load())))
            }
            ("/v1/models", _) => Ok(short(JSON, json!({"object": "list", "data": [model]}))),
            (_, Some(asked)) if asked.clone().eq(name.bytes()) => Ok(short(JSON, model)),
            (_, Some(_)) => {
                Err(ApiError::new(404, format!("the only model here is {name:?}")).with_code("model_not_found"))
            }
            _ => {
                let paths = Vec::from_iter(Route::ALL.iter().map(|(path, _)| *path)).join(", ");
                Err(ApiError::new(404, format!("there is no such route; there are {paths} and /v1/models"))
                    .with_code("unknown_url"))
            }
        }
    }

    /// If the client leaves, this is dropped wherever it waits, with all that it holds.
    async fn answer(
        &self,
        route: Route,
        body: Incoming,
        line: &Arc<Line>,
        log: &mut Option<LogLine>,
    ) -> Result<Response> {
        let late = |_| ApiError::new(408, "the body took too long to arrive");
        let (bytes, body_room) = timeout(BODY_TIME, self.read(body)).await.map_err(late)??;
        let busy = line.occupy();
        let mut exchange = self.prepare(route, bytes).await?;
        let beyond_small = |bytes: usize| bytes.saturating_sub(SMALL_BYTES).min(ANSWERS_BYTES / 2);
        let (text, room) = match exchange.ready_answer() {
            Some(text) => take(&self.answers, beyond_small(text.len())).map(|room| (text, (body_room, Some(room))))?,
            None => {
                let (is_streamed, places) =
                    (exchange.is_streamed(), take(&self.places, exchange.generations().max(1))?);
                // It has its places in the queue, so it can wait there.
                let room = match beyond_small(exchange.bulk_bytes) {
                    0 => (body_room, None),
                    bytes => (body_room, self.answers.clone().acquire_many_owned(bytes as u32).await.ok()),
                };
                let mut progress =
                    self.worker.submit(exchange, places, log.take().expect("a request is submitted once"));
                if is_streamed {
                    let (outbox, body) = Outbox::new(busy, None);
                    tokio::spawn(async move { (stream(route, progress, outbox).await, room) });
                    let mut response = response("text/event-stream", body);
                    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
                    return Ok(response);
                }
                let last = progress.recv().await.and_then(|last| last.end);
                (last.ok_or_else(|| ApiError::new(500, "the model has stopped"))??, room)
            }
        };
        let (outbox, body) = Outbox::new(busy, Some(text.len()));
        tokio::spawn(async move { (outbox.send(&text).await, room) });
        Ok(response(JSON, body))
    }

    /// A body takes its room as it arrives, so one that is only announced takes none.
    async fn read(&self, mut body: Incoming) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
        let (mut bytes, mut room) = (Vec::new(), take(&self.bodies, 0)?);
        while bytes.len() as u64 + body.size_hint().lower() <= MAX_BODY_BYTES as u64 {
            let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await else {
                return Ok((bytes, room));
            };
            let frame = frame.map_err(|error| ApiError::new(400, format!("the body could not be read: {error}")))?;
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
            room.merge(take(&self.bodies, bytes.len().saturating_sub(SMALL_BYTES) - room.num_permits())?);
        }
        Err(ApiError::new(413, format!("a body may have {MAX_BODY_BYTES} bytes")))
    }

    async fn prepare(&self, route: Route, body: Vec<u8>) -> Result<Exchange> {
        let thread = self.preparers[usize::from(body.len() > SMALL_BYTES)].clone().acquire_owned().await;
        let service = self.service.clone();
        let prepared = spawn_blocking(move || (service.prepare(route, &body), thread).0).await;
        prepared.map_err(|_| ApiError::new(500, "a bug in linattn: see the server's log"))?
    }
}

async fn stream(route: Route, mut progress: UnboundedReceiver<Progress>, outbox: Outbox) {
    loop {
        let goes_on = select! {
            next = progress.recv() => match next {
                Some(Progress { events, end, .. }) => outbox.send(&events).await && end.is_none(),
                // The model has stopped.
                None => return outbox.hang_up(),
            },
            () = sleep(KEEP_ALIVE) => outbox.send(route.keep_alive()).await,
            () = outbox.closed() => false,
        };
        if !goes_on {
            return;
        }
    }
}
