//! `linattn score`.

use std::path::PathBuf;

use clap::Args;

use super::{
    TokenizerArgs,
    documents::Row,
    job::{Job, JobArgs, Outcome, Work, check_file_is_no_model, counted},
    table::Cell,
};
use crate::{
    Engine, Result,
    cli::{BuiltIn, args::EngineArgs, model_args::ModelArgs},
    text::{Score, TextModel},
};

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub(in crate::cli) struct ScoreArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// UTF-8 text or JSON Lines, with one document a line, perhaps as .gz or .zst; - is standard input
    file: PathBuf,
    /// The field of each JSON object that has a context, which comes before the document and is not scored
    #[arg(long, value_name = "NAME")]
    context_field: Option<String>,
    /// Also give each token's id and log-likelihood
    #[arg(long)]
    per_token: bool,
    /// Print JSON Lines, not a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

struct Scoring<'a> {
    args: &'a ScoreArgs,
    model: &'a TextModel,
    engine: &'a Engine,
    documents: u64,
    total: Score,
}

impl Scoring<'_> {
    fn outcome(&mut self, score: Score, more: impl IntoIterator<Item = Cell>) -> Outcome {
        (self.documents, self.total) = (self.documents + 1, [self.total, score].into_iter().sum());
        let floats = [score.log_likelihood(), score.perplexity(), score.bits_per_byte()].map(Cell::Float);
        let counts = [score.tokens(), score.bytes()].map(|count| Cell::Value(count.into()));
        let cells = Self::COLUMNS.iter().copied().zip(floats.into_iter().chain(counts).chain(more));
        Outcome { cells: cells.collect(), vector: Vec::new() }
    }
}

impl Work for Scoring<'_> {
    const COLUMNS: &'static [&'static str] =
        &["log_likelihood", "perplexity", "bits_per_byte", "tokens", "bytes", "token_ids", "token_log_likelihoods"];

    fn is_json(&self) -> bool {
        self.args.json
    }

    fn settings(&self) -> String {
        format!("{} {}", self.args.json, self.args.per_token)
    }

    fn run(&mut self, rows: &[Row]) -> Result<Vec<Outcome>> {
        let ScoreArgs { context_field, per_token, .. } = self.args;
        if context_field.is_none() && !per_token {
            let scores = self.model.score(self.engine, &rows.iter().map(|row| &row.text).collect::<Vec<_>>())?;
            return Ok(scores.into_iter().map(|score| self.outcome(score, [])).collect());
        }
        let pairs: Vec<_> = rows.iter().map(|row| (&row.context, &row.text)).collect();
        let scores = self.model.score_continuations(self.engine, &pairs)?.into_iter().map(|own| {
            let lists = per_token.then(|| [own.ids.into(), own.log_likelihoods.into()].map(Cell::Value));
            self.outcome(own.score, lists.into_iter().flatten())
        });
        Ok(scores.collect())
    }
}

/// Writes the scores as they come, and returns their summary.
pub(in crate::cli) fn score(args: &ScoreArgs, built_in: BuiltIn) -> Result<String> {
    let engine = args.engine.build()?;
    check_file_is_no_model("score", &args.file, &args.job, &args.model)?;
    let job = Job::check::<Scoring>(&args.job, &args.file, args.context_field.as_deref())?;
    let model = args.tokenizer.load(&args.model, built_in)?;
    let mut work = Scoring { args, model: &model, engine: &engine, documents: 0, total: Score::default() };
    let counts = job.run(&model, engine.threads(), args.tokenizer.inputs(&args.model, &args.engine)?, &mut work)?;
    let Scoring { documents, total, .. } = work;
    Ok(format!(
        "{}{} tokens {}, perplexity {:.4}, bits per byte {:.6}",
        counted("documents", counts),
        if documents < counts[0] { format!("; in the {documents} of this run:") } else { ",".into() },
        total.tokens(),
        total.perplexity(),
        total.bits_per_byte()
    ))
}
