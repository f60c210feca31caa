//! Loads a model's draft block apart from its other weights. The block changes no result, so it changes neither the
//! fingerprint nor the precision, and a model whose block cannot be read does without.

use super::{Decoder, forms};
use crate::{
    Tensors,
    nn::DraftBlock,
    weights::{Fingerprint, LoadOptions, Summary, Weights},
};

/// `summary` is the model's, which has skipped the block's tensors so far.
pub(super) fn load(
    decoder: &Decoder,
    tensors: &Tensors,
    options: &LoadOptions,
    gguf_names: Option<fn(&str) -> String>,
    summary: &mut Summary,
) -> Option<DraftBlock> {
    let options = LoadOptions { progress: None, ..options.clone() };
    let mut weights = Weights::new(tensors, &options, Fingerprint::default()).ok()?.with_gguf_names(gguf_names);
    weights.skip(None, |name| !forms::is_draft(name, decoder.n_layers));
    forms::tidy(&mut weights);
    weights.check_room().ok()?;
    let block = decoder.blocks.draft_block(&mut weights).ok()??;

    // Further blocks, and copies of the embeddings or the head, stay unused.
    weights.skip(Some(forms::DRAFT), |_| true);
    let own = weights.finish().ok()?;
    summary.skipped.remove(forms::DRAFT);
    summary.skipped.extend(own.skipped);
    own.storage.into_iter().for_each(|(name, bytes)| *summary.storage.entry(name).or_default() += bytes);
    Some(block)
}
