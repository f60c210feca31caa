//! Both kinds of model, and their streams.

use std::path::PathBuf;

use linattn::{Batch, Config, Labelled, LanguageModel, Loader, Output};
use numpy::prelude::*;
use pyo3::prelude::*;

use crate::{
    abandon::abandonable,
    arrays::{Array, counts, dense},
    engine::{compute, detached},
    error::{check_shape, invalid, raise, state_in_use},
    outputs::empty,
};

enum Kind {
    Vectors(linattn::Model),
    Language(LanguageModel),
}

/// Evaluates an expression for whichever kind a [`Model`] is.
macro_rules! either {
    ($this:expr, |$model:ident| $body:expr) => {
        match &$this.0 {
            Kind::Vectors($model) => $body,
            Kind::Language($model) => $body,
        }
    };
}

#[pyclass(frozen, module = "linattn._linattn")]
pub struct Model(Kind);

#[pyclass(module = "linattn._linattn")]
pub struct State(pub linattn::State);

type States<'py> = Vec<Bound<'py, State>>;

#[pymethods]
impl State {
    fn tokens(this: &Bound<'_, Self>) -> PyResult<u64> {
        Ok(this.try_borrow().map_err(state_in_use)?.0.tokens())
    }

    fn id(this: &Bound<'_, Self>) -> PyResult<Option<String>> {
        Ok(this.try_borrow().map_err(state_in_use)?.0.id().map(String::from))
    }

    fn set_id(this: &Bound<'_, Self>, id: &str) -> PyResult<()> {
        this.try_borrow_mut().map_err(state_in_use)?.0.set_id(id).map_err(raise)
    }

    pub fn copy(this: &Bound<'_, Self>) -> PyResult<Self> {
        let state = &this.try_borrow().map_err(state_in_use)?.0;
        detached(this.py(), || state.try_clone()).map(Self)
    }
}

fn reading<T>(states: &States<'_>, work: impl FnOnce(&[&linattn::State]) -> PyResult<T>) -> PyResult<T> {
    let guards = states.iter().map(Bound::try_borrow).collect::<Result<Vec<_>, _>>().map_err(state_in_use)?;
    work(&guards.iter().map(|state| &state.0).collect::<Vec<_>>())
}

fn changing(states: &States<'_>, work: impl FnOnce(&mut [&mut linattn::State]) -> PyResult<()>) -> PyResult<()> {
    let guards = states.iter().map(Bound::try_borrow_mut).collect::<Result<Vec<_>, _>>();
    let mut guards = guards.map_err(|_| invalid("a state is given twice, or is in use by another call"))?;
    work(&mut guards.iter_mut().map(|state| &mut state.0).collect::<Vec<_>>())
}

/// `lengths` and `cu_seqlens`.
type Ragged<'py> = (Option<Array<'py, i64>>, Option<Array<'py, i64>>);

/// How an input's tokens divide into sequences.
struct Layout {
    /// `[tokens]` or `[batch, tokens]`.
    axes: Vec<usize>,
    rows: usize,
    tokens: usize,
    lengths: Option<Vec<usize>>,
    cu_seqlens: Option<Vec<usize>>,
}

impl Layout {
    fn new(axes: &[usize], (lengths, cu_seqlens): Ragged<'_>) -> PyResult<Self> {
        let (rows, tokens) = if let [rows, tokens] = *axes { (rows, tokens) } else { (1, axes[0]) };
        let (lengths, cu_seqlens) = (counts("lengths", lengths)?, counts("cu_seqlens", cu_seqlens)?);
        if cu_seqlens.is_some() && (rows != 1 || lengths.is_some()) {
            return Err(invalid("cu_seqlens needs a batch of one, and no lengths"));
        }
        lengths.iter().try_for_each(|lengths| check_shape("lengths", &[lengths.len()], &[rows]))?;
        Ok(Self { axes: axes.into(), rows, tokens, lengths, cu_seqlens })
    }

    fn of_ids(axes: &[usize], ragged: Ragged<'_>) -> PyResult<Self> {
        if !matches!(axes.len(), 1 | 2) {
            return Err(invalid(format!("ids: expected shape [tokens] or [batch, tokens], found {axes:?}")));
        }
        Self::new(axes, ragged)
    }

    /// The axes of an output with a row for each sequence.
    fn sequence_axes(&self) -> Vec<usize> {
        let packed = self.cu_seqlens.as_ref().map(|offsets| vec![offsets.len().saturating_sub(1)]);
        packed.unwrap_or_else(|| self.axes[..self.axes.len() - 1].to_vec())
    }

