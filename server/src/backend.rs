//! What the server needs of a model. Errors are messages for the client.

use tokio::sync::{OwnedSemaphorePermit, mpsc::UnboundedSender};

/// Runs a model. Its methods may block, but not for the model.
pub trait Backend: Send + Sync {
    /// Checks an input, and turns it into tokens.
    fn encode(&self, input: Input) -> Result<Prompt, String>;
    /// Checks the settings of a generation.
    fn check(&self, sampling: &Sampling) -> Result<(), String>;
    /// The text of some tokens.
    fn decode(&self, ids: &[u32]) -> String;
    /// All the tokens.
    fn vocabulary(&self) -> Vocabulary;
    /// Queues a job.
    fn submit(&self, job: Job);
    /// What it is doing now.
    fn load(&self) -> Load;
}

/// A prompt, as a client gave it.
#[derive(Debug)]
pub enum Input {
    /// Text, in which the spelling of a special token is that token if `markers`.
    #[allow(missing_docs)]
    Text { text: String, markers: bool },
    /// Token ids.
    Ids(Vec<u32>),
    /// The variables of the chat template, as a JSON object.
    Chat(String),
}

/// A checked input.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// There is at least one.
    pub ids: Vec<u32>,
    /// The JSON of the conversation, if it is one.
    pub chat: Option<String>,
}

/// The tokens of a model.
pub struct Vocabulary {
    /// By id: its bytes, and whether it is special.
    pub tokens: Vec<(Vec<u8>, bool)>,
    /// Those that end a reply.
    pub ends: Vec<u32>,
}

/// Settings that are absent are the model's own for a chat, and neutral otherwise.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "they have the meanings of the API's fields")]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<usize>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub seed: Option<u64>,
    pub max_tokens: usize,
    pub stop: Vec<String>,
    /// The number of alternatives, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
}

/// Is given the last token drawn, if any, and sets the logits of those that may not follow to −∞.
pub type Constraint = Box<dyn FnMut(Option<u32>, &mut [f32]) -> Result<(), String> + Send>;

/// A piece of work.
pub enum Task {
    /// Gives [`Event::Text`]s, and then [`Event::Finished`].
    Generate(Prompt, Sampling, Option<Constraint>),
    /// Gives [`Event::Scored`], with this many alternatives for each token.
    Score(Vec<u32>, usize),
    /// Gives [`Event::Embedded`].
    Embed(Vec<Vec<u32>>),
}

/// A task, and where its results go.
pub struct Job {
    #[allow(missing_docs)]
    pub task: Task,
    #[allow(missing_docs)]
    pub events: Events,
}

/// It never blocks, so a slow client holds up nobody. Dropping it frees the job's place.
pub struct Events {
    pub(crate) index: usize,
    pub(crate) sender: UnboundedSender<(usize, Event)>,
    pub(crate) _place: OwnedSemaphorePermit,
}

impl Events {
    /// Sends an event, if the client is still there.
    pub fn send(&self, event: Event) {
        self.sender.send((self.index, event)).ok();
    }

    /// Whether the client has left, so that the job should be dropped.
    pub fn is_abandoned(&self) -> bool {
        self.sender.is_closed()
    }
}

/// A token's log-probability, and those of the likeliest tokens in its place.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Logprobs {
    pub id: u32,
    pub logprob: f32,
    pub top: Vec<(u32, f32)>,
}

/// A result of a job. Any but the first is its last.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Event {
    /// More text, which may be empty, and the token that was drawn.
    Text(String, Option<Logprobs>),
    Finished {
        is_cut_short: bool,
        tokens: usize,
        cached_tokens: usize,
    },
    /// For every token but the first.
    Scored(Vec<Logprobs>),
    /// One vector after another.
    Embedded(Vec<f32>),
    Failed(String),
}

/// For the metrics.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub cache_bytes: u64,
    pub is_alive: bool,
}
