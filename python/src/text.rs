//! Tokenising, scoring, generating, and models on the Hugging Face hub.

use std::{ffi::OsString, path::PathBuf, process};

use linattn::{
    jobs::SamplingOptions,
    text::{self, Batcher, Conversation, EncodeOptions, Prompt, Sampling, Score, TextLoader},
};
use numpy::PyArray1;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    abandon::abandonable,
    engine::{compute, detached, is_interrupted_lately},
    error::{invalid, raise, state_in_use},
    model::{Model, State},
};

#[pyfunction]
pub fn locate(py: Python<'_>, model: PathBuf, with_tokenizer: bool) -> PyResult<PathBuf> {
    abandonable(py, move || if with_tokenizer { text::locate_with_tokenizer(model) } else { text::locate(model) })
}

#[pyfunction]
pub fn pin(py: Python<'_>, model: PathBuf) -> PyResult<OsString> {
    abandonable(py, || text::pin(model)).map(PathBuf::into_os_string)
}

/// A setting that is absent is the model's own for a conversation, and neutral otherwise.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    max_tokens: usize,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Vec<String>,
    special: bool,
    logprobs: Option<usize>,
}

/// A text or, if the flag is set, the JSON of a conversation.
type Given = (String, bool);

impl Options {
    fn apply(&self, model: &text::TextModel, (text, is_chat): Given) -> linattn::Result<(Prompt, Sampling)> {
        let (prompt, sampling) = match is_chat {
            true => (Conversation::from_json(&text)?.into(), model.chat_sampling()),
            false => (if self.special { Prompt::with_markers(text) } else { text.into() }, Sampling::new()),
        };
        Ok((prompt, self.over(sampling)))
    }

    pub fn over(&self, sampling: Sampling) -> Sampling {
        let given = SamplingOptions {
            max_tokens: Some(self.max_tokens),
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            stop: self.stop.clone(),
            seed: self.seed,
        };
        self.logprobs.into_iter().fold(given.over(sampling), Sampling::with_logprobs)
    }
}

/// Text, ids, finish reason, the prompt's length, and each token's log-probability with its alternatives.
type CompletionFields = (String, Vec<u32>, String, usize, Vec<(f32, Vec<(u32, f32)>)>);

fn score_fields(s: Score) -> ScoreFields {
    (s.log_likelihood(), s.tokens(), s.bytes(), s.perplexity(), s.bits_per_byte())
}

/// Log-likelihood, tokens, bytes, perplexity and bits per byte.
type ScoreFields = (f64, u64, u64, f64, f64);
/// With each token's id and log-likelihood.
type TokenScoreFields = (ScoreFields, Vec<u32>, Vec<f32>);

#[pyclass(frozen, module = "linattn._linattn")]
pub struct TextModel(pub text::TextModel);

#[pymethods]
impl TextModel {
    #[new]
    fn new(py: Python<'_>, model: &Model, path: PathBuf, tokenizer: Option<PathBuf>) -> PyResult<Self> {
        let (model, loader) =
            (model.language()?.clone(), tokenizer.iter().fold(TextLoader::new(), TextLoader::tokenizer));
        abandonable(py, move || loader.load_for(model, path))
            .map(|model| Self(model.with_interrupt(is_interrupted_lately)))
    }

    fn with_draft(&self, draft: &str) -> PyResult<Self> {
        Ok(Self(self.0.clone().with_draft(draft.parse().map_err(raise)?)))
    }

    fn fingerprint(&self) -> String {
        format!("{:032x}", self.0.tokenizer_fingerprint())
    }

    fn start_token_ids(&self) -> &[u32] {
        self.0.start_token_ids()
    }

    fn end_token_ids(&self) -> &[u32] {
        self.0.end_token_ids()
    }

    /// What a stream without a prompt begins with.
    fn opening_token_id(&self) -> Option<u32> {
        self.0.encode_prompt(&"".into()).ok()?.first().copied()
    }

