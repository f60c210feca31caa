//! Which saved stream each sequence of `run` continues: the one in its place, or the one with its id.

use std::{
    io::{Read, Write},
    path::Path,
};

use super::{Settings, npy::Npy};
use crate::{
    Error, Result, State,
    error::in_file,
    files::{self, AtomicFile, watch::Watch},
    limits,
    model::{Network, StateReader, StateWriter, index_ids},
};

pub(super) struct Streams<'a> {
    network: &'a Network,
    file: Option<StateReader<'a>>,
    watch: Option<Watch>,
    /// Of each sequence.
    ids: Option<Vec<String>>,
    /// For each sequence, its stream's place in the file, if it has one. Without this, it is the sequence's own place.
    places: Option<Vec<Option<usize>>>,
    /// The places of the saved streams that no sequence continues.
    absent: Vec<usize>,
    drop_absent: bool,
}

impl<'a> Streams<'a> {
    pub fn open(settings: &Settings, network: &'a Network, sequences: usize) -> Result<Self> {
        let ids = settings.stream_ids.as_ref().map(|path| read_ids(path, sequences)).transpose()?;
        let drop_absent = settings.drop_absent;
        let mut streams = Self { network, file: None, watch: None, ids, places: None, absent: Vec::new(), drop_absent };
        let Some(path) = &settings.state_in else { return Ok(streams) };
        streams.watch = Some(Watch::start(path)?);
        let mut file = StateReader::open(network, path)?;
        match &streams.ids {
            Some(ids) if file.ids.len() == file.tokens.len() => {
                let mut unclaimed = index_ids(&file.ids)?;
                streams.places = Some(ids.iter().map(|id| unclaimed.remove(id.as_str())).collect());
                streams.absent = unclaimed.into_values().collect();
                streams.absent.sort_unstable();
            }
            None if !file.ids.is_empty() => {
                let reason = "these streams have ids; say which one each sequence continues, with --stream-ids";
                return in_file(path, || Err(Error::invalid(reason)));
            }
            _ => file = file.expect_streams(sequences)?,
        }
        Ok(Self { file: Some(file), ..streams })
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.watch.as_ref().map_or(Ok(()), Watch::check)
    }

    fn place(&self, sequence: usize) -> Option<(&StateReader<'a>, usize)> {
        self.file.as_ref().zip(self.places.as_ref().map_or(Some(sequence), |places| places[sequence]))
    }

    /// The stream that a sequence continues, unless it starts a new one.
    pub fn saved(&self, sequence: usize) -> Result<Option<State>> {
        self.place(sequence).map(|(file, place)| file.read(place)).transpose()
    }

    pub fn saved_tokens(&self, sequence: usize) -> u64 {
        self.place(sequence).map_or(0, |(file, place)| file.tokens[place])
    }

    /// The absent streams that go into the new file.
    fn kept(&self) -> impl Iterator<Item = (&StateReader<'a>, usize)> {
        let file = self.file.iter().filter(|_| !self.drop_absent);
        file.flat_map(|file| self.absent.iter().map(move |&place| (file, place)))
    }

    /// Starts a state file. The state of each sequence, which ends with these numbers of `tokens`, is pushed next.
    pub fn start_file(&self, tokens: impl Iterator<Item = u64>, writer: &mut impl Write) -> Result<StateWriter> {
        let tokens = tokens.chain(self.kept().map(|(file, place)| file.tokens[place])).collect();
        let ids = self.ids.iter().flatten().chain(self.kept().map(|(file, place)| &file.ids[place]));
        StateWriter::new(self.network, tokens, &ids.cloned().collect::<Vec<_>>(), writer)
    }

    /// Adds the streams that are kept, and ends the file.
    pub fn finish(&self, mut writer: StateWriter, mut file: AtomicFile) -> Result<AtomicFile> {
        let written = file.write(|to| {
            self.kept().try_for_each(|(saved, place)| writer.push(&saved.read(place)?, to))?;
            writer.finish(to)
        });
        self.check_unchanged().and(written).map(|_| file)
    }

    /// A line for the report, if there are ids. A mistyped one shows in it as a new stream and an absent one.
    pub fn report(&self) -> Option<String> {
        let sequences = self.ids.as_ref()?.len();
        Some(match &self.places {
            None if self.has_file() => format!("{sequences} resumed in order, since the file has no ids"),
            None => format!("{sequences} new"),
            Some(places) => {
                let (resumed, absent) = (places.iter().flatten().count(), self.absent.len());
                let fate = if self.drop_absent { "dropped" } else { "absent" };
                format!("{resumed} resumed, {} new, {absent} {fate}", sequences - resumed)
            }
        })
    }
}

/// Reads one id for each of `sequences`, from lines of text or from an array.
fn read_ids(path: &Path, sequences: usize) -> Result<Vec<String>> {
    let watch = Watch::start(path)?;
    let ids = in_file(path, || {
        let (mut file, len) = files::open(path)?;
        // Room for UTF-32, and for an array's header.
        let most = 4 * limits::MAX_STREAM_ID_BYTES as u64 * (sequences as u64 + 16);
        limits::at_most("the size of the ids for this batch, in bytes,", len, most)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let ids: Vec<String> = if bytes.starts_with(b"\x93NUMPY") {
            let mut npy = Npy::open(path)?;
            npy.check_vector("the ids", sequences)?;
            (0..sequences).map(|_| npy.read_text()).collect::<Result<_>>()?
        } else {
            lines(&bytes, sequences)?
        };
        index_ids(&ids)?;
        Ok(ids)
    });
    watch.check().and(ids)
}

fn lines(bytes: &[u8], sequences: usize) -> Result<Vec<String>> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::format("the ids are neither UTF-8 text nor an .npy file"))?;
    let lines = text.trim_end().lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    if let Some(blank) = lines.clone().position(str::is_empty) {
        return Err(Error::format(format!("line {} is blank, but each line must have an id", blank + 1)));
    }
    match lines.clone().count() {
        found if found == sequences => Ok(lines.map(String::from).collect()),
        found => Err(Error::invalid(format!("there are {found} ids, one a line, but {sequences} sequences"))),
    }
}
