//! Tokenising, scoring, generating, and models on the Hugging Face hub.

use std::{path::PathBuf, process};

use linattn::text::{self, EncodeOptions, Sampling, Score, TextLoader};
use pyo3::prelude::*;

use crate::{
    engine::{compute, detached},
    error::{invalid, state_in_use},
    model::{Model, State},
};

#[pyfunction]
pub fn locate(py: Python<'_>, model: PathBuf, with_tokenizer: bool) -> PyResult<PathBuf> {
    detached(py, || if with_tokenizer { text::locate_with_tokenizer(model) } else { text::locate(model) })
}

/// Temperature, top-k, top-p, seed, and the most tokens.
type Options = (f32, Option<usize>, Option<f32>, Option<u64>, usize);

/// Log-likelihood, tokens, bytes, perplexity and bits per byte.
type ScoreFields = (f64, u64, u64, f64, f64);

#[pyclass(frozen, module = "linattn._linattn")]
pub struct TextModel(text::TextModel);

#[pymethods]
impl TextModel {
    #[new]
    fn new(py: Python<'_>, model: &Model, path: PathBuf, tokenizer: Option<PathBuf>) -> PyResult<Self> {
        let (model, loader) =
            (model.language()?.clone(), tokenizer.iter().fold(TextLoader::new(), TextLoader::tokenizer));
        detached(py, || loader.load_for(model, path)).map(Self)
    }

    fn start_token_ids(&self) -> &[u32] {
        self.0.start_token_ids()
    }

    fn end_token_ids(&self) -> &[u32] {
        self.0.end_token_ids()
    }

    fn encode(&self, py: Python<'_>, text: &str, start: bool, special: bool) -> PyResult<Vec<u32>> {
        detached(py, || self.0.encode_with(text, EncodeOptions::new().with_start(start).with_special(special)))
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>) -> PyResult<String> {
        detached(py, || self.0.decode(&ids))
    }

    fn score(&self, py: Python<'_>, documents: Vec<String>) -> PyResult<Vec<ScoreFields>> {
        let fields = |s: Score| (s.log_likelihood(), s.tokens(), s.bytes(), s.perplexity(), s.bits_per_byte());
        Ok(compute(py, |engine| self.0.score(engine, &documents))?.into_iter().map(fields).collect())
    }

    fn read(&self, text: &str, state: &Bound<'_, State>) -> PyResult<()> {
        let (py, state) = (state.py(), &mut state.try_borrow_mut().map_err(state_in_use)?.0);
        compute(py, |engine| self.0.read(engine, text, state))
    }

    fn generate(&self, prompt: &str, state: &Bound<'_, State>, options: Options) -> PyResult<Generation> {
        let (temperature, top_k, top_p, seed, max_tokens) = options;
        let sampling = Sampling::new().with_temperature(temperature).with_max_tokens(max_tokens);
        let sampling = top_k.into_iter().fold(sampling, Sampling::with_top_k);
        let sampling = top_p.into_iter().fold(sampling, Sampling::with_top_p);
        let sampling = seed.into_iter().fold(sampling, Sampling::with_seed);
        let (py, State(state)) = (state.py(), State::copy(state)?);
        let pieces = compute(py, |engine| self.0.generate_after(engine, state, prompt, &sampling))?;
        Ok(Generation { pieces, process: process::id() })
    }
}

#[pyclass(module = "linattn._linattn")]
pub struct Generation {
    pieces: text::Generation,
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
