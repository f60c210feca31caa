//! OpenAI's and Anthropic's JSON, to and from the library's types. It has no sockets, so a file of requests can be run
//! with the server's own code.
//!
//! A [`Service`] checks a request and makes an [`Exchange`] of it, on any thread. A [`Runner`] answers many at once.
//!
//! ```
//! use linattn::{Engine, api::{Route, Runner, Service}, text::{Batcher, TextModel}};
//!
//! let model = TextModel::load("models/kjv-bytes")?;
//! let mut runner = Runner::new(Batcher::new(&model, &Engine::new()?));
//! let service = Service::new(model, "toy".into(), 4096);
//! runner.submit(service.prepare(Route::Completions, br#"{"prompt": "And God"}"#)?);
//! while !runner.is_idle() {
//!     for body in runner.step().into_iter().filter_map(|progress| progress.end) {
//!         assert!(body?.contains("text_completion"));
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod chat;
mod choices;
mod completions;
mod embeddings;
mod error;
mod exchange;
mod fields;
mod messages;
mod options;
mod responses;
mod route;
mod runner;
mod service;
mod tokens;

use serde_json::Value;

pub use self::{
    error::ApiError,
    exchange::Exchange,
    route::Route,
    runner::{Progress, Runner},
    service::Service,
};
#[cfg(feature = "serve")]
pub(crate) use self::{
    exchange::now,
    runner::{Load, Tally},
};
use crate::limits::MAX_REQUEST_VALUES;

impl Service {
    /// Checks the body of a request, and makes its prompts and grammars. That can take seconds, but needs no engine.
    pub fn prepare(&self, route: Route, body: &[u8]) -> Result<Exchange, ApiError> {
        // A value takes some fifty times its text in memory. Those in strings count, as a call's arguments are parsed.
        let values = body.iter().filter(|byte| b",[{".contains(byte)).count();
        let most =
            self.context + MAX_REQUEST_VALUES + if route == Route::Embeddings { embeddings::MAX_TOKENS } else { 0 };
        if values > most {
            return Err(ApiError::new(
                413,
                format!("the body has {values} commas and brackets, above the limit of {most}"),
            ));
        }
        let fields = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let body =
            Value::Object(fields.map_err(|why| ApiError::new(400, format!("the body is not a JSON object: {why}")))?);
        fields::refuse_unsupported(route, &body)?;
        match route {
            Route::Chat => chat::prepare(self, &body),
            Route::Completions => completions::prepare(self, &body),
            Route::Embeddings => embeddings::prepare(self, &body),
            Route::Responses => responses::prepare(self, &body),
            Route::Messages => messages::prepare(self, &body),
            Route::CountTokens => messages::count_tokens(self, &body),
            Route::Tokenize => tokens::tokenize(self, &body),
            Route::Detokenize => tokens::detokenize(self, &body),
        }
    }
}
