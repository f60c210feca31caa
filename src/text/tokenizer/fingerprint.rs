//! Tells tokenizers apart. Pickles and the progress of jobs store these hashes, so they must never change.

use serde_json::json;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::Tokenizer;
use crate::weights::gguf::{Metadata, Strings};

impl Tokenizer {
    /// With the tokens that start and end a text for its model.
    pub fn fingerprint(&self, start: &[u32], end: &[u32]) -> u128 {
        let (source, eos) = (format!("{:032x}", self.source_hash), self.declared.eos.as_ref().map(|eos| &eos.ids));
        let tokens = json!([start, end, self.declared.bos, eos, self.markers()]);
        xxh3_128(json!([source, tokens, self.chat_template]).to_string().as_bytes())
    }

    pub(super) fn read_from(self, text: &str) -> Self {
        Self { source_hash: xxh3_128(text.as_bytes()), ..self }
    }

    pub(super) fn read_from_gguf(self, metadata: &Metadata) -> Self {
        let (mut hash, key) = (Xxh3::new(), |name: &str| format!("tokenizer.ggml.{name}"));
        let lists = ["tokens", "merges"].map(|name| metadata.get::<&Strings>(&key(name)).ok().flatten());
        for spelling in lists.into_iter().flatten().flat_map(|list| list.iter()) {
            hash.update(spelling);
            hash.update(b"\0");
        }
        let names = ["model", "pre"].map(|name| metadata.get::<String>(&key(name)).ok().flatten());
        let flags = ["add_space_prefix", "normalizer.nfc"].map(|name| metadata.get::<bool>(&key(name)).ok().flatten());
        hash.update(json!([names, flags]).to_string().as_bytes());
        let kinds = metadata.get::<Vec<usize>>(&key("token_type")).ok().flatten().unwrap_or_default();
        hash.update(&kinds.into_iter().map(|kind| kind as u8).collect::<Vec<_>>());
        let scores = metadata.get::<Vec<f64>>(&key("scores")).ok().flatten().unwrap_or_default();
        scores.into_iter().for_each(|score| hash.update(&score.to_le_bytes()));
        Self { source_hash: hash.digest128(), ..self }
    }
}
