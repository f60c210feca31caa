//! State files, read and written one stream at a time. `docs/streams.md` has the format.

use std::{
    borrow::Borrow,
    collections::HashMap,
    io::{self, Read, Write},
    path::Path,
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::{atomic::AtomicFile, encoding::write_floats, safetensors::SafetensorsFile};
use crate::{
    AttentionState, Error, Model, Result, State,
    error::{check_finite, in_file},
    limits,
};

const FORMAT: &str = "linattn-state";
const FORMAT_VERSION: &str = "1";

/// More tokens than any stream will have, and far from overflowing the count.
const MAX_TOKENS: u64 = 1 << 62;

/// The shape of the `sums` tensor.
fn sums_shape(model: &Model, streams: usize) -> Vec<usize> {
    [streams, model.config().n_layers()].into_iter().chain(AttentionState::plain_shape(model.state_dims())).collect()
}

fn model_id(model: &Model) -> String {
    format!("{:032x}", model.fingerprint)
}

pub(crate) struct StateWriter<'a> {
    model: &'a Model,
    file: AtomicFile,
    shape: Vec<usize>,
    tokens: Vec<u64>,
}

impl<'a> StateWriter<'a> {
    /// Starts a file to which exactly `streams` states must be pushed.
    pub fn new(model: &'a Model, mut file: AtomicFile, streams: usize) -> Result<Self> {
        let shape = sums_shape(model, streams);
        file.write(|writer| {
            model.check_streams()?;
            limits::at_most("the number of streams", streams as u64, limits::MAX_SEQUENCES as u64)?;
            let middle = shape.iter().product::<usize>() * size_of::<f32>();
            let end = middle + streams * size_of::<u64>();
            let tensors = vec![
                ("sums".into(), TensorInfo { dtype: Dtype::F32, shape: shape.clone(), data_offsets: (0, middle) }),
                ("tokens".into(), TensorInfo { dtype: Dtype::I64, shape: vec![streams], data_offsets: (middle, end) }),
            ];
            let about = [("format", FORMAT), ("format_version", FORMAT_VERSION), ("model", &model_id(model))];
            let about = HashMap::from(about.map(|(key, value)| (key.into(), value.into())));
            let header = Metadata::new(Some(about), tensors).map_err(io::Error::other)?;
            // By way of a sorted value, so that equal states give equal files.
            let mut header = serde_json::to_value(header).map_err(io::Error::from)?.to_string().into_bytes();
            header.resize(header.len().next_multiple_of(8), b' ');
            writer.write_all(&(header.len() as u64).to_le_bytes())?;
            Ok(writer.write_all(&header)?)
        })?;
        Ok(Self { model, file, shape, tokens: Vec::new() })
    }

    pub fn push(&mut self, state: &State) -> Result<()> {
        self.file.write(|writer| {
            if state.model != self.model.fingerprint {
                return Err(Error::ForeignState);
            }
            let mut plain = Vec::new();
            state.layers.iter().for_each(|layer| layer.export(&mut plain));
            check_finite("the state", &plain, self.tokens.len() * plain.len(), &self.shape)?;
            self.tokens.push(state.tokens());
            Ok(write_floats(writer, &plain)?)
        })
    }

    /// The whole file, ready to commit.
    pub fn finish(mut self) -> Result<AtomicFile> {
        assert_eq!(self.tokens.len(), self.shape[0]);
        self.file
            .write(|writer| Ok(self.tokens.iter().try_for_each(|count| writer.write_all(&count.to_le_bytes()))?))?;
        Ok(self.file)
    }
}

pub(crate) struct StateReader<'a> {
    model: &'a Model,
    file: SafetensorsFile,
    sums: TensorInfo,
    tokens: TensorInfo,
}

