//! What `score`, `generate` and `embed` share: they turn the rows of a file into results, a batch at a time.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{
    documents::{Format, Reader, Row, UnseenFields},
    results::{Progress, Results, with_suffix},
    table::{self, Cell},
};
use crate::{
    Error, Result,
    cli::{model_args::ModelArgs, npy},
    error::{Printable, in_file},
    text::TextModel,
    weights::gguf::is_gguf,
};

/// The FLOPs of a batch, were each byte a token: enough for many cores, and few enough to show progress.
const BATCH_FLOPS: usize = 100_000_000_000;

#[derive(Args)]
pub(super) struct JobArgs {
    /// [default: jsonl for a name that ends in .jsonl, .ndjson or .json, or for JSON objects with --field; otherwise text]
    #[arg(long, value_name = "FORMAT")]
    format: Option<Format>,
    /// The field of each JSON object that has the text; a.b is the field b of a [default: text; for generate, messages
    /// or prompt]
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    /// Copy these fields of each JSON object into its result
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    keep: Vec<String>,
    /// Report a bad row and go on, in place of stopping
    #[arg(long)]
    skip_bad: bool,
    /// Write the results to this file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Go on from where an earlier run with this --output stopped
    #[arg(long, requires = "output")]
    resume: bool,
}

/// One row's result.
pub(super) struct Outcome {
    pub cells: Vec<(&'static str, Cell)>,
    pub vector: Vec<f32>,
}

pub(super) trait Work {
    /// The fields in which a JSON object's text is looked for, unless `--field` names one.
    const FIELDS: &[&str] = &["text"];
    /// The columns of its results.
    const COLUMNS: &[&str];

    fn is_json(&self) -> bool;

    /// The options that change its results.
    fn settings(&self) -> String;

    /// The width of each result's vector, if it has one.
    fn vector_len(&self) -> Option<usize> {
        None
    }

    /// Whether these rows, of this many bytes, make a batch. Those that are only read do at `enough` bytes.
    fn is_batch(&self, _rows: usize, bytes: usize, enough: usize) -> bool {
        bytes >= enough
    }

    /// A result for each row. On an error, it is called again for each row alone.
    fn run(&mut self, rows: &[Row]) -> Result<Vec<Outcome>>;
}

/// A job whose input has been checked.
pub(super) struct Job<'a> {
    args: &'a JobArgs,
    reader: Reader,
    bar: ProgressBar,
    is_pipe: bool,
}

/// The model is optional, so a lone argument is taken for the file even if it was meant as the model.
pub(super) fn check_file_is_no_model(command: &str, file: &Path, args: &JobArgs, model: &ModelArgs) -> Result<()> {
    let name = file.to_string_lossy();
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    let is_model = file.is_dir() || is_weights || is_gguf(file) || file.ends_with("config.json");
    // Like `owner/name`, with no such folder here.
    let is_hub_name = file.is_relative() && file.iter().count() == 2 && !file.with_file_name("").exists();
    let what = match () {
        _ if args.format.is_some() && file.is_file() => return Ok(()),
        _ if is_model => "this looks like a model, not a file of documents",
        _ if is_hub_name && !model.is_given() => {
            "there is no such file; if it names a model, the documents are missing"
        }
        _ => return Ok(()),
    };
    in_file(file, || {
        Err(Error::invalid(format!("{what}: write `linattn {command} MODEL FILE`, with - for standard input")))
    })
}

