//! `linattn run`: streams a batch through a model in windows of bounded size.

use std::{
    io::{self, Read},
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    any_model::AnyModel,
    args::RunArgs,
    info::describe,
    input::{Input, MAX_UNSTREAMED_VALUES},
    npy,
    streams::Streams,
    table,
    verify::Verifier,
};
use crate::{
    Config, Engine, Model, Result, State,
    error::{check_finite, in_file},
    files::{AtomicFile, outputs, write_floats},
    limits,
    model::StateWriter,
};

/// Values in a window of input, and again of output and of states: 16 MB each.
const WINDOW_VALUES: usize = 1 << 22;

/// The reference holds many times as much per value, so its windows are smaller.
const VERIFIED_WINDOW_VALUES: usize = WINDOW_VALUES / 16;

/// Bounds the bookkeeping of a window of tiny sequences.
const WINDOW_SEQUENCES: usize = 1 << 14;

pub(super) fn run(args: &RunArgs) -> Result<String> {
    let started = Instant::now();
    let engine = args.engine.build()?;
    let (model, origin) = match AnyModel::from_args(&args.model)? {
        Some(model) => (model, ""),
        None => (AnyModel::Plain(Model::seeded(&Config::new(512, 8), 0)?.into()), " (built in, with seeded weights)"),
    };
    let mut job = Job::new(args, &engine, &model)?;
    job.progress.tick();
    let mut first = 0;
    while first < job.input.sequences {
        let group = job.group_from(first);
        first = group.end;
        let ran = job.run_group(group);
        job.check_unchanged().and(ran)?;
    }
    if job.windows > 1 {
        let (lengths, tokens) = (job.lengths.as_ref(), job.input.tokens);
        job.input.check_by_reading_again(|sequence| lengths.map_or(tokens, |lengths| lengths[sequence]))?;
    }

    let verdict = job.verifier.verdict()?;
    let state_file = job.state_out.map(|(writer, file)| job.streams.finish(writer, file)).transpose()?;
    outputs::commit(job.output.into_iter().chain(state_file).collect())?;

    let (tokens, seconds) = (job.progress.position(), job.computing.as_secs_f64());
    let rate = if tokens == 0 { 0.0 } else { tokens as f64 / seconds };
    let mut rows = vec![
        ("model", format!("{}{origin}", describe(&model))),
        ("input", format!("{}: {:?}, {tokens} tokens", job.input.name.display(), job.input.shape)),
        ("back end", engine.backend().to_string()),
        ("threads", engine.threads().to_string()),
        ("speed", format!("{rate:.0} tokens/s, {:.1} GFLOP/s", rate * model.flops_per_token() as f64 / 1e9)),
        (
            "time",
            format!("{:.1} ms in the model, {:.1} ms in all", seconds * 1e3, started.elapsed().as_secs_f64() * 1e3),
        ),
    ];
    rows.extend(job.streams.report().map(|line| ("streams", line)));
    rows.extend(verdict.map(|line| ("verified", line)));
    Ok(table(&rows))
}

struct Job<'a> {
    engine: &'a Engine,
    model: &'a AnyModel,
    input: Input,
    lengths: Option<Vec<usize>>,
    streams: Streams<'a>,
    state_out: Option<(StateWriter, AtomicFile)>,
    output: Option<AtomicFile>,
    verifier: Verifier<'a>,
    /// A whole number of chunks, so that windows do not change the result's bits.
    window_tokens: usize,
    /// How many have been run.
    windows: usize,
    x: Vec<f32>,
    y: Vec<f32>,
    progress: ProgressBar,
    computing: Duration,
}