    fn encode(&self, py: Python<'_>, text: &str, start: bool, special: bool) -> PyResult<Vec<u32>> {
        detached(py, || self.0.encode_with(text, EncodeOptions::new().with_start(start).with_special(special)))
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>) -> PyResult<String> {
        detached(py, || self.0.decode(&ids))
    }

    fn score(&self, py: Python<'_>, documents: Vec<String>) -> PyResult<Vec<ScoreFields>> {
        Ok(compute(py, |engine| self.0.score(engine, &documents))?.into_iter().map(score_fields).collect())
    }

    fn score_continuations(&self, py: Python<'_>, pairs: Vec<(String, String)>) -> PyResult<Vec<TokenScoreFields>> {
        let scores = compute(py, |engine| self.0.score_continuations(engine, &pairs))?;
        Ok(scores.into_iter().map(|own| (score_fields(own.score), own.ids, own.log_likelihoods)).collect())
    }

    fn embed<'py>(&self, py: Python<'py>, texts: Vec<String>, pooling: &str) -> PyResult<Bound<'py, PyArray1<f32>>> {
        compute(py, |engine| self.0.embed(engine, &texts, pooling.parse()?))
            .map(|vectors| PyArray1::from_vec(py, vectors))
    }

    fn apply_chat_template(&self, py: Python<'_>, json: &str) -> PyResult<String> {
        detached(py, || self.0.apply_chat_template(&Conversation::from_json(json)?))
    }

    fn complete(
        &self,
        py: Python<'_>,
        prompts: Vec<Given>,
        options: Options,
        streams: usize,
    ) -> PyResult<Vec<CompletionFields>> {
        let mut batcher = compute(py, |engine| Ok(Batcher::new(&self.0, engine).with_max_streams(streams)))?;
        let mut completions = vec![None; prompts.len()];
        for (index, given) in prompts.into_iter().enumerate() {
            py.check_signals()?;
            let submit =
                || options.apply(&self.0, given).and_then(|(prompt, sampling)| batcher.submit(&prompt, &sampling));
            detached(py, submit).map_err(|error| match error.is_instance_of::<PyValueError>(py) {
                true => invalid(format!("prompt {index}: {}", error.value(py))),
                false => error,
            })?;
        }
        while !batcher.is_idle() {
            py.check_signals()?;
            for update in detached(py, || Ok(batcher.step()))? {
                completions[update.job as usize] = update.end.transpose().map_err(raise)?;
            }
        }
        let fields = |done: text::Completion| {
            let logprobs = done.logprobs.into_iter().map(|own| (own.logprob, own.top)).collect();
            (done.text, done.ids, done.finish_reason.to_string(), done.prompt_tokens, logprobs)
        };
        Ok(completions.into_iter().flatten().map(fields).collect())
    }

    fn read(&self, text: &str, state: &Bound<'_, State>) -> PyResult<()> {
        let (py, state) = (state.py(), &mut state.try_borrow_mut().map_err(state_in_use)?.0);
        compute(py, |engine| self.0.read(engine, text, state))
    }

    fn generate(&self, prompt: Given, state: &Bound<'_, State>, options: Options) -> PyResult<Generation> {
        let (py, State(state)) = (state.py(), State::copy(state)?);
        let pieces = compute(py, |engine| {
            let (prompt, sampling) = options.apply(&self.0, prompt)?;
            self.0.generate_prompt(engine, state, &prompt, &sampling)
        })?;
        Ok(Generation { pieces: pieces.into(), process: process::id() })
    }
}

#[pyclass(module = "linattn._linattn")]
pub struct Generation {
    /// Boxed, since it needs a stricter alignment than Python gives its objects.
    pieces: Box<text::Generation>,
    /// The process that has the threads of the engine in `pieces`.
    process: u32,
}

#[pymethods]
impl Generation {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(this: &Bound<'_, Self>) -> PyResult<Option<String>> {
        let Self { pieces, process } = &mut *this.try_borrow_mut().map_err(state_in_use)?;
        if *process != process::id() {
            return Err(invalid("a generation cannot go on in a forked child: start it there"));
        }
        detached(this.py(), || pieces.next().transpose())
    }
}
