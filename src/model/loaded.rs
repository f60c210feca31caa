//! A model of any kind.

use std::sync::Arc;

use super::{LanguageModel, Model, Network};

#[cfg_attr(not(all(feature = "cli", feature = "text")), allow(dead_code))]
pub(crate) struct LoadedModel {
    pub network: Arc<Network>,
    pub language: Option<LanguageModel>,
}

impl From<Model> for LoadedModel {
    fn from(model: Model) -> Self {
        Self { network: model.network, language: None }
    }
}

impl From<LanguageModel> for LoadedModel {
    fn from(model: LanguageModel) -> Self {
        Self { network: model.network.clone(), language: Some(model) }
    }
}
