//! `linattn score`, `embed` and `classify`.

use std::path::PathBuf;

use clap::Args;

use super::job::{JobArgs, Loaded, RecordArgs, TextModelArgs, check_file_is_no_model};
use crate::{
    Result,
    jobs::{Scoring, Task},
    text::Pooling,
};

#[derive(Args)]
struct FileJobArgs {
    #[command(flatten)]
    model: TextModelArgs,
    /// Text with a document on each line, JSON Lines, CSV, TSV or Parquet, perhaps as .gz or .zst; a folder of such
    /// files; or - for standard input
    file: PathBuf,
    #[command(flatten)]
    records: RecordArgs,
    #[command(flatten)]
    job: JobArgs,
}

impl FileJobArgs {
    fn load(&self, command: &str, task: Task) -> Result<Loaded<'_>> {
        let job = self.records.job(task);
        check_file_is_no_model(command, &self.file, &job, &self.model.model)?;
        self.job.load(job, &self.file, &self.model)
    }
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub(in crate::cli) struct ScoreArgs {
    /// The field that has a context, which comes before the document and is not scored
    #[arg(long, value_name = "NAME")]
    context_field: Option<String>,
    /// Also give each token's id and log-likelihood
    #[arg(long)]
    per_token: bool,
    #[command(flatten)]
    common: FileJobArgs,
}

pub(in crate::cli) fn score(args: &ScoreArgs) -> Result<()> {
    let task = Task::Score(Scoring { context_field: args.context_field.clone(), per_token: args.per_token });
    args.common.load("score", task)?.run("documents", |summary| {
        let (total, new) = (summary.score, summary.records - summary.resumed);
        format!(
            "{} tokens {}, perplexity {:.4}, bits per byte {:.6}",
            if summary.resumed > 0 { format!("; in the {new} of this run:") } else { ",".into() },
            total.tokens(),
            total.perplexity(),
            total.bits_per_byte()
        )
    })
}

const EMBED_OUTPUT: &str = "Write the vectors to this .npy file, and their lines to FILE.tsv; or to this .parquet, \
                            .jsonl, .csv or .tsv file, as the column embedding";

#[derive(Args)]
#[command(allow_missing_positional = true)]
#[command(mut_arg("output", |arg| arg.required_unless_present("json").help(EMBED_OUTPUT)))]
pub(in crate::cli) struct EmbedArgs {
    /// How a document's hidden states become one vector; auto is what an embedding model declares, or else the mean
    #[arg(long, value_name = "auto|mean|last|max|first", default_value = "auto")]
    pooling: Pooling,
    #[command(flatten)]
    common: FileJobArgs,
}

pub(in crate::cli) fn embed(args: &EmbedArgs) -> Result<()> {
    let loaded = args.common.load("embed", Task::Embed(args.pooling))?;
    loaded.run("documents", |_| format!(", width {}", loaded.model.model().d_model()))
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub(in crate::cli) struct ClassifyArgs {
    /// What the reply may begin with, spelled as the model would [default: those of a classifier's own head]
    #[arg(long, value_name = "A,B", value_delimiter = ',', allow_hyphen_values = true)]
    labels: Vec<String>,
    #[command(flatten)]
    common: FileJobArgs,
}

pub(in crate::cli) fn classify(args: &ClassifyArgs) -> Result<()> {
    let mut loaded = args.common.load("classify", Task::Classify(args.labels.clone()))?;
    // A reply begins with no space, but what goes on from a plain text often does.
    if loaded.model.chat_template().is_some() {
        loaded.job.task = Task::Classify(args.labels.iter().map(|label| label.trim().into()).collect());
    }
    loaded.run("documents", |_| String::new())
}