impl<'a> Job<'a> {
    /// `context` names a second field of text.
    pub fn check<W: Work>(args: &'a JobArgs, file: &Path, context: Option<&str>) -> Result<Self> {
        if let Some(name) = args.keep.iter().find(|name| *name == "line" || W::COLUMNS.contains(&name.as_str())) {
            return Err(Error::invalid(format!("--keep {name}: the results have a column of that name already")));
        }
        let fields =
            args.field.clone().map_or_else(|| W::FIELDS.iter().map(|&name| name.into()).collect(), |name| vec![name]);
        let reader = Reader {
            path: file.into(),
            format: args.format,
            expects_json: args.field.is_some() || context.is_some() || !args.keep.is_empty(),
            takes_messages: W::FIELDS.contains(&"messages"),
            fields,
            context: context.map(String::from),
            keep: args.keep.clone(),
        };
        // A bad line is better found before hours of work, but a pipe can be read only once.
        let (is_pipe, bar) = (reader.is_pipe()?, ProgressBar::no_length());
        let mut unseen = UnseenFields::new(&args.keep);
        if !is_pipe {
            reader.for_each(|line| {
                bar.set_length(line.position);
                unseen.look_at(&line);
                line.row
                    .filter(|_| !args.skip_bad)
                    .transpose()
                    .map(drop)
                    .map_err(|why| reader.bad_line(line.number, why))
            })?;
            unseen.warn()?;
        }
        let template = if is_pipe { "{spinner} {bytes}" } else { "{wide_bar} {bytes}/{total_bytes}, {eta} left" };
        bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        Ok(Self { args, reader, bar: bar.with_finish(ProgressFinish::AndClear), is_pipe })
    }

    /// Returns how many rows it did and how many it skipped, with those of a run that it resumed. `inputs` are the
    /// other files that it has read.
    pub fn run<W: Work>(
        self,
        model: &TextModel,
        threads: usize,
        mut inputs: Vec<PathBuf>,
        work: &mut W,
    ) -> Result<[u64; 2]> {
        let Self { args, reader, bar, is_pipe } = &self;
        inputs.push(reader.path.clone());
        let mut targets = Vec::from_iter(args.output.clone());
        targets
            .extend(args.output.iter().filter(|_| work.vector_len().is_some()).map(|path| with_suffix(path, ".tsv")));
        let (lm, Reader { fields, context, keep, .. }) = (model.model(), reader);
        let job = format!(
            "{} {} {} {:?} {:?} {fields:?} {context:?} {keep:?} {}",
            lm.fingerprint(),
            lm.precision(),
            tokenizer_hash(model),
            W::COLUMNS,
            args.format,
            work.settings()
        );
        let (results, progress) =
            Results::open(targets, &inputs, format!("{:016x}", xxh3_64(job.as_bytes())), args.resume)?;

        let enough = (BATCH_FLOPS / lm.flops_per_token()).clamp(2048 * threads, 1 << 22);
        let (resumed, mut batch) = (progress.clone(), Batch { job: &self, work, results, progress, rows: Vec::new() });
        let (mut hash, mut last, mut bytes) = (Xxh3::new(), 0, 0);
        let changed =
            || in_file(&reader.path, || Err(Error::invalid("this is not the input of the job that is resumed")));
        let mut unseen = UnseenFields::new(if *is_pipe { keep } else { &[] });
        bar.tick();
        reader.for_each(|line| {
            unseen.look_at(&line);
            [line.bytes, b"\n"].iter().for_each(|part| hash.update(part));
            last = line.number;
            if line.number <= resumed.line {
                return if line.number < resumed.line || digest(&hash) == resumed.input { Ok(()) } else { changed() };
            }
            match line.row {
                Some(Ok(row)) => batch.rows.push(row),
                Some(Err(why)) => batch.skip(line.number, why)?,
                None => {}
            }
            bytes += line.bytes.len() + 1;
            if batch.work.is_batch(batch.rows.len(), bytes, enough) {
                batch.flush(last, &hash)?;
                bytes = 0;
                bar.set_position(line.position);
            }
            Ok(())
        })?;
        if last < resumed.line {
            changed()?;
        }
        batch.flush(last, &hash)?;
        bar.suspend(|| unseen.warn())?;
        let Batch { results, progress: Progress { rows, skipped, .. }, work, .. } = batch;
        results
            .finish(&work.vector_len().map(|width| npy::fixed_header([rows as usize, width])).unwrap_or_default())?;
        Ok([rows, skipped])
    }
}