    fn output_shape(&self, config: &Config) -> Vec<usize> {
        let axes = if config.is_pooled() { self.sequence_axes() } else { self.axes.clone() };
        [axes, vec![config.output_width()]].concat()
    }

    fn batch<'a, T>(&'a self, x: &'a [T]) -> Batch<'a, T> {
        match (&self.lengths, &self.cu_seqlens) {
            (Some(lengths), _) => Batch::padded(x, lengths, self.tokens),
            (None, Some(offsets)) => Batch::packed(x, offsets),
            (None, None) => Batch::new(x, self.rows, self.tokens),
        }
    }

    /// The ids as the library takes them. Padding may hold anything, as -100 for one.
    fn narrow(&self, ids: &[i64]) -> PyResult<Vec<u32>> {
        let narrow = |(at, &id)| {
            let (row, token): (usize, usize) = (at / self.tokens, at % self.tokens);
            let is_padding = self.lengths.as_ref().is_some_and(|lengths| token >= lengths[row]);
            let outside = |_| invalid(format!("token id {id} at position [{row}, {token}] is outside the vocabulary"));
            if is_padding { Ok(0) } else { u32::try_from(id).map_err(outside) }
        };
        ids.iter().enumerate().map(narrow).collect()
    }
}

impl Model {
    pub fn language(&self) -> PyResult<&LanguageModel> {
        match &self.0 {
            Kind::Language(model) => Ok(model),
            Kind::Vectors(_) => Err(invalid("this model is not a language model")),
        }
    }

    fn plain(&self) -> PyResult<&linattn::Model> {
        match &self.0 {
            Kind::Vectors(model) => Ok(model),
            Kind::Language(_) => Err(invalid("this model is a language model")),
        }
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        config: Option<PathBuf>,
        prefix: String,
        precision: Option<String>,
        quantize: Option<String>,
    ) -> PyResult<Self> {
        abandonable(py, move || {
            let loader = config.into_iter().fold(Loader::new().prefix(prefix), Loader::config_file);
            let loader = precision.map(|name| name.parse()).transpose()?.into_iter().fold(loader, Loader::precision);
            let loader = quantize.map(|name| name.parse()).transpose()?.into_iter().fold(loader, Loader::quantize);
            // If the config cannot be read, the loader says why, or finds a likelier cause.
            match loader.is_language_model(&path) {
                Ok(true) => loader.load_language_model(path).map(Kind::Language),
                _ => loader.load(path).map(Kind::Vectors),
            }
        })
        .map(Self)
    }

    #[staticmethod]
    fn check_config(json: &str) -> PyResult<()> {
        Config::from_json(json).map(drop).map_err(raise)
    }

    /// The input's width, the vocabulary's size if the input is ids, the output's width, and whether it is pooled.
    fn ends(&self) -> PyResult<(usize, Option<usize>, usize, bool)> {
        let config = self.plain()?.config();
        Ok((config.input_width(), config.vocab_size(), config.output_width(), config.is_pooled()))
    }

    fn precision(&self) -> String {
        either!(self, |model| model.precision()).to_string()
    }

    fn warnings(&self) -> Vec<String> {
        self.language().map_or(Vec::new(), |model| model.warnings().to_vec())
    }

    fn context_length(&self) -> PyResult<Option<u64>> {
        self.language().map(LanguageModel::context_length)
    }

    fn d_model(&self) -> usize {
        match &self.0 {
            Kind::Vectors(model) => model.config().d_model(),
            Kind::Language(model) => model.d_model(),
        }
    }

    fn is_language(&self) -> bool {
        matches!(self.0, Kind::Language(_))
    }

    /// A classifier's labels, and whether each token gets one.
    fn classifier(&self) -> PyResult<Option<(Vec<String>, bool)>> {
        Ok(self.language()?.classifier().map(|own| (own.labels.clone(), own.labelled == Labelled::Tokens)))
    }

    fn vocab_size(&self) -> PyResult<usize> {
        self.language().map(LanguageModel::vocab_size)
    }

    fn fingerprint(&self) -> String {
        format!("{:032x}", either!(self, |model| model.fingerprint()))
    }

