//! `linattn info`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{any_model::AnyModel, args::InfoArgs, table};
use crate::{
    Backend, Mode, Model, Result,
    exec::{DATA_CACHES, memory::in_words},
};

const BUILD: [(&str, &str); 4] = [
    ("version", env!("CARGO_PKG_VERSION")),
    ("compiler", env!("LINATTN_COMPILER")),
    ("target", env!("LINATTN_TARGET")),
    ("profile", env!("LINATTN_PROFILE")),
];

pub(super) fn info(args: &InfoArgs) -> Result<String> {
    let (engine, model, caches) = (args.engine.build()?, AnyModel::from_args(&args.model)?, &*DATA_CACHES);
    let engine = model.as_ref().map_or(engine.clone(), |model| engine.tuned_for(model.stack().tuning_key).into_owned());
    let backends: Vec<_> = Backend::available().map(Backend::name).collect();
    #[cfg(feature = "text")]
    let tokens = match &model {
        Some(AnyModel::Language(model)) => Some(args.tokenizer.facts(&args.model, model)?),
        _ => None,
    };
    if args.json {
        let mut facts = json!({
            "backend": engine.backend().name(),
            "backends": backends,
            "threads": engine.threads(),
            "caches": caches.iter().map(|cache| json!({"level": cache.level, "bytes": cache.kib * 1024})).collect::<Vec<_>>(),
            "chunk_size": engine.chunk_size(),
            "block_size": engine.block_size(),
            "crossover": engine.crossover(),
        });
        BUILD.iter().for_each(|&(key, value)| facts[key] = value.into());
        if let Some(model) = model {
            facts["model"] = model_facts(&model);
        }
        #[cfg(feature = "text")]
        tokens.iter().for_each(|tokens| tokens.add_to(&mut facts["model"]));
        return Ok(format!("{facts:#}"));
    }

    let caches: Vec<_> = caches.iter().map(|cache| format!("L{} {} KiB", cache.level, cache.kib)).collect();
    let mut rows = vec![
        ("back end", engine.backend().to_string()),
        ("available", backends.join(", ")),
        ("threads", engine.threads().to_string()),
        ("caches", if caches.is_empty() { "unknown".into() } else { caches.join(", ") }),
        (
            "tuning",
            format!(
                "chunks of {} tokens, blocks of {}, crossover at {}",
                engine.chunk_size(),
                engine.block_size(),
                engine.crossover()
            ),
        ),
    ];
    rows.extend(BUILD.map(|(label, fact)| (label, fact.into())));
    rows.extend(model.iter().flat_map(model_rows));
    #[cfg(feature = "text")]
    rows.extend(tokens.iter().flat_map(super::text::TokenFacts::rows));
    Ok(table(&rows))
}

fn model_facts(model: &AnyModel) -> Value {
    let stack = model.stack();
    let mut facts = json!({
        "model_type": "linattn",
        "d_model": stack.width(),
        "n_heads": heads(model),
        "n_layers": stack.blocks.len(),
        "mode": mode(model),
        "flops_per_token": model.flops_per_token(),
        "weight_bytes_per_token": stack.weights.bytes_per_token,
        "precision": stack.weights.precision.to_string(),
        "weight_bytes": stack.weights.storage,
        "layers": layer_kinds(model),
        "skipped_tensors": stack.weights.skipped,
        "context_length": stack.context_length,
    });
    if let AnyModel::Language(model) = model {
        facts["model_type"] = model.model_type().into();
    }
    if let Some(vocab_size) = model.vocab_size() {
        facts["vocab_size"] = vocab_size.into();
    }
    if let AnyModel::Plain(model) = model {
        facts["input_width"] = model.config().input_width().into();
        facts["output_width"] = model.config().output_width().into();
        facts["pooling"] = pooling(model).into();
    }
    facts
}

fn model_rows(model: &AnyModel) -> Vec<(&'static str, String)> {
    let (stack, listed) = (model.stack(), |items: Vec<String>| items.join(", "));
    let layers = layer_kinds(model).into_iter().map(|(kind, count)| format!("{count} {kind}"));
    let storage = stack.weights.storage.iter().map(|(name, &bytes)| format!("{} of {name}", in_words(bytes)));
    let skipped = stack.weights.skipped.iter().map(|(kind, count)| format!("{count} {kind} tensors"));
    let rows = [
        ("model", describe(model)),
        ("task", if let AnyModel::Plain(model) = model { task(model) } else { String::new() }),
        ("layers", listed(layers.collect())),
        ("weights", listed(storage.collect())),
        ("precision", stack.weights.precision.to_string()),
        ("context", stack.context_length.map(|tokens| format!("{tokens} tokens")).unwrap_or_default()),
        ("skipped", listed(skipped.collect())),
    ];
    rows.into_iter().filter(|(_, text)| !text.is_empty()).collect()
}

fn pooling(model: &Model) -> Option<String> {
    model.config().ends.pooling.map(|pooling| format!("{pooling:?}").to_lowercase())
}

/// What goes in and what comes out, or nothing for a stack without ends.
fn task(model: &Model) -> String {
    let config = model.config();
    if config.ends == Default::default() {
        return String::new();
    }
    let input = match config.vocab_size() {
        Some(vocab_size) => format!("token ids below {vocab_size}"),
        None => format!("{} values a token", config.input_width()),
    };
    let per = pooling(model).map_or("token".into(), |pooling| format!("sequence ({pooling} pooling)"));
    format!("{input} in, {} values a {per} out", config.output_width())
}

/// How many layers there are of each kind.
fn layer_kinds(model: &AnyModel) -> BTreeMap<&'static str, usize> {
    let mut kinds = BTreeMap::new();
    model.stack().mixers().for_each(|mixer| *kinds.entry(mixer.name()).or_default() += 1);
    kinds
}

/// Those of the first layer.
fn heads(model: &AnyModel) -> usize {
    model.stack().first_mixer().layout().query_heads
}

fn mode(model: &AnyModel) -> String {
    let mode = if let AnyModel::Plain(model) = model { model.config().attention.mode } else { Mode::Causal };
    format!("{mode:?}").to_lowercase()
}

pub(super) fn describe(model: &AnyModel) -> String {
    let kind = match model {
        AnyModel::Plain(_) => mode(model),
        AnyModel::Language(model) => format!("{}, vocab_size {}", model.model_type(), model.vocab_size()),
    };
    let (stack, heads) = (model.stack(), heads(model));
    format!("{kind}, d_model {}, n_heads {heads}, n_layers {}", stack.width(), stack.blocks.len())
}
