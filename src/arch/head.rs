//! What follows a language model's final norm: the head that predicts tokens, a classifier's, or none.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value};

use super::{Decoder, json::config_error};
use crate::{Error, Linear, Result, limits, weights::Weights};

/// What a fine-tuned model labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Labelled {
    /// Each sequence, by its last token that is not the config's `pad_token_id`.
    Sequences,
    /// Each token.
    Tokens,
}

/// A head that was trained to give labels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Classifier {
    /// The config's `id2label`, in the order of the logits.
    pub labels: Vec<String>,
    /// What gets a label.
    pub labelled: Labelled,
    /// The config's `problem_type`, such as `multi_label_classification`.
    pub problem_type: Option<String>,
}

/// What a config says of its head.
pub(super) struct HeadConfig {
    labelled: Option<Labelled>,
    /// Whether it names a backbone, such as `Qwen3_5TextModel`, which may have no head at all.
    is_backbone: bool,
    /// It is read only for a classifier.
    id2label: Option<Value>,
    problem_type: Option<String>,
}

pub(super) struct Ends {
    pub embeddings: Arc<Linear>,
    pub head: Option<Arc<Linear>>,
    pub classifier: Option<Classifier>,
}

impl HeadConfig {
    pub fn read(config: &Map<String, Value>) -> Self {
        let class = config.get("architectures").and_then(|classes| classes[0].as_str()).unwrap_or_default();
        let kinds = [("ForSequenceClassification", Labelled::Sequences), ("ForTokenClassification", Labelled::Tokens)];
        Self {
            labelled: kinds.into_iter().find(|(end, _)| class.ends_with(end)).map(|(_, labelled)| labelled),
            is_backbone: class.ends_with("Model"),
            id2label: config.get("id2label").filter(|labels| !labels.is_null()).cloned(),
            problem_type: config.get("problem_type").and_then(Value::as_str).map(String::from),
        }
    }

    /// An adapter with PEFT's `task_type` brings its own head, whose labels a base without one does not know.
    pub fn adapt(&mut self, task: Option<&str>) {
        let labelled = match task {
            Some("SEQ_CLS") => Some(Labelled::Sequences),
            Some("TOKEN_CLS") => Some(Labelled::Tokens),
            _ => return,
        };
        if labelled != self.labelled {
            *self = Self { labelled, is_backbone: false, id2label: None, problem_type: None };
        }
    }

    /// `root` is what the names of the backbone's tensors start with.
    pub fn build(self, decoder: &Decoder, weights: &mut Weights<'_>, root: &str) -> Result<Ends> {
        let (table, shape) = (format!("{root}{}", decoder.embeddings), [decoder.vocab_size, decoder.d_model]);
        let lm_head = &format!("{}lm_head", weights.root_of("lm_head").unwrap_or_default());
        // A tied matrix may be stored under either name, or under both.
        let only_head = decoder.tied && !weights.has(&table) && weights.has(lm_head);
        let embeddings = weights.matrix(if only_head { lm_head } else { &table }, shape)?;
        let is_needed = !decoder.tied && !self.is_backbone;
        let has_own = self.labelled.is_none() && (is_needed || weights.has(lm_head));
        let mut head = has_own.then(|| weights.matrix(lm_head, shape)).transpose()?;
        if let Some(stored) = head.as_ref().filter(|_| decoder.tied) {
            if stored.equals(&embeddings)? {
                head = None;
            } else {
                let warning = "tie_word_embeddings is true, but the stored lm_head differs from the embeddings, so it \
                               is used; set tie_word_embeddings to false to silence this";
                weights.summary.warnings.push(warning.into());
            }
        }
        let embeddings = Arc::new(weights.pack(embeddings)?);
        if decoder.tied && head.is_none() && self.labelled.is_none() {
            return Ok(Ends { head: Some(embeddings.clone()), embeddings, classifier: None });
        }
        // A token reads only one row of the embeddings.
        weights.summary.bytes_per_token = 0;
        let Some(labelled) = self.labelled else {
            return Ok(Ends {
                embeddings,
                head: head.map(|head| weights.pack(head).map(Arc::new)).transpose()?,
                classifier: None,
            });
        };
        weights.skip(None, |name| name.strip_suffix(".weight") == Some(lm_head));
        let score = format!("{}score", weights.root_of("score").unwrap_or_default());
        let labels = self.labels(weights.shape(&format!("{score}.weight")).and_then(|shape| shape.first().copied()))?;
        let head = weights.unquantized_linear(&score, [labels.len(), decoder.d_model])?;
        let classifier = Classifier { labels, labelled, problem_type: self.problem_type };
        Ok(Ends { embeddings, head: Some(head.into()), classifier: Some(classifier) })
    }

    /// Without `id2label` there are as many as are `stored`, with the names that transformers gives them.
    fn labels(&self, stored: Option<usize>) -> Result<Vec<String>> {
        let named: Option<BTreeMap<usize, String>> = self
            .id2label
            .as_ref()
            .map(serde_path_to_error::deserialize)
            .transpose()
            .map_err(|error| config_error("id2label", error))?;
        let count = named.as_ref().map(BTreeMap::len).or(stored).unwrap_or(2);
        limits::positive("the number of labels", count, limits::MAX_WIDTH)?;
        let label = |id| match &named {
            Some(named) => {
                named.get(&id).cloned().ok_or_else(|| Error::format(format!("id2label lacks the label {id}")))
            }
            None => Ok(format!("LABEL_{id}")),
        };
        (0..count).map(label).collect()
    }
}
