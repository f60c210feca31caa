//! What a model has said so far.

use std::{
    hash::{BuildHasher, RandomState},
    time::SystemTime,
};

use serde_json::{Value, json};

/// A reply, which grows at its end until it has a `finish`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// In the order in which they were written.
    pub blocks: Vec<Block>,
    /// Why it ended, once it has.
    pub finish: Option<Finish>,
}

/// A stretch of thinking or of text, or one call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Block {
    /// What it is.
    pub kind: BlockKind,
    /// Of a call: its arguments as a JSON object. They are valid JSON only if the model finished them.
    pub text: String,
}

/// What a [`Block`] is.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum BlockKind {
    Thinking,
    Text,
    Call { id: String, name: String },
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    End,
    /// The model ended it, and waits for the results of its calls.
    Calls,
    /// At this stop string.
    StopString(String),
    /// At the limit of tokens, or at the end of the context.
    Length,
}

impl Finish {
    /// OpenAI's word for it: `stop`, `tool_calls` or `length`.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::End | Self::StopString(_) => "stop",
            Self::Calls => "tool_calls",
            Self::Length => "length",
        }
    }
}

/// A call of a tool.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call<'a> {
    /// What the message with its result has as its `tool_call_id`.
    pub id: &'a str,
    /// The tool's.
    pub name: &'a str,
    /// A JSON object, if the model finished it.
    pub arguments: &'a str,
}

/// How much of a reply someone has read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    blocks: usize,
    /// Of the last of those.
    bytes: usize,
}

/// What a block has gained.
#[derive(Debug)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The block's place in the reply.
    pub index: usize,
    /// The block's.
    pub kind: &'a BlockKind,
    /// It is empty only in a block's first piece.
    pub text: &'a str,
    /// Whether the block is new.
    pub is_first: bool,
}

impl Reply {
    /// All the thinking, without its markers.
    pub fn thinking(&self) -> String {
        self.joined(&BlockKind::Thinking)
    }

    /// All that is neither thinking nor a call.
    pub fn text(&self) -> String {
        self.joined(&BlockKind::Text)
    }

    fn joined(&self, kind: &BlockKind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    /// In order.
    pub fn calls(&self) -> impl Iterator<Item = Call<'_>> {
        self.blocks.iter().filter_map(|block| match &block.kind {
            BlockKind::Call { id, name } => Some(Call { id, name, arguments: &block.text }),
            _ => None,
        })
    }

    /// What has come since `cursor`, which moves to the end.
    pub fn since(&self, cursor: &mut Cursor) -> Vec<Piece<'_>> {
        let end = Cursor { blocks: self.blocks.len(), bytes: self.blocks.last().map_or(0, |block| block.text.len()) };
        let Cursor { blocks, bytes } = std::mem::replace(cursor, end);
        let pieces = self.blocks.iter().enumerate().skip(blocks.saturating_sub(1)).map(|(index, block)| {
            let is_first = index >= blocks;
            Piece { index, kind: &block.kind, text: &block.text[if is_first { 0 } else { bytes }..], is_first }
        });
        pieces.filter(|piece| piece.is_first || !piece.text.is_empty()).collect()
    }

    /// The assistant's message, to add to a [`Chat`](super::Chat).
    pub fn to_message(&self) -> Value {
        let (mut message, thinking) = (json!({"role": "assistant", "content": self.text()}), self.thinking());
        if !thinking.is_empty() {
            message["reasoning_content"] = thinking.into();
        }
        if self.calls().next().is_some() {
            let function = |call: Call| json!({"name": call.name, "arguments": call.arguments});
            let in_message = |call: Call| json!({"id": call.id, "type": "function", "function": function(call)});
            message["tool_calls"] = self.calls().map(in_message).collect();
        }
        message
    }

    /// Adds thinking or text.
    pub(super) fn append(&mut self, kind: BlockKind, text: &str) {
        match self.blocks.last_mut() {
            Some(last) if last.kind == kind => last.text += text,
            _ if text.is_empty() => {}
            _ => self.blocks.push(Block { kind, text: text.into() }),
        }
    }
}

/// A name that nothing else has.
pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(SystemTime::now()))
}
