//! Models by their names on the Hugging Face hub.

use std::path::{Path, PathBuf};

use crate::{
    Result,
    hub::{self, Needs},
    weights::gguf::Metadata,
};

/// The path to load `model` from, which is `model` itself unless that names a model on the hub.
///
/// It does if it has the form `owner/name`, and no `owner` exists in the working folder. `@revision`
/// after it picks a branch, a tag or a commit, and `:Q4_K_M` a GGUF file. The hub is asked which commit
/// the name stands for now, and what the Hugging Face cache lacks of its config and weights is downloaded.
/// So is the base model of an adapter, even of a local one.
/// If the hub cannot be reached, the cached commit is used. The result is a folder, or the first part
/// of the GGUF file. huggingface_hub's variables apply, such as `HF_HOME`, `HF_HUB_OFFLINE` and `HF_TOKEN`.
pub fn locate(model: impl AsRef<Path>) -> Result<PathBuf> {
    Ok(hub::locate(model.as_ref(), Needs::MODEL, None)?.path)
}

/// As [`locate`], and fetches `tokenizer.json` too, with its config and the chat template if there are any.
pub fn locate_with_tokenizer(model: impl AsRef<Path>) -> Result<PathBuf> {
    Ok(hub::locate(model.as_ref(), needs(true, true), None)?.path)
}

/// Fetches a model on the hub as [`locate`] does, and gives its name with the commit: `owner/name@COMMIT`. That name
/// means the same files later, and on other machines. A path comes back as it is.
pub fn pin(model: impl AsRef<Path>) -> Result<PathBuf> {
    hub::pin(model.as_ref())
}

pub(crate) fn needs(config: bool, tokenizer: bool) -> Needs {
    Needs { weights: true, config, tokenizer: tokenizer.then_some(check_tokenizer) }
}

fn check_tokenizer(#[cfg_attr(not(feature = "text"), expect(unused_variables))] metadata: &Metadata) -> Result<()> {
    #[cfg(feature = "text")]
    super::tokenizer::Tokenizer::from_gguf(metadata)?;
    Ok(())
}
