//! Answers the requests in a file of OpenAI's Batch API, with the server's own code.

use std::collections::{BTreeMap, VecDeque};

use serde_json::json;

use super::{Driver, Tools};
use crate::{
    Error, Result,
    api::{ApiError, Exchange, Route, Runner, Service},
    conversation::new_id,
    jobs::{
        job::Serving,
        record::{Record, Row, Value},
        work::Work,
    },
    text::Batcher,
};

/// The result for a line that is no request.
pub(in crate::jobs) fn row_of_error(error: &Error) -> Row {
    let error = json!({"code": "invalid_request", "message": error.root().to_string()});
    vec![Value::Text(new_id("batch_req_")), Value::Null, Value::Null, Value::Json(error.to_string())]
}

struct Asked<T> {
    custom_id: Value,
    /// It decides the shape of an error.
    route: Route,
    outcome: Result<T, ApiError>,
}

fn custom_id(record: &Record<'_>) -> Result<Value> {
    record.filled("custom_id").cloned().ok_or_else(|| record.lacks(&["custom_id"], ""))
}

fn prepare(service: &Service, record: &Record<'_>) -> Result<Asked<Exchange>> {
    let text = |name| if let Some(Value::Text(text)) = record.get(name) { Some(text.as_str()) } else { None };
    let route = text("url").and_then(Route::from_path);
    let outcome = match (route, record.get("body")) {
        (None, _) => Err(ApiError::new(404, "url: it must be a path of the server, such as /v1/chat/completions")),
        _ if text("method").is_some_and(|method| method != "POST") => {
            Err(ApiError::invalid("method", "it must be POST"))
        }
        (Some(route), Some(Value::Json(body) | Value::Text(body))) => service.prepare(route, body.as_bytes()),
        _ => Err(ApiError::invalid("body", "it must be a JSON object")),
    };
    let outcome = outcome.and_then(|exchange| match exchange.is_streamed() {
        true => Err(ApiError::invalid("stream", "the results of a batch cannot be streamed")),
        false => Ok(exchange),
    });
    Ok(Asked { custom_id: custom_id(record)?, route: route.unwrap_or(Route::Chat), outcome })
}

/// Returns how many requests failed.
pub(super) fn run(tools: Tools<'_>, options: &Serving, streams: usize, driver: &mut impl Driver) -> Result<u64> {
    let service = Service::new(tools.model.clone(), options.name.clone(), options.context);
    let runner = Runner::new(Batcher::new(tools.model, tools.engine).with_max_streams(streams));
    let mut work =
        Requests { runner, streams, unfinished: 0, failed: 0, asked: VecDeque::new(), ends: BTreeMap::new() };
    driver.drive(&|record| custom_id(record).map(drop), &|record| prepare(&service, record), &mut work)?;
    Ok(work.failed)
}

struct Requests {
    runner: Runner,
    streams: usize,
    unfinished: usize,
    failed: u64,
    /// With the runner's numbers.
    asked: VecDeque<Asked<u64>>,
    ends: BTreeMap<u64, Result<String, ApiError>>,
}

impl Work<Asked<Exchange>> for Requests {
    fn push(&mut self, Asked { custom_id, route, outcome }: Asked<Exchange>) -> Result<()> {
        self.unfinished += usize::from(outcome.is_ok());
        self.asked.push_back(Asked { custom_id, route, outcome: outcome.map(|exchange| self.runner.submit(exchange)) });
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.unfinished >= self.streams.saturating_mul(2)
    }

    fn step(&mut self) -> Result<u64> {
        let before = self.runner.load();
        for (number, end) in self.runner.step().into_iter().filter_map(|own| Some((own.number, own.end?))) {
            self.ends.insert(number, end);
            self.unfinished -= 1;
        }
        let after = self.runner.load();
        Ok((after.prompt_tokens_read - before.prompt_tokens_read + after.usage.generated - before.usage.generated)
            as u64)
    }

    fn pop(&mut self) -> Option<Result<Vec<Row>>> {
        let has_ended =
            |next: &mut Asked<u64>| next.outcome.as_ref().ok().is_none_or(|own| self.ends.contains_key(own));
        let Asked { custom_id, route, outcome } = self.asked.pop_front_if(has_ended)?;
        let (status, body) = match outcome.and_then(|number| self.ends.remove(&number).expect("it has ended")) {
            Ok(body) => (200, body),
            Err(error) => (error.status, error.body(route).to_string()),
        };
        self.failed += u64::from(status != 200);
        let response = format!(r#"{{"status_code":{status},"request_id":"{}","body":{body}}}"#, new_id("req_"));
        Some(Ok(vec![vec![Value::Text(new_id("batch_req_")), custom_id, Value::Json(response), Value::Null]]))
    }
}
