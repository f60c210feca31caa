use crate::{
    nn::{
        Block,
        ends::{InputEnd, OutputEnd},
    },
    weights::Summary,
};

/// What every kind of model is made of.
pub(crate) struct Parts {
    pub model_type: &'static str,
    pub input: InputEnd,
    /// At least one.
    pub blocks: Vec<Block>,
    pub output: OutputEnd,
    /// The most tokens that a stream may have.
    pub context_length: Option<u64>,
    pub summary: Summary,
}
