//! The routes, and what they all share: the key, the limits and the queue.

use std::{
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, SystemTime},
};

use axum::{
    Json, Router,
    body::{Body, HttpBody, to_bytes},
    extract::{Path, Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{
    Semaphore,
    mpsc::{UnboundedReceiver, unbounded_channel},
};

use crate::{
    Backend, Event, Events, Input, Job, Prompt, Task, Vocabulary, chat, completions, embeddings,
    error::{ApiError, Result},
    grammar::Grammars,
    metrics::Metrics,
};

/// The largest body of a request.
const MAX_BODY_BYTES: usize = 8 << 20;

/// The time in which a body must arrive.
const BODY_TIME: Duration = Duration::from_secs(30);

/// Requests that may be read or refused, beyond those that have a place for a job.
const SPARE_REQUESTS: usize = 64;

/// The server's name for its model, and its limits.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What the model is listed as. A request may name any model.
    pub name: String,
    /// If there is one, every route but `/health` needs it.
    pub api_key: Option<String>,
    /// The most tokens in a prompt and its completion.
    pub context: usize,
    /// The most jobs that run or wait.
    pub places: usize,
}

pub(crate) struct Server {
    pub backend: Arc<dyn Backend>,
    pub settings: Settings,
    pub grammars: Grammars,
    started: u64,
    places: Arc<Semaphore>,
    requests: Semaphore,
    vocabulary: OnceLock<Vocabulary>,
    metrics: Mutex<Metrics>,
}

pub(crate) type Shared = State<Arc<Server>>;

pub(crate) fn router(backend: Arc<dyn Backend>, settings: Settings) -> Router {
    let server = Arc::new(Server {
        backend,
        grammars: Grammars::default(),
        started: now(),
        places: Arc::new(Semaphore::new(settings.places)),
        requests: Semaphore::new(settings.places + SPARE_REQUESTS),
        vocabulary: OnceLock::new(),
        metrics: Mutex::default(),
        settings,
    });
    Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/embeddings", post(embeddings::create))
        .route("/v1/models", get(async |server: Shared| Json(json!({"object": "list", "data": [server.model()]}))))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics))
        .route("/health", get(health))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route; there are /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models").with_code("unknown_url"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method")
        })
        .layer(from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

async fn guard(server: Shared, request: Request, next: Next) -> Response {
    let header = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key);
    let has_key = server.settings.api_key.as_ref().is_none_or(|key| key.as_bytes().ct_eq(given.as_bytes()).into());
    let response = if !has_key && request.uri().path() != "/health" {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").into_response()
    } else if request.method().is_safe() {
        next.run(request).await
    } else {
        match server.requests.try_acquire() {
            Ok(_place) => next.run(request).await,
            Err(_) => ApiError::busy().into_response(),
        }
    };
    *server.metrics().responses.entry(response.status().as_u16()).or_default() += 1;
    response
}

async fn model(server: Shared, Path(name): Path<String>) -> Result<Json<Value>> {
    if name != server.settings.name {
        let message = format!("the only model here is {:?}", server.settings.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"));
    }
    Ok(Json(server.model()))
}

async fn metrics(server: Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], server.metrics().render(server.backend.load()))
}

async fn health(server: Shared) -> Result<Json<Value>> {
    match server.backend.load().is_alive {
        true => Ok(Json(json!({"status": "ok"}))),
        false => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model has stopped")),
    }
}

/// Reads a body as JSON, and gives it to `prepare` on a thread that may block.
pub(crate) async fn read<B: DeserializeOwned, T: Send + 'static>(
    server: &Arc<Server>,
    body: Body,
    prepare: impl FnOnce(&Server, B) -> Result<T> + Send + 'static,
) -> Result<T> {
    let too_large = || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a body may have {MAX_BODY_BYTES} bytes"));
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let bytes = tokio::time::timeout(BODY_TIME, to_bytes(body, MAX_BODY_BYTES)).await;
    let bytes = bytes.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive"))?;
    let (bytes, server) = (bytes.map_err(|_| too_large())?, server.clone());
    let work = move || {
        let not_json =
            |error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {error}"));
        let fields =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)).map_err(not_json)?;
        prepare(&server, parse(&Value::Object(fields))?)
    };
    tokio::task::spawn_blocking(work).await.map_err(|_| ApiError::internal("a bug in linattn: see the server's log"))?
}

/// An error names the field that is at fault.
pub(crate) fn parse<T: DeserializeOwned>(body: &Value) -> Result<T> {
    serde_path_to_error::deserialize(body).map_err(|error| match error.path().iter().len() {
        0 => ApiError::new(StatusCode::BAD_REQUEST, error.to_string()),
        _ => ApiError::invalid(&error.path().to_string(), error.to_string()),
    })
}

impl Server {
    fn model(&self) -> Value {
        let Settings { name, context, .. } = &self.settings;
        json!({"id": name, "object": "model", "created": self.started, "owned_by": "linattn", "max_model_len": context})
    }

    pub fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first call takes a while.
    pub fn vocabulary(&self) -> &Vocabulary {
        self.vocabulary.get_or_init(|| self.backend.vocabulary())
    }

    pub fn token_bytes(&self, id: u32) -> &[u8] {
        &self.vocabulary().tokens[id as usize].0
    }

    /// The tokens of the field `param`, which must leave `room` in the context.
    pub fn encode(&self, param: &str, input: Input, room: usize) -> Result<Prompt> {
        let prompt = self.backend.encode(input).map_err(|message| ApiError::invalid(param, message))?;
        let (tokens, context) = (prompt.ids.len(), self.settings.context);
        if tokens + room > context {
            let message =
                format!("the {param} has {tokens} tokens, but the maximum context length is {context} in all");
            return Err(ApiError::invalid(param, message).with_code("context_length_exceeded"));
        }
        Ok(prompt)
    }

    /// Refuses a request that needs more places than there are in all.
    pub fn check_jobs(&self, param: &'static str, jobs: usize) -> Result<()> {
        match self.settings.places {
            places if jobs > places => {
                Err(ApiError::invalid(param, format!("the request makes {jobs} jobs, but the queue holds {places}")))
            }
            _ => Ok(()),
        }
    }

    /// Queues all the tasks or none. Their events come with their indices. Dropping the receiver cancels them.
    pub fn submit(&self, tasks: Vec<Task>) -> Result<UnboundedReceiver<(usize, Event)>> {
        let mut places =
            self.places.clone().try_acquire_many_owned(tasks.len() as u32).map_err(|_| ApiError::busy())?;
        let (sender, receiver) = unbounded_channel();
        for (index, task) in tasks.into_iter().enumerate() {
            let place = places.split(1).expect("there is a place for each");
            self.backend.submit(Job { task, events: Events { index, sender: sender.clone(), _place: place } });
        }
        Ok(receiver)
    }
}
