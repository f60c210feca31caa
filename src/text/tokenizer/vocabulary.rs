//! The stage of the pipeline that turns words into ids.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use tokenizers::{Model, ModelWrapper, Result, Token, models::TrainerWrapper, models::bpe::BpeTrainer};

use super::{
    bpe::{Bpe, Tokens},
    longest_match::LongestMatch,
};

#[derive(Deserialize)]
#[serde(from = "ModelWrapper")]
pub(super) enum Vocabulary {
    Json(Box<ModelWrapper>),
    Gguf(Box<Bpe>),
    World(Box<LongestMatch>),
}

impl From<ModelWrapper> for Vocabulary {
    fn from(model: ModelWrapper) -> Self {
        Self::Json(model.into())
    }
}

impl Vocabulary {
    /// Our own table of tokens, or else the crate's model.
    fn table(&self) -> std::result::Result<&Tokens, &ModelWrapper> {
        match self {
            Self::Json(model) => Err(model),
            Self::Gguf(bpe) => Ok(&bpe.tokens),
            Self::World(world) => Ok(&world.tokens),
        }
    }
}

impl Model for Vocabulary {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, word: &str) -> Result<Vec<Token>> {
        match self {
            Self::Json(model) => model.tokenize(word),
            Self::Gguf(bpe) => Ok(bpe.tokenize(word)),
            Self::World(world) => world.tokenize(word),
        }
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.table().map_or_else(|model| model.token_to_id(token), |tokens| tokens.id(token))
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.table().map_or_else(|model| model.id_to_token(id), |tokens| tokens.used(id).map(String::from))
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        let all = |tokens: &Tokens| (0..tokens.len()).filter_map(|id| Some((tokens.used(id)?.into(), id))).collect();
        self.table().map_or_else(ModelWrapper::get_vocab, all)
    }

    fn get_vocab_size(&self) -> usize {
        self.table().map_or_else(ModelWrapper::get_vocab_size, |tokens| tokens.len() as usize)
    }

    fn save(&self, _: &Path, _: Option<&str>) -> Result<Vec<PathBuf>> {
        Err("this vocabulary is only read".into())
    }

    fn get_trainer(&self) -> TrainerWrapper {
        BpeTrainer::default().into()
    }
}
