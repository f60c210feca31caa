//! Streams a batch through a model in windows of bounded size.

use std::{
    io::{self, Read},
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant},
};

use super::{
    Settings,
    input::{Input, MAX_UNSTREAMED_VALUES},
    npy,
    streams::Streams,
    verify::Verifier,
};
use crate::{
    Engine, Result, State,
    error::{check_finite, in_file, try_resize},
    files::{AtomicFile, outputs, write_floats},
    limits,
    model::{AnyBatch, Network, Spans, StateWriter},
    nn::ends::TokenBuffer,
};

/// Values in a window of input, and again of output and of states: 16 MB each.
const WINDOW_VALUES: usize = 1 << 22;

/// The reference holds many times as much per value, so its windows are smaller.
const VERIFIED_WINDOW_VALUES: usize = WINDOW_VALUES / 16;

/// Bounds the bookkeeping of a window of tiny sequences.
const WINDOW_SEQUENCES: usize = 1 << 14;

pub(crate) struct Report {
    /// What errors call the input.
    pub name: PathBuf,
    pub shape: Vec<usize>,
    pub tokens: u64,
    /// In the model.
    pub computing: Duration,
    /// What became of the streams, if they have ids.
    pub streams: Option<String>,
    /// How the result compares with the reference, if it was compared.
    pub verdict: Option<String>,
}

/// `progress` is told how many tokens are done, and how many there are.
pub(crate) fn run(
    engine: &Engine,
    network: &Network,
    settings: &Settings,
    progress: &dyn Fn(u64, u64),
) -> Result<Report> {
    let mut windows = Windows::new(settings, engine, network, progress)?;
    progress(0, windows.all_tokens);
    let mut first = 0;
    while first < windows.input.sequences {
        let group = windows.group_from(first);
        first = group.end;
        let ran = windows.run_group(group);
        windows.check_unchanged().and(ran)?;
    }
    let Windows { mut input, lengths, streams, state_out, output, verifier, all_tokens, computing, count, .. } =
        windows;
    if count > 1 {
        let tokens = input.tokens;
        input.check_by_reading_again(|sequence| lengths.as_ref().map_or(tokens, |lengths| lengths[sequence]))?;
    }

    let verdict = verifier.verdict()?;
    let state_file = state_out.map(|(writer, file)| streams.finish(writer, file)).transpose()?;
    outputs::commit(output.into_iter().chain(state_file).collect())?;
    Ok(Report {
        name: input.name,
        shape: input.shape,
        tokens: all_tokens,
        computing,
        streams: streams.report(),
        verdict,
    })
}

struct Windows<'a> {
    engine: &'a Engine,
    network: &'a Network,
    input: Input,
    lengths: Option<Vec<usize>>,
    streams: Streams<'a>,
    state_out: Option<(StateWriter, AtomicFile)>,
    output: Option<AtomicFile>,
    verifier: Verifier<'a>,
    /// A whole number of chunks, so that windows do not change the result's bits.
    window_tokens: usize,
    /// How many have been run.
    count: usize,
    x: TokenBuffer,
    y: Vec<f32>,
    progress: &'a dyn Fn(u64, u64),
    done_tokens: u64,
    all_tokens: u64,
    computing: Duration,
}

impl<'a> Windows<'a> {
    /// Opens and checks every file before any work.
    fn new(
        settings: &Settings,
        engine: &'a Engine,
        network: &'a Network,
        progress: &'a dyn Fn(u64, u64),
    ) -> Result<Self> {
        let (width, output_width) = (network.input.width(), network.output_width());
        let input =
            settings.input.as_ref().map_or_else(|| Ok(Input::generated(network)), |path| Input::open(path, network))?;
        let Input { sequences, tokens, .. } = input;
        let lengths = settings.lengths.as_ref().map(|path| npy::read_lengths(path, sequences, tokens)).transpose()?;
        let real_tokens = lengths.as_ref().map_or(sequences * tokens, |lengths| lengths.iter().sum());
        let widest = if network.output.is_pooled { width } else { width.max(output_width) };
        if network.is_bidirectional() {
            let longest =
                lengths.as_ref().and_then(|lengths| lengths.iter().copied().max()).unwrap_or(tokens.min(real_tokens));
            let what = "the number of values in one bidirectional sequence";
            in_file(&input.name, || limits::at_most(what, (longest * widest) as u64, MAX_UNSTREAMED_VALUES))?;
        }
        let streams = Streams::open(settings, network, sequences)?;
        let end_of = |sequence: usize| {
            streams.saved_tokens(sequence) + lengths.as_ref().map_or(tokens, |lengths| lengths[sequence]) as u64
        };
        (0..sequences).try_for_each(|sequence| network.check_context(sequence, end_of(sequence)))?;

        outputs::clean_up_on_interrupt();
        let read_only: Vec<_> =
            settings.protected.iter().chain(&settings.lengths).chain(&settings.stream_ids).cloned().collect();
        let create = |path: &Option<PathBuf>, earlier: &Option<PathBuf>, other_input: &Option<PathBuf>| {
            let protected = read_only.iter().chain(other_input);
            path.as_ref().map(|path| outputs::create_over(path, earlier.as_deref(), protected)).transpose()
        };
        let state_out = create(&settings.state_out, &settings.state_in, &settings.input)?;
        let mut output = create(&settings.output, &settings.input, &settings.state_in)?;
        let start = |mut file: AtomicFile| {
            file.write(|to| streams.start_file((0..sequences).map(end_of), to)).map(|new| (new, file))
        };
        let state_out = state_out.map(start).transpose()?;
        let output_shape = input.output_shape(network);
        output.iter_mut().try_for_each(|file| file.write(|writer| npy::write_header(writer, &output_shape)))?;

        let (verified, window_values) = match settings.verify {
            true => (usize::MAX, VERIFIED_WINDOW_VALUES),
            false => (usize::from(settings.input.is_none()), WINDOW_VALUES),
        };
        let window_tokens =
            window_values.div_ceil(network.width()).min(WINDOW_VALUES.div_ceil(width.max(output_width)));
        Ok(Self {
            engine,
            network,
            input,
            lengths,
            streams,
            state_out,
            output,
            verifier: Verifier::new(network, verified),
            window_tokens: window_tokens
                .next_multiple_of(network.chunk(engine.tuned_for(network.tuning_key).chunk_size())),
            count: 0,
            x: network.input.new_buffer(),
            y: Vec::new(),
            progress,
            done_tokens: 0,
            all_tokens: real_tokens as u64,
            computing: Duration::ZERO,
        })
    }