impl<'a> Job<'a> {
    /// Opens and checks every file before any work.
    fn new(args: &RunArgs, engine: &'a Engine, model: &'a AnyModel) -> Result<Self> {
        let (stack, [width, output_width]) = (model.stack(), model.widths());
        let input = args.input.as_ref().map_or_else(|| Ok(Input::generated(model)), |path| Input::open(path, model))?;
        let Input { sequences, tokens, .. } = input;
        let lengths = args.lengths.as_ref().map(|path| npy::read_lengths(path, sequences, tokens)).transpose()?;
        let real_tokens = lengths.as_ref().map_or(sequences * tokens, |lengths| lengths.iter().sum());
        let widest = if model.is_pooled() { width } else { width.max(output_width) };
        if stack.is_bidirectional() {
            let longest =
                lengths.as_ref().and_then(|lengths| lengths.iter().copied().max()).unwrap_or(tokens.min(real_tokens));
            let what = "the number of values in one bidirectional sequence";
            in_file(&input.name, || limits::at_most(what, (longest * widest) as u64, MAX_UNSTREAMED_VALUES))?;
        }
        let streams = Streams::open(args, stack, sequences)?;
        let end_of = |sequence: usize| {
            streams.saved_tokens(sequence) + lengths.as_ref().map_or(tokens, |lengths| lengths[sequence]) as u64
        };
        (0..sequences).try_for_each(|sequence| stack.check_context(sequence, end_of(sequence)))?;

        outputs::clean_up_on_interrupt();
        let read_only: Vec<_> = args
            .model
            .files()?
            .into_iter()
            .chain([&args.lengths, &args.stream_ids, &args.engine.tuning].into_iter().flatten().cloned())
            .collect();
        let create = |path: &Option<PathBuf>, earlier: &Option<PathBuf>, other_input: &Option<PathBuf>| {
            let protected = read_only.iter().chain(other_input);
            path.as_ref().map(|path| outputs::create_over(path, earlier.as_deref(), protected)).transpose()
        };
        let state_out = create(&args.state_out, &args.state_in, &args.input)?;
        let mut output = create(&args.output, &args.input, &args.state_in)?;
        let start = |mut file: AtomicFile| {
            file.write(|to| streams.start_file((0..sequences).map(end_of), to)).map(|new| (new, file))
        };
        let state_out = state_out.map(start).transpose()?;
        let output_shape = input.output_shape(model);
        output.iter_mut().try_for_each(|file| file.write(|writer| npy::write_header(writer, &output_shape)))?;

        let (verified, window_values) = match args.verify {
            true => (usize::MAX, VERIFIED_WINDOW_VALUES),
            false => (usize::from(args.input.is_none()), WINDOW_VALUES),
        };
        let window_tokens = window_values.div_ceil(stack.width()).min(WINDOW_VALUES.div_ceil(width.max(output_width)));
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} tokens, {eta} left")
            .expect("a valid template");
        Ok(Self {
            engine,
            model,
            input,
            lengths,
            streams,
            state_out,
            output,
            verifier: Verifier::new(model, verified),
            window_tokens: window_tokens.next_multiple_of(stack.chunk(engine.tuned_for(stack.tuning_key).here())),
            windows: 0,
            x: Vec::new(),
            y: Vec::new(),
            progress: ProgressBar::new(real_tokens as u64).with_style(style).with_finish(ProgressFinish::AndClear),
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
        let states = if self.model.stack().has_caches { 1 } else { WINDOW_VALUES / self.model.stack().state_len() };
        let most = if self.has_state_files() { states } else { usize::MAX };
        let mut tokens = 0;
        let fitting = (first..self.input.sequences).take(most.min(WINDOW_SEQUENCES)).take_while(|&sequence| {
            // Even an empty sequence has a pooled row.
            tokens += self.length(sequence).max(self.model.is_pooled().into());
            tokens <= self.window_tokens
        });
        first..first + fitting.count().max(1)
    }

    fn run_group(&mut self, group: Range<usize>) -> Result<()> {
        let first_length = self.length(group.start);
        let in_pieces = first_length > self.window_tokens && !self.model.stack().is_bidirectional();
        let start_state = |sequence| self.streams.saved(sequence)?.map_or_else(|| self.model.stack().new_state(), Ok);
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
        let (engine, [input_width, width]) = (self.engine, self.model.widths());
        let values = |rows: &Range<usize>, width| rows.start * width..rows.end * width;
        let (mut offsets, mut pieces) = (vec![0], Vec::new());
        for (i, sequence) in sequences.enumerate() {
            let tokens = tokens.start..tokens.end.min(self.length(sequence));
            offsets.push(offsets[i] + tokens.len());
            pieces.push((sequence, tokens, offsets[i]..offsets[i + 1]));
        }
        let rows = offsets[pieces.len()];
        let pooled = self.model.is_pooled();
        let output_rows = if pooled { pieces.len() } else { rows };
        for (buffer, len) in [(&mut self.x, rows * input_width), (&mut self.y, output_rows * width)] {
            buffer.try_reserve_exact(len.saturating_sub(buffer.len())).map_err(io::Error::from)?;
            buffer.resize(len, 0.0);
        }
        for (sequence, tokens, at) in pieces.iter().cloned() {
            self.input.read(sequence, tokens, &mut self.x[values(&at, input_width)])?;
        }
        self.check_unchanged()?;
        self.windows += 1;

        let started = Instant::now();
        self.model.run(engine, (&self.x, &offsets), states, &mut self.y)?;
        self.computing += started.elapsed();

        let shape = self.input.output_shape(self.model);
        for (i, (sequence, tokens, at)) in pieces.into_iter().enumerate() {
            let (own, row) =
                if pooled { (i..i + 1, sequence) } else { (at.clone(), self.input.row(sequence, tokens.start)) };
            let (x, y, first) = (&self.x[values(&at, input_width)], &self.y[values(&own, width)], row * width);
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
        self.progress.inc(rows as u64);
        Ok(())
    }
}
