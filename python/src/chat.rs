//! The assistant's next message in a conversation.

use linattn::{
    conversation::{Chat, Turn},
    text::Batcher,
};
use pyo3::prelude::*;

use crate::{
    engine::{compute, detached},
    text::{Options, TextModel},
};

/// From the JSON of a chat, the JSON of the message, and why it ended.
#[pyfunction]
pub fn chat(py: Python<'_>, model: &TextModel, json: &str, options: Options) -> PyResult<(String, &'static str)> {
    let (mut batcher, mut turn) = compute(py, |engine| {
        let turn = Turn::new(&model.0, &Chat::from_json(json)?, options.over(model.0.chat_sampling()))?;
        let mut batcher = Batcher::new(&model.0, engine);
        turn.submit(&mut batcher).map(|_| (batcher, turn))
    })?;
    loop {
        if let Some(finish) = &turn.reply().finish {
            return Ok((turn.reply().to_message().to_string(), finish.reason()));
        }
        py.check_signals()?;
        detached(py, || batcher.step().into_iter().try_for_each(|update| turn.take(&mut batcher, update)))?;
    }
}
