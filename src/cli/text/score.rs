//! `linattn score`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::{
    TokenizerArgs,
    documents::{self, Format},
};
use crate::{
    Engine, Error, Result,
    cli::{BuiltIn, args::EngineArgs, model_args::ModelArgs},
    error::in_file,
    text::{Score, TextModel},
    weights::gguf::is_gguf,
};

/// The FLOPs of a batch, were each byte a token: enough for many cores, and few enough to show progress.
const BATCH_FLOPS: usize = 100_000_000_000;

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub(in crate::cli) struct ScoreArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// UTF-8 text or JSON Lines, with one document a line; - is standard input
    file: PathBuf,
    /// [default: jsonl for a name that ends in .jsonl, .ndjson or .json, and otherwise text]
    #[arg(long, value_name = "FORMAT")]
    format: Option<Format>,
    /// The field of each JSON object that has the document
    #[arg(long, value_name = "NAME", default_value = "text")]
    field: String,
    /// Print JSON Lines, not a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

impl ScoreArgs {
    fn is_stdin(&self) -> bool {
        self.file == Path::new("-")
    }

    /// The model is optional, so a lone argument is taken for the file even if it was meant as the model.
    fn check_file_is_no_model(&self) -> Result<()> {
        let (file, name) = (&self.file, self.file.to_string_lossy());
        let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
        let is_model = file.is_dir() || is_weights || is_gguf(file) || file.ends_with("config.json");
        // Like `owner/name`, with no such folder here.
        let is_hub_name = file.is_relative() && file.iter().count() == 2 && !file.with_file_name("").exists();
        let what = match () {
            _ if self.format.is_some() && file.is_file() => return Ok(()),
            _ if is_model => "this looks like a model, not a file of documents",
            _ if is_hub_name && !self.model.is_given() => {
                "there is no such file; if it names a model, the documents are missing"
            }
            _ => return Ok(()),
        };
        in_file(file, || {
            Err(Error::invalid(format!("{what}: write `linattn score MODEL FILE`, with - for standard input")))
        })
    }

    /// Errors of `visit` are not the file's, so they do not get its name.
    fn for_each_document(&self, mut visit: impl FnMut(String, u64) -> Result<()>) -> Result<()> {
        let mut failure = None;
        let result = in_file(&self.file, || {
            let reader: Box<dyn BufRead> = if self.is_stdin() {
                Box::new(io::stdin().lock())
            } else {
                Box::new(BufReader::new(File::open(&self.file)?))
            };
            let format = self.format.or(Format::by_extension(&self.file));
            documents::for_each(reader, (format, &self.field), |document, position| {
                visit(document, position).map_err(|error| {
                    failure = Some(error);
                    io::Error::from(io::ErrorKind::Interrupted).into()
                })
            })
        });
        failure.map_or(result, Err)
    }
}

struct Printer<'a> {
    model: &'a TextModel,
    engine: &'a Engine,
    json: bool,
    progress: ProgressBar,
    documents: usize,
    total: Score,
}

impl Printer<'_> {
    fn score(&mut self, batch: &mut Vec<String>) -> Result<()> {
        let mut text = String::new();
        for score in self.model.score(self.engine, batch)? {
            let (nats, perplexity, bits) = (score.log_likelihood(), score.perplexity(), score.bits_per_byte());
            let (tokens, bytes) = (score.tokens(), score.bytes());
            if self.documents == 0 && !self.json {
                text += "log_likelihood\tperplexity\tbits_per_byte\ttokens\tbytes\n";
            }
            text += &match self.json {
                true => {
                    let fields = json!({
                        "log_likelihood": nats, "perplexity": perplexity, "bits_per_byte": bits, "tokens": tokens, "bytes": bytes,
                    });
                    format!("{fields}\n")
                }
                false => format!("{nats:.4}\t{perplexity:.4}\t{bits:.4}\t{tokens}\t{bytes}\n"),
            };
            (self.documents, self.total) = (self.documents + 1, [self.total, score].into_iter().sum());
        }
        batch.clear();
        Ok(self.progress.suspend(|| io::stdout().write_all(text.as_bytes()))?)
    }
}

/// Prints the scores as they come, and returns their summary.
pub(in crate::cli) fn score(args: &ScoreArgs, built_in: BuiltIn) -> Result<String> {
    let engine = args.engine.build()?;
    args.check_file_is_no_model()?;
    // A bad line is better found before hours of work, but a pipe can be read only once.
    let is_pipe = args.is_stdin() || in_file(&args.file, || Ok(!args.file.metadata()?.is_file()))?;
    let mut progress = ProgressBar::no_length();
    if !is_pipe {
        args.for_each_document(|_, position| {
            progress.set_length(position);
            Ok(())
        })?;
    }
    let template = if is_pipe { "{spinner} {bytes}" } else { "{wide_bar} {bytes}/{total_bytes}, {eta} left" };
    progress.set_style(ProgressStyle::with_template(template).expect("a valid template"));
    progress = progress.with_finish(ProgressFinish::AndClear);

    let model = args.tokenizer.load(&args.model, built_in)?;
    let batch_bytes = (BATCH_FLOPS / model.model().flops_per_token()).clamp(2048 * engine.threads(), 1 << 22) as u64;
    let mut printer =
        Printer { model: &model, engine: &engine, json: args.json, progress, documents: 0, total: Score::default() };
    let (mut batch, mut done) = (Vec::new(), 0);
    printer.progress.tick();
    args.for_each_document(|document, position| {
        batch.push(document);
        if position - done >= batch_bytes {
            printer.score(&mut batch)?;
            done = position;
            printer.progress.set_position(done);
        }
        Ok(())
    })?;
    printer.score(&mut batch)?;

    let Printer { documents, total, .. } = printer;
    Ok(format!(
        "documents {documents}, tokens {}, perplexity {:.4}, bits per byte {:.6}",
        total.tokens(),
        total.perplexity(),
        total.bits_per_byte()
    ))
}