    fn length(&self, sequence: usize) -> usize {
        self.lengths.as_ref().map_or(self.input.tokens, |lengths| lengths[sequence])
    }

    /// Of the files that are read bit by bit.
    fn check_unchanged(&self) -> Result<()> {
        self.input.check_unchanged()?;
        self.streams.check_unchanged()
    }

    fn has_state_files(&self) -> bool {
        self.streams.has_file() || self.state_out.is_some()
    }

    /// As many whole sequences as fit in a window, or else one.
    fn group_from(&self, first: usize) -> Range<usize> {
        // A state that grows may be of any size.
        let states = if self.network.has_caches { 1 } else { WINDOW_VALUES / self.network.state_len() };
        let most = if self.has_state_files() { states } else { usize::MAX };
        let mut tokens = 0;
        let fitting = (first..self.input.sequences).take(most.min(WINDOW_SEQUENCES)).take_while(|&sequence| {
            // Even an empty sequence has a pooled row.
            tokens += self.length(sequence).max(self.network.output.is_pooled.into());
            tokens <= self.window_tokens
        });
        first..first + fitting.count().max(1)
    }

    fn run_group(&mut self, group: Range<usize>) -> Result<()> {
        let first_length = self.length(group.start);
        let in_pieces = first_length > self.window_tokens && !self.network.is_bidirectional();
        let start_state = |sequence| self.streams.saved(sequence)?.map_or_else(|| self.network.new_state(), Ok);
        let needs_states = in_pieces || self.has_state_files();
        let mut states =
            needs_states.then(|| group.clone().map(start_state).collect::<Result<Vec<_>>>()).transpose()?;

        if in_pieces {
            for start in (0..first_length).step_by(self.window_tokens) {
                self.run_window(group.clone(), start..start + self.window_tokens, states.as_deref_mut())?;
            }
        } else {
            self.run_window(group, 0..self.input.tokens, states.as_deref_mut())?;
        }
        let Some((writer, file)) = &mut self.state_out else { return Ok(()) };
        file.write(|to| states.iter().flatten().try_for_each(|state| writer.push(state, to)))
    }

    /// Reads, computes, checks and writes the real tokens that each of `sequences` has in `tokens`.
    fn run_window(
        &mut self,
        sequences: Range<usize>,
        tokens: Range<usize>,
        states: Option<&mut [State]>,
    ) -> Result<()> {
        let (engine, network) = (self.engine, self.network);
        let (input_width, width) = (network.input.width(), network.output_width());
        let (mut offsets, mut pieces) = (vec![0], Vec::new());
        for (i, sequence) in sequences.enumerate() {
            let tokens = tokens.start..tokens.end.min(self.length(sequence));
            offsets.push(offsets[i] + tokens.len());
            pieces.push((sequence, tokens, offsets[i]..offsets[i + 1]));
        }
        let rows = offsets[pieces.len()];
        let pooled = self.network.output.is_pooled;
        let output_rows = if pooled { pieces.len() } else { rows };
        self.x.resize(rows * input_width)?;
        try_resize(&mut self.y, output_rows * width)?;
        for (sequence, tokens, at) in pieces.iter().cloned() {
            self.input.read(sequence, tokens, &mut self.x, at)?;
        }
        self.check_unchanged()?;
        self.count += 1;

        let started = Instant::now();
        network.advance(
            engine,
            AnyBatch { x: self.x.tokens(), spans: Spans::packed(&offsets) },
            states,
            &mut self.y,
        )?;
        self.computing += started.elapsed();

        let shape = self.input.output_shape(self.network);
        for (i, (sequence, tokens, at)) in pieces.into_iter().enumerate() {
            let (own, row) =
                if pooled { (i..i + 1, sequence) } else { (at.clone(), self.input.row(sequence, tokens.start)) };
            let (x, y, first) =
                (self.x.tokens().rows(at, input_width), &self.y[own.start * width..own.end * width], row * width);
            in_file(&self.input.name, || check_finite("the model overflowed: its output", y, first, &shape))?;
            if self.verifier.covers(sequence) {
                let start = self.streams.saved(sequence)?;
                engine.install(|| self.verifier.compare(sequence, start.as_ref(), x, y))?;
            }
            let is_last = tokens.end == self.length(sequence);
            let padding = if is_last && !pooled { self.input.tokens - tokens.end } else { 0 };
            if let Some(file) = self.output.as_mut().filter(|_| is_last || !pooled) {
                file.write(|writer| {
                    write_floats(writer, y)?;
                    Ok(io::copy(&mut io::repeat(0).take((padding * width * size_of::<f32>()) as u64), writer)?)
                })?;
            }
        }
        self.done_tokens += rows as u64;
        (self.progress)(self.done_tokens, self.all_tokens);
        Ok(())
    }
}