/// Of the vocabulary, the start and end tokens and the chat template.
fn tokenizer_hash(model: &TextModel) -> String {
    let mut hash = Xxh3::new();
    let spellings = (0..model.model().vocab_size() as u32).filter_map(|id| model.tokenizer.spelling(id));
    let rest = format!("{:?} {:?} {:?}", model.start_token_ids(), model.end_token_ids(), model.chat_template());
    spellings.chain([rest]).for_each(|part| hash.update((part + "\0").as_bytes()));
    digest(&hash)
}

fn digest(hash: &Xxh3) -> String {
    format!("{:032x}", hash.digest128())
}

struct Batch<'a, W> {
    job: &'a Job<'a>,
    work: &'a mut W,
    results: Results,
    progress: Progress,
    rows: Vec<Row>,
}

impl<W: Work> Batch<'_, W> {
    fn skip(&mut self, line: u64, why: String) -> Result<()> {
        let error = self.job.reader.bad_line(line, why);
        if !self.job.args.skip_bad {
            return Err(error);
        }
        self.progress.skipped += 1;
        Ok(self.job.bar.suspend(|| writeln!(io::stderr(), "skipped: {}", Printable(&error.to_string())))?)
    }

    fn outcomes(&mut self, rows: &[Row]) -> Result<Vec<Option<Outcome>>> {
        match (self.work.run(rows), rows) {
            (Ok(outcomes), _) => Ok(outcomes.into_iter().map(Some).collect()),
            // It is no fault of a row that memory is short.
            (Err(error @ Error::Io(_)), _) | (Err(error), []) => Err(error),
            (Err(error), [row]) => self.skip(row.line, without_index(&error)).map(|()| vec![None]),
            (Err(_), _) => rows.chunks(1).map(|row| self.outcomes(row).map(|mut one| one.remove(0))).collect(),
        }
    }

    /// Runs the rows, which are all that come before and on `line`.
    fn flush(&mut self, line: u64, input: &Xxh3) -> Result<()> {
        let (rows, mut text, mut vectors) = (std::mem::take(&mut self.rows), String::new(), Vec::new());
        if self.progress.input.is_empty() {
            vectors.extend(self.work.vector_len().into_iter().flat_map(|width| npy::fixed_header([0, width])));
        }
        for (outcome, row) in self.outcomes(&rows)?.into_iter().zip(rows) {
            let Some(Outcome { cells, vector }) = outcome else { continue };
            let kept = self.job.args.keep.iter().map(String::as_str).zip(row.kept.into_iter().map(Cell::Raw));
            let cells: Vec<_> = cells.into_iter().chain([("line", Cell::Value(row.line.into()))]).chain(kept).collect();
            text += &table::line(&cells, self.work.is_json(), self.progress.rows == 0);
            vectors.extend(vector.into_iter().flat_map(f32::to_le_bytes));
            self.progress.rows += 1;
        }
        (self.progress.line, self.progress.input) = (line, digest(input));
        let parts = if self.work.vector_len().is_some() { vec![vectors, text.into()] } else { vec![text.into()] };
        self.job.bar.suspend(|| self.results.append(&parts, &mut self.progress))
    }
}

/// A row that was run alone is the first of its batch, which says nothing.
fn without_index(error: &Error) -> String {
    let message = error.to_string();
    let prefixes = ["document 0: ", "text 0: "];
    let message = prefixes.iter().find_map(|prefix| message.strip_prefix(prefix)).unwrap_or(&message);
    message.replacen("sequence 0 would", "it would", 1)
}

/// The start of a job's summary.
pub(super) fn counted(what: &str, [rows, skipped]: [u64; 2]) -> String {
    format!("{what} {rows}{}", if skipped > 0 { format!(", skipped {skipped}") } else { String::new() })
}
