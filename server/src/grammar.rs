//! Enforces `response_format`, by ruling out the tokens that would break it.

use std::sync::{Arc, OnceLock};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use crate::{
    Constraint, Vocabulary,
    error::{ApiError, Result},
    reply::THINKING,
    routes::Server,
};

const PARAM: &str = "response_format";

/// It indexes the vocabulary when it is first used.
#[derive(Default)]
pub(crate) struct Grammars(OnceLock<std::result::Result<ParserFactory, String>>);

pub(crate) struct Grammar {
    matcher: Matcher,
    end_of_thinking: Option<u32>,
    ends: Vec<u32>,
}

fn factory(Vocabulary { tokens, ends }: &Vocabulary) -> std::result::Result<ParserFactory, String> {
    let ends: Vec<_> = ends.iter().copied().filter(|&id| (id as usize) < tokens.len()).collect();
    let &end = ends.first().ok_or("the model has no end token")?;
    let word = |(id, (bytes, is_special)): (u32, &(Vec<u8>, bool))| match *is_special || ends.contains(&id) {
        true => [&[TokTrie::SPECIAL_TOKEN_MARKER], &bytes[..]].concat(),
        false => bytes.clone(),
    };
    let words: Vec<_> = (0..).zip(tokens).map(word).collect();
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(&ends);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

impl Grammars {
    /// None for plain text. A schema's references are never fetched.
    pub fn compile(&self, server: &Server, format: &Value) -> Result<Option<Grammar>> {
        let mut schema = match (format["type"].as_str(), &format["json_schema"]["schema"]) {
            (Some("text"), _) => return Ok(None),
            (Some("json_object"), _) => json!({"type": "object"}),
            (Some("json_schema"), schema @ Value::Object(_)) => schema.clone(),
            _ => {
                return Err(ApiError::invalid(
                    PARAM,
                    "the type must be text, json_object, or json_schema with a schema",
                ));
            }
        };
        // With no bound on white space, a weak model may write nothing else.
        schema["x-guidance"] = json!({"whitespace_pattern": r"[ \n\t]{1,20}"});
        let vocabulary = server.vocabulary();
        let factory =
            self.0.get_or_init(|| factory(vocabulary)).as_ref().map_err(|why| ApiError::invalid(PARAM, why))?;
        let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema)));
        if let Some(why) = matcher.get_error() {
            let why = why.lines().next().unwrap_or_default();
            return Err(ApiError::invalid(PARAM, format!("the schema cannot be enforced: {why}")));
        }
        let end_of_thinking = (0..).zip(&vocabulary.tokens).find(|(_, (bytes, _))| bytes == THINKING[1].as_bytes());
        Ok(Some(Grammar { matcher, end_of_thinking: end_of_thinking.map(|(id, _)| id), ends: vocabulary.ends.clone() }))
    }
}

impl Grammar {
    /// While the model thinks, it may write anything, but may not end.
    pub fn constraint(&self, is_thinking: bool) -> Result<Constraint> {
        if is_thinking && self.end_of_thinking.is_none() {
            return Err(ApiError::invalid(
                PARAM,
                "this model has no single token that ends its thinking; turn thinking off",
            ));
        }
        let (mut matcher, ends) = (self.matcher.deep_clone(), self.ends.clone());
        let mut awaited = self.end_of_thinking.filter(|_| is_thinking);
        Ok(Box::new(move |last, logits| {
            let failed = |error: &dyn ToString| format!("response_format could not be enforced: {}", error.to_string());
            if awaited.is_none() {
                last.into_iter().try_for_each(|id| matcher.consume_token(id)).map_err(|error| failed(&error))?;
            } else if awaited.take_if(|end| Some(*end) == last).is_none() {
                ends.iter()
                    .for_each(|&id| logits.get_mut(id as usize).into_iter().for_each(|end| *end = f32::NEG_INFINITY));
                return Ok(());
            }
            let allowed = matcher.compute_mask_or_eos().map_err(|error| failed(&error))?;
            (0..)
                .zip(logits)
                .filter(|(id, _)| !allowed.is_allowed(*id))
                .for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
            Ok(())
        }))
    }
}
