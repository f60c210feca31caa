//! What a model needs of the machine, for `linattn info`.

use serde::Serialize;

use crate::{
    exec::memory::{self, in_words},
    model::Network,
};

/// Whole pages of keys and values.
const TOKENS: usize = 1024;

/// In bytes.
#[derive(Serialize)]
pub(super) struct Footprint {
    weights: u64,
    /// The part of a stream's state that has a fixed size.
    per_stream: u64,
    per_1024_tokens: u64,
    /// Of the machine, or of the process's container.
    available: u64,
    /// 0 once the weights are here.
    to_download: u64,
}

impl Footprint {
    pub fn of(model: &Network, to_download: u64) -> Self {
        Self {
            weights: model.weights.storage.values().sum(),
            per_stream: (model.state_len() * size_of::<f32>()) as u64,
            // A bidirectional model has no streams.
            per_1024_tokens: model.new_state().map_or(0, |state| state.stream.bytes_to_reserve(TOKENS)),
            available: memory::available(),
            to_download,
        }
    }

    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let Self { weights, per_stream, per_1024_tokens, available, to_download } = *self;
        let mut memory = format!("{} for the weights, {} for each stream", in_words(weights), in_words(per_stream));
        if per_1024_tokens > 0 {
            memory += &format!(", and {} for each {TOKENS} of its tokens", in_words(per_1024_tokens));
        }
        let runs = match weights + per_stream + per_1024_tokens <= available {
            true => format!("yes; {} of memory is free", in_words(available)),
            false => format!("slowly, from the disk, since only {} of memory is free", in_words(available)),
        };
        let download =
            (to_download > 0).then(|| format!("{} at the first use, or now with --download", in_words(to_download)));
        [("memory", memory), ("runs", runs)].into_iter().chain(download.map(|text| ("download", text))).collect()
    }
}
