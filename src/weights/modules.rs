//! The `modules.json` of sentence-transformers, which lists the steps from a text to its vector.

use std::path::Path;

use serde::Deserialize;

use super::room;
use crate::{Error, Result, error::in_file};

pub(crate) const MODULES: &str = "modules.json";
/// The settings of the step that runs the model, and of the whole.
pub(crate) const SETTINGS: [&str; 2] = ["sentence_bert_config.json", "config_sentence_transformers.json"];

#[derive(Deserialize)]
pub(crate) struct Module {
    /// Its folder, beside the list.
    pub path: String,
    #[serde(rename = "type")]
    pub class: String,
}

impl Module {
    pub fn list(path: &Path) -> Result<Vec<Self>> {
        let invalid = |error| Error::format(format!("not a valid list of modules: {error}"));
        in_file(path, || serde_json::from_str(&room::read_config(path)?).map_err(invalid))
    }

    /// Such as `Pooling`, if it is one of the library's own. Their paths in it differ between its releases.
    pub fn kind(&self) -> Option<&str> {
        self.class.strip_prefix("sentence_transformers.")?.rsplit('.').next()
    }

    pub fn config(&self) -> String {
        format!("{}/config.json", self.path)
    }
}

/// The files beside a list that say how to embed. A list that cannot be read matters only to one who embeds.
#[cfg(feature = "hub")]
pub(crate) fn files(list: &Path) -> Vec<String> {
    let poolings = Module::list(list).into_iter().flatten().filter(|module| module.kind() == Some("Pooling"));
    poolings.take(1).map(|module| module.config()).chain(SETTINGS.map(String::from)).collect()
}
