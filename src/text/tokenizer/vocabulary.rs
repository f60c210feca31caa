//! The stage of the pipeline that turns words into ids.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use tokenizers::{Model, ModelWrapper, Result, Token, models::TrainerWrapper, models::bpe::BpeTrainer};

use super::bpe::Bpe;

#[derive(Deserialize)]
#[serde(from = "ModelWrapper")]
pub(super) enum Vocabulary {
    Json(Box<ModelWrapper>),
    Gguf(Box<Bpe>),
}

impl From<ModelWrapper> for Vocabulary {
    fn from(model: ModelWrapper) -> Self {
        Self::Json(model.into())
    }
}

impl Model for Vocabulary {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, word: &str) -> Result<Vec<Token>> {
        match self {
            Self::Json(model) => model.tokenize(word),
            Self::Gguf(bpe) => Ok(bpe.tokenize(word)),
        }
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        match self {
            Self::Json(model) => model.token_to_id(token),
            Self::Gguf(bpe) => bpe.tokens.id(token),
        }
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        match self {
            Self::Json(model) => model.id_to_token(id),
            Self::Gguf(bpe) => bpe.tokens.used(id).map(String::from),
        }
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        match self {
            Self::Json(model) => model.get_vocab(),
            Self::Gguf(bpe) => (0..bpe.tokens.len()).filter_map(|id| Some((self.id_to_token(id)?, id))).collect(),
        }
    }

    fn get_vocab_size(&self) -> usize {
        match self {
            Self::Json(model) => model.get_vocab_size(),
            Self::Gguf(bpe) => bpe.tokens.len() as usize,
        }
    }

    fn save(&self, _: &Path, _: Option<&str>) -> Result<Vec<PathBuf>> {
        Err("this vocabulary is only read".into())
    }

    fn get_trainer(&self) -> TrainerWrapper {
        BpeTrainer::default().into()
    }
}
