//! The largest sizes that are accepted. Larger ones give [`Error::Limit`] before any allocation.
//!
//! Later releases may raise these, but do not lower them.

use crate::{Error, Result};

/// `d_model`, `d_ff`, a vocabulary, a table of positions, and the widths of a [`Linear`](crate::Linear).
pub const MAX_WIDTH: usize = 1 << 18;
/// Layers in a model.
pub const MAX_LAYERS: usize = 4096;
/// Weights in a model.
pub const MAX_WEIGHTS: u64 = 1 << 41;
/// Floats in one sequence's attention state, `heads × K × V` with V rounded up to 16.
pub const MAX_STATE_FLOATS: usize = 1 << 28;
/// Sequences in a batch, and streams in a state file.
pub const MAX_SEQUENCES: usize = 1 << 24;
/// Bytes in the id of a stream.
pub const MAX_STREAM_ID_BYTES: usize = 256;
/// Tokens in a chunk.
pub const MAX_CHUNK_SIZE: usize = 1024;
/// Tokens in a block.
pub const MAX_BLOCK_SIZE: usize = 1 << 16;
/// Threads in an engine's own pool.
pub const MAX_THREADS: usize = 1024;
/// Bytes in a config file or a tuning file.
pub const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// Bytes in a document or a prompt.
pub const MAX_TEXT_BYTES: u64 = 1 << 24;
/// Stop strings of a generation.
pub const MAX_STOPS: usize = 64;
/// Bytes in a stop string.
pub const MAX_STOP_BYTES: usize = 1024;
/// Alternatives whose log-probabilities are reported for a token.
pub const MAX_ALTERNATIVES: usize = 100;
/// Tokens that are drafted for one text at a time.
pub const MAX_DRAFTS: usize = 32;
/// Bytes in a JSON schema, without its white space.
pub const MAX_SCHEMA_BYTES: u64 = 1 << 18;
/// Levels of objects and lists in a schema.
pub const MAX_SCHEMA_DEPTH: u64 = 48;
/// The sum of the levels at which a schema's different `$ref`s stand.
pub const MAX_SCHEMA_REFERENCES: u64 = 1500;
/// The sum of a schema's `minItems` or `maxItems`, and `minProperties` or `maxProperties`.
pub const MAX_SCHEMA_ITEMS: u64 = 10_000;
/// Values in a schema, with the alternatives under its `allOf`s multiplied out.
pub const MAX_SCHEMA_PARTS: u64 = 20_000;
/// Bytes in all the values that a chat template makes for one prompt.
pub const MAX_TEMPLATE_MEMORY: usize = 1 << 28;
/// Tools in a conversation.
pub const MAX_TOOLS: usize = 512;
/// Parameters of a tool whose calls a grammar binds.
pub const MAX_BOUND_PARAMETERS: u64 = 128;
/// Bytes in the grammar of a conversation's calls, which is a few times as large as their schemas.
pub const MAX_CALL_GRAMMAR_BYTES: u64 = 1 << 20;
/// Choices for one prompt of a request.
pub const MAX_CHOICES: usize = 128;
/// Commas and opening brackets in a request, beyond one for each token of the context.
pub const MAX_REQUEST_VALUES: usize = 100_000;
/// Tokens in the prompts of all the choices of a request for completions.
pub const MAX_REQUEST_TOKENS: usize = 1 << 22;
/// Log-probabilities in the answer to a request.
pub const MAX_REPLY_LOGPROBS: usize = 500_000;
/// Keys in a GGUF file, and tensors in one.
pub const MAX_GGUF_ENTRIES: u64 = 1 << 18;
/// Bytes in the header of a safetensors or GGUF file, in an index of shards, and in a `tokenizer.json`.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) fn at_most(what: &'static str, value: u64, limit: u64) -> Result<()> {
    if value > limit { Err(Error::Limit { what, value, limit }) } else { Ok(()) }
}

/// Accepts `1..=limit`.
pub(crate) fn positive(what: &'static str, value: usize, limit: usize) -> Result<()> {
    if value == 0 {
        return Err(Error::invalid(format!("{what} must be at least 1")));
    }
    at_most(what, value as u64, limit as u64)
}
