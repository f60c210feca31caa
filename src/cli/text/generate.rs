//! `linattn generate`.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use serde_json::{Value, json};

use super::{
    TokenizerArgs,
    documents::Row,
    job::{Job, JobArgs, Outcome, Work, counted},
    sampling::{SamplingArgs, checked},
    table::Cell,
};
use crate::{
    Engine, Error, Result,
    cli::{
        BuiltIn,
        args::{EngineArgs, up_to},
        model_args::ModelArgs,
    },
    error::in_file,
    files::outputs,
    limits,
    text::{Batcher, Completion, Prompt, Sampling, TextModel, check_no_nul},
};

const DEFAULT_TOKENS: usize = 256;

/// A batch has this many rows for each stream, so that few streams are idle while its last ones finish.
const ROWS_PER_STREAM: usize = 8;

/// The arguments that do not go with `--input`.
const ONE_TEXT: [&str; 4] = ["prompt", "prompt_file", "state_in", "state_out"];

#[derive(Args)]
#[command(mut_group("JobArgs", |group| group.requires("input").conflicts_with_all(ONE_TEXT)))]
pub(in crate::cli) struct GenerateArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// The text to continue
    #[arg(long, value_name = "TEXT", default_value = "", allow_hyphen_values = true)]
    prompt: String,
    /// Take the prompt from this UTF-8 file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Continue each line of this file: text, or JSON Lines of prompts or conversations; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ONE_TEXT)]
    input: Option<PathBuf>,
    /// Read the spelling of a special token in a prompt, such as <|im_end|>, as that token
    #[arg(long)]
    special: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// With --input, the most texts that are generated at once [default: 16]
    #[arg(long, value_name = "N", requires = "input", conflicts_with_all = ONE_TEXT, value_parser = up_to(1024))]
    streams: Option<usize>,
    /// With --input, give each token's log-probability, and this many alternatives
    #[arg(long, value_name = "N", requires = "json", value_parser = checked(Sampling::with_logprobs))]
    logprobs: Option<usize>,
    /// With --input, print JSON Lines, not a table
    #[arg(long, requires = "input", conflicts_with_all = ONE_TEXT)]
    json: bool,
    #[command(flatten)]
    job: JobArgs,
    /// Start from the stream in this file, which the prompt continues
    #[arg(long, value_name = "FILE")]
    state_in: Option<PathBuf>,
    /// Save the stream as it is after the prompt, before any text is generated
    #[arg(long, value_name = "FILE")]
    state_out: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

impl GenerateArgs {
    fn prompt(&self, text: String) -> Prompt {
        if self.special { Prompt::with_markers(text) } else { text.into() }
    }

    fn sampling(&self, base: Sampling) -> Sampling {
        self.logprobs
            .into_iter()
            .fold(self.sampling.over(base.with_max_tokens(DEFAULT_TOKENS)), Sampling::with_logprobs)
    }
}

struct Generating<'a> {
    args: &'a GenerateArgs,
    model: &'a TextModel,
    engine: &'a Engine,
    streams: usize,
}

impl Generating<'_> {
    fn outcome(&self, done: Completion) -> Outcome {
        let logprobs = done.logprobs.iter().map(|own| json!({"id": own.id, "logprob": own.logprob, "top": own.top}));
        let logprobs = self.args.logprobs.map(|_| logprobs.collect::<Value>());
        let values =
            [done.text.into(), done.finish_reason.to_string().into(), done.prompt_tokens.into(), done.ids.len().into()];
        let cells = Self::COLUMNS.iter().copied().zip(values.into_iter().chain(logprobs).map(Cell::Value));
        Outcome { cells: cells.collect(), vector: Vec::new() }
    }
}

impl Work for Generating<'_> {
    const FIELDS: &'static [&'static str] = &["messages", "prompt"];
    const COLUMNS: &'static [&'static str] = &["text", "finish_reason", "prompt_tokens", "tokens", "logprobs"];

    fn is_json(&self) -> bool {
        self.args.json
    }

    fn settings(&self) -> String {
        format!("{} {} {}", self.args.json, self.args.special, self.args.sampling(Sampling::new()).settings())
    }

    fn is_batch(&self, rows: usize, _: usize, _: usize) -> bool {
        rows >= ROWS_PER_STREAM * self.streams
    }

    fn run(&mut self, rows: &[Row]) -> Result<Vec<Outcome>> {
        let (mut batcher, args) = (Batcher::new(self.model, self.engine).with_max_streams(self.streams), self.args);
        for row in rows {
            match row.conversation.clone() {
                Some(conversation) => {
                    batcher.submit(&conversation.into(), &args.sampling(self.model.chat_sampling()))?
                }
                None => batcher.submit(&args.prompt(row.text.clone()), &args.sampling(Sampling::new()))?,
            };
        }
        Ok(batcher.finish()?.into_iter().map(|done| self.outcome(done)).collect())
    }
}

/// A terminal would obey control characters.
pub(super) fn without_commands(text: &str, is_terminal: bool) -> String {
    text.replace(|c: char| is_terminal && c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

fn read_prompt(path: &Path) -> Result<String> {
    in_file(path, || {
        let mut bytes = Vec::new();
        File::open(path)?.take(limits::MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
        limits::at_most("the prompt's size in bytes, so far,", bytes.len() as u64, limits::MAX_TEXT_BYTES)?;
        let text = io::read_to_string(&bytes[..])?;
        check_no_nul(&text)?;
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    })
}

/// Prints the results as they come.
pub(in crate::cli) fn generate(args: &GenerateArgs, built_in: BuiltIn) -> Result<()> {
    let engine = args.engine.build()?;
    if args.model.looks_like_text() {
        return Err(Error::invalid("there is no model of that name; a text to continue goes after --prompt"));
    }
    if let Some(file) = &args.input {
        let job = Job::check::<Generating>(&args.job, file, None)?;
        let model = args.tokenizer.load(&args.model, built_in)?;
        let mut work = Generating { args, model: &model, engine: &engine, streams: args.streams.unwrap_or(16) };
        let counts = job.run(&model, engine.threads(), args.tokenizer.inputs(&args.model, &args.engine)?, &mut work)?;
        return Ok(writeln!(io::stderr(), "{}", counted("prompts", counts))?);
    }
    let prompt = args.prompt_file.as_deref().map_or_else(|| Ok(args.prompt.clone()), read_prompt)?;
    let prompt = args.prompt(prompt);
    let text = args.tokenizer.load(&args.model, built_in)?;
    let model = text.model();
    let mut state = args.state_in.as_ref().map_or_else(|| model.new_state(), |path| model.load_state(path))?;

    outputs::clean_up_on_interrupt();
    let mut read_only = args.tokenizer.inputs(&args.model, &args.engine)?;
    read_only.extend(args.prompt_file.clone());
    let file = args.state_out.as_ref().map(|path| outputs::create(path, &read_only)).transpose()?;
    let ids = text.read_prompt(&engine, &prompt, &mut state)?;
    if let Some(mut file) = file {
        let bytes = model.states_to_bytes(&[&state])?;
        file.write(|writer| Ok(writer.write_all(&bytes)?))?;
        outputs::commit(vec![file])?;
    }

    let mut stdout = outputs::report_writer();
    let is_terminal = if outputs::stdout_is_taken() { io::stderr().is_terminal() } else { io::stdout().is_terminal() };
    for piece in text.generation(&engine, state, (&prompt, ids), &args.sampling(Sampling::new()))? {
        stdout.write_all(without_commands(&piece?, is_terminal).as_bytes())?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
