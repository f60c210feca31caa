//! `linattn embed`.

use std::path::PathBuf;

use clap::Args;

use super::{
    TokenizerArgs,
    documents::Row,
    job::{Job, JobArgs, Outcome, Work, check_file_is_no_model, counted},
};
use crate::{
    Engine, Result,
    cli::{BuiltIn, args::EngineArgs, model_args::ModelArgs},
    text::{Pooling, TextModel},
};

#[derive(Args)]
#[command(allow_missing_positional = true)]
#[command(mut_arg("output", |arg| arg.required(true).help("The .npy file of vectors. FILE.tsv gets each one's line number")))]
pub(in crate::cli) struct EmbedArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// UTF-8 text or JSON Lines, with one document a line, perhaps as .gz or .zst; - is standard input
    file: PathBuf,
    /// How a document's hidden states become one vector
    #[arg(long, value_name = "mean|last|max", default_value = "mean")]
    pooling: Pooling,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

struct Embedding<'a> {
    model: &'a TextModel,
    engine: &'a Engine,
    pooling: Pooling,
}

impl Work for Embedding<'_> {
    const COLUMNS: &'static [&'static str] = &[];

    fn is_json(&self) -> bool {
        false
    }

    fn settings(&self) -> String {
        format!("{:?}", self.pooling)
    }

    fn vector_len(&self) -> Option<usize> {
        Some(self.model.model().d_model())
    }

    fn run(&mut self, rows: &[Row]) -> Result<Vec<Outcome>> {
        let vectors =
            self.model.embed(self.engine, &rows.iter().map(|row| &row.text).collect::<Vec<_>>(), self.pooling)?;
        let outcome = |vector: &[f32]| Outcome { cells: Vec::new(), vector: vector.into() };
        Ok(vectors.chunks(self.model.model().d_model()).map(outcome).collect())
    }
}

pub(in crate::cli) fn embed(args: &EmbedArgs, built_in: BuiltIn) -> Result<String> {
    let engine = args.engine.build()?;
    check_file_is_no_model("embed", &args.file, &args.job, &args.model)?;
    let job = Job::check::<Embedding>(&args.job, &args.file, None)?;
    let model = args.tokenizer.load(&args.model, built_in)?;
    let mut work = Embedding { model: &model, engine: &engine, pooling: args.pooling };
    let counts = job.run(&model, engine.threads(), args.tokenizer.inputs(&args.model, &args.engine)?, &mut work)?;
    Ok(format!("{}, width {}", counted("documents", counts), model.model().d_model()))
}