    fn run<'py>(
        &self,
        x: Array<'py, f32>,
        ragged: Ragged<'py>,
        states: Option<States<'py>>,
    ) -> PyResult<Array<'py, f32>> {
        let model = self.plain()?;
        let (py, width) = (x.py(), model.config().input_width());
        let layout = match x.shape() {
            [axes @ .., last] if *last == width && matches!(axes.len(), 1 | 2) => Layout::new(axes, ragged)?,
            found => {
                let expected = format!("[tokens, {width}] or [batch, tokens, {width}]");
                return Err(invalid(format!("x: expected shape {expected}, found {found:?}")));
            }
        };
        let (values, (out, mut y)) = (dense("x", &x)?, empty(py, &layout.output_shape(model.config()))?);
        let (batch, y) = (layout.batch(values.as_slice()?), y.as_slice_mut()?);
        match states {
            None => compute(py, |engine| model.forward_into(engine, batch, y)),
            Some(states) => changing(&states, |all| compute(py, |engine| model.advance_into(engine, batch, all, y))),
        }?;
        Ok(out)
    }

    /// `run` for a model whose input is an embedding.
    fn run_embedded<'py>(
        &self,
        ids: Array<'py, i64>,
        ragged: Ragged<'py>,
        states: Option<States<'py>>,
    ) -> PyResult<Array<'py, f32>> {
        let (py, model, layout) = (ids.py(), self.plain()?, Layout::of_ids(ids.shape(), ragged)?);
        let ids = layout.narrow(dense("ids", &ids)?.as_slice()?)?;
        let (out, mut y) = empty(py, &layout.output_shape(model.config()))?;
        let (batch, y) = (layout.batch(&ids), y.as_slice_mut()?);
        match states {
            None => compute(py, |engine| model.forward_ids_into(engine, batch, y)),
            Some(states) => {
                changing(&states, |all| compute(py, |engine| model.advance_ids_into(engine, batch, all, y)))
            }
        }?;
        Ok(out)
    }

    fn run_ids<'py>(
        &self,
        ids: Array<'py, i64>,
        ragged: Ragged<'py>,
        states: Option<States<'py>>,
        output: &str,
    ) -> PyResult<Array<'py, f32>> {
        let (py, model, axes) = (ids.py(), self.language()?, ids.shape().to_vec());
        let layout = Layout::of_ids(&axes, ragged)?;
        if let (Some(own), "logits", None) = (model.classifier(), output, &states) {
            let axes = if own.labelled == Labelled::Tokens { axes } else { layout.sequence_axes() };
            let (ids, (out, mut y)) =
                (layout.narrow(dense("ids", &ids)?.as_slice()?)?, empty(py, &[axes, vec![own.labels.len()]].concat())?);
            let batch = layout.batch(&ids);
            y.as_slice_mut()?.copy_from_slice(&compute(py, |engine| model.label_logits(engine, batch))?);
            return Ok(out);
        }
        let (output, mut shape, width) = match output {
            "logits" => (Output::Logits, axes, Some(model.vocab_size())),
            "last_logits" => (Output::LastLogits, layout.sequence_axes(), Some(model.vocab_size())),
            "hidden" => (Output::Hidden, axes, Some(model.d_model())),
            "log_likelihoods" => (Output::LogLikelihoods, axes, None),
            _ => {
                return Err(invalid(format!(
                    "output is {output:?}, not logits, last_logits, hidden or log_likelihoods"
                )));
            }
        };
        shape.extend(width);
        let (ids, (out, mut y)) = (layout.narrow(dense("ids", &ids)?.as_slice()?)?, empty(py, &shape)?);
        let (batch, y) = (layout.batch(&ids), y.as_slice_mut()?);
        match states {
            None => compute(py, |engine| model.forward_into(engine, batch, output, y)),
            Some(states) => {
                changing(&states, |all| compute(py, |engine| model.advance_into(engine, batch, output, all, y)))
            }
        }?;
        Ok(out)
    }

    fn new_state(&self) -> PyResult<State> {
        either!(self, |model| model.new_state()).map(State).map_err(raise)
    }

    fn save_states(&self, py: Python<'_>, states: States<'_>, path: PathBuf) -> PyResult<()> {
        reading(&states, |states| detached(py, || either!(self, |model| model.save_states(states, path))))
    }

    fn load_state(&self, py: Python<'_>, path: PathBuf) -> PyResult<State> {
        detached(py, || either!(self, |model| model.load_state(path))).map(State)
    }

    fn load_states(&self, py: Python<'_>, path: PathBuf) -> PyResult<Vec<State>> {
        Ok(detached(py, || either!(self, |model| model.load_states(path)))?.into_iter().map(State).collect())
    }

    fn states_to_bytes(&self, py: Python<'_>, states: States<'_>) -> PyResult<Vec<u8>> {
        reading(&states, |states| detached(py, || either!(self, |model| model.states_to_bytes(states))))
    }

    fn states_from_bytes(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<Vec<State>> {
        Ok(detached(py, || either!(self, |model| model.states_from_bytes(bytes)))?.into_iter().map(State).collect())
    }
}
