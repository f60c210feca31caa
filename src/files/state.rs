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
    AttentionState, Error, Result, State,
    error::{check_finite, in_any_file, in_file},
    limits,
    model::Stack,
};

const FORMAT: &str = "linattn-state";
const FORMAT_VERSION: &str = "1";

/// The name and shape of the tensor that has the plain form of each stream.
fn contents(stack: &Stack, streams: usize) -> (&'static str, Vec<usize>) {
    if stack.keeps_last_hidden {
        return ("values", vec![streams, stack.state_len()]);
    }
    let layer = AttentionState::plain_shape(stack.layers[0].attention.layout.state_dims());
    ("sums", [streams, stack.layers.len()].into_iter().chain(layer).collect())
}

fn model_id(stack: &Stack) -> String {
    format!("{:032x}", stack.fingerprint)
}

/// Each method takes the same writer.
pub(crate) struct StateWriter {
    model: u128,
    shape: Vec<usize>,
    tokens: Vec<u64>,
}

impl StateWriter {
    /// Starts a file to which exactly `streams` states must be pushed.
    pub fn new(stack: &Stack, streams: usize, writer: &mut impl Write) -> Result<Self> {
        stack.check_streams()?;
        limits::at_most("the number of streams", streams as u64, limits::MAX_SEQUENCES as u64)?;
        let (name, shape) = contents(stack, streams);
        let middle = shape.iter().product::<usize>() * size_of::<f32>();
        let end = middle + streams * size_of::<u64>();
        let tensors = vec![
            (name.into(), TensorInfo { dtype: Dtype::F32, shape: shape.clone(), data_offsets: (0, middle) }),
            ("tokens".into(), TensorInfo { dtype: Dtype::I64, shape: vec![streams], data_offsets: (middle, end) }),
        ];
        let about = [("format", FORMAT), ("format_version", FORMAT_VERSION), ("model", &model_id(stack))];
        let about = HashMap::from(about.map(|(key, value)| (key.into(), value.into())));
        let header = Metadata::new(Some(about), tensors).map_err(io::Error::other)?;
        // By way of a sorted value, so that equal states give equal files.
        let mut header = serde_json::to_value(header).map_err(io::Error::from)?.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        writer.write_all(&(header.len() as u64).to_le_bytes())?;
        writer.write_all(&header)?;
        Ok(Self { model: stack.fingerprint, shape, tokens: Vec::new() })
    }

    pub fn push(&mut self, state: &State, writer: &mut impl Write) -> Result<()> {
        if state.model != self.model {
            return Err(Error::ForeignState);
        }
        let plain = state.export();
        check_finite("the state", &plain, self.tokens.len() * plain.len(), &self.shape)?;
        self.tokens.push(state.tokens());
        Ok(write_floats(writer, &plain)?)
    }

    pub fn finish(self, writer: &mut impl Write) -> Result<()> {
        assert_eq!(self.tokens.len(), self.shape[0]);
        Ok(self.tokens.iter().try_for_each(|count| writer.write_all(&count.to_le_bytes()))?)
    }
}

pub(super) fn write_all(stack: &Stack, states: &[impl Borrow<State>], writer: &mut impl Write) -> Result<()> {
    let mut file = StateWriter::new(stack, states.len(), writer)?;
    states.iter().try_for_each(|state| file.push(state.borrow(), writer))?;
    file.finish(writer)
}

pub(super) fn save(stack: &Stack, states: &[impl Borrow<State>], path: &Path) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write(|writer| write_all(stack, states, writer))?;
    file.commit()
}

pub(crate) struct StateReader<'a> {
    stack: &'a Stack,
    file: SafetensorsFile,
    contents: (&'static str, TensorInfo),
    tokens: TensorInfo,
}

impl<'a> StateReader<'a> {
    pub fn open(stack: &'a Stack, path: &Path) -> Result<Self> {
        in_file(path, || {
            stack.check_streams()?;
            Self::new(stack, SafetensorsFile::open(path)?)
        })
    }

    pub(super) fn new(stack: &'a Stack, file: SafetensorsFile) -> Result<Self> {
        let about = |key| file.header.metadata().as_ref().and_then(|about| about.get(key)).map_or("", String::as_str);
        if about("format") != FORMAT {
            return Err(Error::format("not a linattn state file"));
        }
        if about("format_version") != FORMAT_VERSION {
            let version = about("format_version");
            let reason =
                format!("state format_version {version:?} is not supported; this release reads {FORMAT_VERSION}");
            return Err(Error::format(reason));
        }
        if about("model") != model_id(stack) {
            return Err(Error::ForeignState);
        }

        let streams = file.header.info("tokens").and_then(|info| info.shape.first().copied()).unwrap_or(0);
        limits::at_most("the number of streams", streams as u64, limits::MAX_SEQUENCES as u64)?;
        let tensor = |name: &str, dtype, shape: &[usize]| match file.header.info(name) {
            Some(info) if info.dtype == dtype && info.shape == shape => Ok(info.clone()),
            _ => Err(Error::format(format!("the state file lacks a {dtype} tensor {name:?} of shape {shape:?}"))),
        };
        let tokens = tensor("tokens", Dtype::I64, &[streams])?;
        let (name, shape) = contents(stack, streams);
        let contents = (name, tensor(name, Dtype::F32, &shape)?);
        Ok(Self { stack, file, contents, tokens })
    }

    /// Fails unless the file holds `expected` streams.
    pub fn expect_streams(self, expected: usize) -> Result<Self> {
        let found = self.tokens.shape[0];
        if found != expected {
            let reason = format!("the number of streams in this state file is {found}, but {expected} must be resumed");
            return in_any_file(self.file.path.as_deref(), || Err(Error::invalid(reason)));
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
            limits::at_most("a stream's token count", tokens, AttentionState::MAX_TOKENS).map(|()| tokens)
        })?;
        let (mut state, mut plain) = (self.stack.new_state()?, vec![0.0; self.stack.state_len()]);
        self.file.read_floats(self.contents.0, &self.contents.1, stream * plain.len(), &mut plain)?;
        state.import(&plain, tokens);
        Ok(state)
    }

    pub fn read_all(&self) -> Result<Vec<State>> {
        (0..self.tokens.shape[0]).map(|stream| self.read(stream)).collect()
    }
}