impl<'a> StateReader<'a> {
    pub fn open(model: &'a Model, path: &Path) -> Result<Self> {
        in_file(path, || {
            model.check_streams()?;
            let file = SafetensorsFile::open(path)?;
            let about =
                |key| file.header.metadata().as_ref().and_then(|about| about.get(key)).map_or("", String::as_str);
            if about("format") != FORMAT {
                return Err(Error::format("not a linattn state file"));
            }
            if about("format_version") != FORMAT_VERSION {
                let version = about("format_version");
                let reason =
                    format!("state format_version {version:?} is not supported; this release reads {FORMAT_VERSION}");
                return Err(Error::format(reason));
            }
            if about("model") != model_id(model) {
                return Err(Error::ForeignState);
            }

            let streams = file.header.info("tokens").and_then(|info| info.shape.first().copied()).unwrap_or(0);
            limits::at_most("the number of streams", streams as u64, limits::MAX_SEQUENCES as u64)?;
            let tensor = |name: &str, dtype, shape: &[usize]| match file.header.info(name) {
                Some(info) if info.dtype == dtype && info.shape == shape => Ok(info.clone()),
                _ => Err(Error::format(format!("the state file lacks a {dtype} tensor {name:?} of shape {shape:?}"))),
            };
            let tokens = tensor("tokens", Dtype::I64, &[streams])?;
            let sums = tensor("sums", Dtype::F32, &sums_shape(model, streams))?;
            Ok(Self { model, file, sums, tokens })
        })
    }

    /// Fails unless the file holds `expected` streams.
    pub fn expect_streams(self, expected: usize) -> Result<Self> {
        let found = self.tokens.shape[0];
        if found != expected {
            let reason = format!("the number of streams in this state file is {found}, but {expected} must be resumed");
            return in_file(&self.file.path, || Err(Error::invalid(reason)));
        }
        Ok(self)
    }

    pub fn read(&self, stream: usize) -> Result<State> {
        let tokens = self.file.read_at(&self.tokens, stream * size_of::<u64>(), |file| {
            let mut bytes = [0; 8];
            file.read_exact(&mut bytes)?;
            let tokens = i64::from_le_bytes(bytes);
            let tokens =
                u64::try_from(tokens).map_err(|_| Error::format(format!("a stream's token count is {tokens}")))?;
            limits::at_most("a stream's token count", tokens, MAX_TOKENS).map(|()| tokens)
        })?;
        let mut state = self.model.new_state()?;
        let mut plain = vec![0.0; self.sums.shape[2..].iter().product()];
        for (index, layer) in state.layers.iter_mut().enumerate() {
            self.file.read_floats(
                "sums",
                &self.sums,
                (stream * self.sums.shape[1] + index) * plain.len(),
                &mut plain,
            )?;
            layer.import(&plain, tokens);
        }
        Ok(state)
    }
}

impl Model {
    /// Saves one stream. An existing file is replaced atomically, or left as it was.
    pub fn save_state(&self, state: &State, path: impl AsRef<Path>) -> Result<()> {
        self.save_states(&[state], path)
    }

    /// Saves many streams in one file, as [`save_state`](Self::save_state) does.
    pub fn save_states(&self, states: &[impl Borrow<State>], path: impl AsRef<Path>) -> Result<()> {
        let mut writer = StateWriter::new(self, AtomicFile::create(path.as_ref())?, states.len())?;
        states.iter().try_for_each(|state| writer.push(state.borrow()))?;
        writer.finish()?.commit()
    }

    /// Loads a file of one stream. It must come from a model with the same config and weights.
    pub fn load_state(&self, path: impl AsRef<Path>) -> Result<State> {
        StateReader::open(self, path.as_ref())?.expect_streams(1)?.read(0)
    }

    /// Loads every stream of a file, as [`load_state`](Self::load_state) does.
    pub fn load_states(&self, path: impl AsRef<Path>) -> Result<Vec<State>> {
        let reader = StateReader::open(self, path.as_ref())?;
        (0..reader.tokens.shape[0]).map(|stream| reader.read(stream)).collect()
    }
}
