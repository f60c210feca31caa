//! `linattn generate`.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
};

use clap::Args;

use super::TokenizerArgs;
use crate::{
    Result,
    cli::{BuiltIn, args::EngineArgs, model_args::ModelArgs, outputs},
    error::in_file,
    limits,
    text::{Sampling, check_no_nul},
};

#[derive(Args)]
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
    /// Stop after this many tokens, if the end token has not come
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Divide the logits by this; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 1.0, value_parser = checked(Sampling::with_temperature))]
    temperature: f32,
    /// The same as --temperature 0
    #[arg(long, conflicts_with = "temperature")]
    greedy: bool,
    /// Draw from only this many of the likeliest tokens
    #[arg(long, value_name = "K", value_parser = checked(Sampling::with_top_k))]
    top_k: Option<usize>,
    /// Draw from only the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = checked(Sampling::with_top_p))]
    top_p: f32,
    /// Make the text repeatable [default: a fresh seed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Start from the stream in this file, which the prompt continues
    #[arg(long, value_name = "FILE")]
    state_in: Option<PathBuf>,
    /// Save the stream as it is after the prompt, before any text is generated
    #[arg(long, value_name = "FILE")]
    state_out: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

/// Makes a value that the library would refuse a usage error.
fn checked<T>(set: fn(Sampling, T) -> Sampling) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: Copy + std::str::FromStr<Err: ToString>,
{
    move |text| {
        let value = text.parse::<T>().map_err(|error| error.to_string())?;
        set(Sampling::new(), value).check().map(|()| value).map_err(|error| error.to_string())
    }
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

/// Prints the text as it comes, and returns nothing more to print than the line's end.
pub(in crate::cli) fn generate(args: &GenerateArgs, built_in: BuiltIn) -> Result<String> {
    let engine = args.engine.build()?;
    let prompt = args.prompt_file.as_deref().map_or_else(|| Ok(args.prompt.clone()), read_prompt)?;
    let text = args.tokenizer.load(&args.model, built_in)?;
    let model = text.model();
    let mut state = args.state_in.as_ref().map_or_else(|| model.new_state(), |path| model.load_state(path))?;

    outputs::clean_up_on_interrupt();
    let mut read_only = args.model.files()?;
    read_only.extend(args.tokenizer.files(&args.model)?);
    read_only.extend(args.prompt_file.clone().into_iter().chain(args.engine.tuning.clone()));
    let file = args.state_out.as_ref().map(|path| outputs::create(path, &read_only)).transpose()?;
    let prompt = text.read_prompt(&engine, &prompt, &mut state)?;
    if let Some(mut file) = file {
        let bytes = model.states_to_bytes(&[&state])?;
        file.write(|writer| Ok(writer.write_all(&bytes)?))?;
        outputs::commit(vec![file])?;
    }

    let sampling = Sampling::new().with_max_tokens(args.max_tokens).with_top_p(args.top_p);
    let sampling = sampling.with_temperature(if args.greedy { 0.0 } else { args.temperature });
    let sampling = args.top_k.into_iter().fold(sampling, Sampling::with_top_k);
    let sampling = args.seed.into_iter().fold(sampling, Sampling::with_seed);
    let mut stdout = outputs::report_writer();
    // A terminal would obey control characters.
    let is_terminal = if outputs::stdout_is_taken() { io::stderr().is_terminal() } else { io::stdout().is_terminal() };
    let is_command = |c: char| is_terminal && c.is_control() && !"\n\t".contains(c);
    for piece in text.generation(&engine, state, &prompt, &sampling)? {
        stdout.write_all(piece?.replace(is_command, "\u{fffd}").as_bytes())?;
        stdout.flush()?;
    }
    Ok(String::new())
}
