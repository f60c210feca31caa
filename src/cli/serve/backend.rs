//! A text model, as the server sees it.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{Sender, channel},
    },
    thread::{self, JoinHandle},
};

use linattn_server::{Backend, Input, Job, Load, Prompt, Vocabulary};

use super::worker::{Worker, with_settings};
use crate::{
    Engine, Result,
    text::{self, Batcher, Conversation, Sampling, TextModel},
};

pub(super) struct ModelBackend {
    model: TextModel,
    jobs: Sender<Job>,
    /// The worker has the other reference, for as long as it lives.
    load: Arc<Mutex<Load>>,
}

/// The thread ends when the back end is dropped.
pub(super) fn start(model: TextModel, engine: Engine, batcher: Batcher) -> Result<(ModelBackend, JoinHandle<()>)> {
    let ((jobs, queue), load) = (channel(), Arc::<Mutex<Load>>::default());
    let (own_model, own_load) = (model.clone(), load.clone());
    let work = move || Worker::new(own_model, engine, batcher).run(&queue, &own_load);
    Ok((ModelBackend { model, jobs, load }, thread::Builder::new().name("linattn-batcher".into()).spawn(work)?))
}

impl Backend for ModelBackend {
    fn encode(&self, input: Input) -> Result<Prompt, String> {
        let (prompt, chat) = match input {
            Input::Text { text, markers: true } => (text::Prompt::with_markers(text), None),
            Input::Text { text, .. } => (text.into(), None),
            Input::Ids(ids) if ids.is_empty() => return Err("a list of token ids is empty".into()),
            Input::Ids(ids) => (ids.into(), None),
            Input::Chat(json) => {
                (Conversation::from_json(&json).map_err(|error| error.to_string())?.into(), Some(json))
            }
        };
        // The server has its own limit on the context, which is no longer than the model's.
        self.model.encode_any_length(&prompt).map(|ids| Prompt { ids, chat }).map_err(|error| error.to_string())
    }

    fn check(&self, sampling: &linattn_server::Sampling) -> Result<(), String> {
        with_settings(Sampling::new(), sampling).check().map_err(|error| error.to_string())
    }

    fn decode(&self, ids: &[u32]) -> String {
        String::from_utf8_lossy(&ids.iter().flat_map(|&id| self.model.tokenizer.bytes(id)).collect::<Vec<_>>()).into()
    }

    fn vocabulary(&self) -> Vocabulary {
        let (tokenizer, ids) = (&self.model.tokenizer, 0..self.model.model().vocab_size() as u32);
        let tokens = ids.map(|id| (tokenizer.bytes(id), tokenizer.is_special(id))).collect();
        Vocabulary { tokens, ends: self.model.tokens.reply_ends.clone() }
    }

    fn submit(&self, job: Job) {
        // If the worker is gone, dropping the job tells its client.
        self.jobs.send(job).ok();
    }

    fn load(&self) -> Load {
        Load {
            is_alive: Arc::strong_count(&self.load) > 1,
            ..*self.load.lock().unwrap_or_else(PoisonError::into_inner)
        }
    }
}
