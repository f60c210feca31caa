//! `linattn info`.

use std::{collections::BTreeMap, sync::Arc};

use clap::Args;
use serde_json::{Value, json};

use super::{
    args::{EngineArgs, LoadedModel},
    footprint::Footprint,
    model_args::ModelArgs,
    table,
};
use crate::{
    Backend, Mode, Result,
    exec::{DATA_CACHES, memory::in_words},
    model::Network,
    nn::Mixer,
};

#[derive(Args)]
pub(super) struct InfoArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[cfg(feature = "text")]
    #[command(flatten)]
    tokenizer: super::text::TokenizerArgs,
    /// Fetch the weights of a model on the hub, which are otherwise judged by their headers
    #[cfg(feature = "hub")]
    #[arg(long, requires = "model")]
    download: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

const BUILD: [(&str, &str); 4] = [
    ("version", env!("CARGO_PKG_VERSION")),
    ("compiler", env!("LINATTN_COMPILER")),
    ("target", env!("LINATTN_TARGET")),
    ("profile", env!("LINATTN_PROFILE")),
];

struct Examined {
    network: Arc<Network>,
    footprint: Footprint,
    #[cfg(feature = "text")]
    tokens: Option<super::text::TokenFacts>,
}

/// The model that `args` name, if they name one.
fn examine(args: &InfoArgs) -> Result<Option<Examined>> {
    #[cfg(feature = "hub")]
    if !args.download
        && let Some((_path, mut outline)) = args.model.outline(false)?
    {
        let model = args.model.loader().load_outline(&mut outline)?;
        #[cfg(feature = "text")]
        let facts = |model| args.tokenizer.facts_of_outline(&args.model, model, &_path, &outline.form);
        return Ok(Some(Examined {
            footprint: Footprint::of(&model.network, outline.download_bytes),
            #[cfg(feature = "text")]
            tokens: model.language.as_ref().map(facts).transpose()?,
            network: model.network,
        }));
    }
    let Some(model) = LoadedModel::load(&args.model)? else { return Ok(None) };
    Ok(Some(Examined {
        footprint: Footprint::of(&model.network, 0),
        #[cfg(feature = "text")]
        tokens: model.language.map(|model| args.tokenizer.facts(&args.model, &model)).transpose()?,
        network: model.network,
    }))
}

pub(super) fn info(args: &InfoArgs) -> Result<String> {
    let (engine, model, caches) = (args.engine.build()?, examine(args)?, &*DATA_CACHES);
    let engine = model.as_ref().map_or(engine.clone(), |model| engine.tuned_for(model.network.tuning_key).into_owned());
    let backends: Vec<_> = Backend::available().map(Backend::name).collect();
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
            facts["model"] = model_facts(&model.network);
            facts["model"]["bytes"] = json!(model.footprint);
            #[cfg(feature = "text")]
            model.tokens.iter().for_each(|tokens| tokens.add_to(&mut facts["model"]));
        }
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
    if let Some(model) = model {
        rows.extend(model_rows(&model.network).into_iter().chain(model.footprint.rows()));
        #[cfg(feature = "text")]
        rows.extend(model.tokens.iter().flat_map(super::text::TokenFacts::rows));
    }
    Ok(table(&rows))
}

fn model_facts(model: &Network) -> Value {
    let mut facts = json!({
        "model_type": model.model_type,
        "d_model": model.width(),
        "n_heads": heads(model),
        "n_layers": model.blocks.len(),
        "mode": mode(model),
        "flops_per_token": model.flops_per_token,
        "weight_bytes_per_token": model.weights.bytes_per_token,
        "precision": model.weights.precision.to_string(),
        "weight_bytes": model.weights.storage,
        "layers": layer_kinds(model),
        "skipped_tensors": model.weights.skipped,
        "context_length": model.context_length,
    });
    if let Some(vocab_size) = model.input.vocab_size() {
        facts["vocab_size"] = vocab_size.into();
    }
    if is_own_format(model) {
        facts["input_width"] = model.input.width().into();
        facts["output_width"] = model.output_width().into();
        facts["pooling"] = pooling(model).into();
    }
    facts
}

fn model_rows(model: &Network) -> Vec<(&'static str, String)> {
    let listed = |items: Vec<String>| items.join(", ");
    let layers = layer_kinds(model).into_iter().map(|(kind, count)| format!("{count} {kind}"));
    let storage = model.weights.storage.iter().map(|(name, &bytes)| format!("{} of {name}", in_words(bytes)));
    let skipped = model.weights.skipped.iter().map(|(kind, count)| format!("{count} {kind} tensors"));
    let rows = [
        ("model", describe(model)),
        ("task", task(model)),
        ("layers", listed(layers.collect())),
        ("weights", listed(storage.collect())),
        ("precision", model.weights.precision.to_string()),
        ("context", model.context_length.map(|tokens| format!("{tokens} tokens")).unwrap_or_default()),
        ("skipped", listed(skipped.collect())),
    ];
    rows.into_iter().filter(|(_, text)| !text.is_empty()).collect()
}

fn is_own_format(model: &Network) -> bool {
    model.model_type == "linattn"
}

fn pooling(model: &Network) -> Option<String> {
    model.output.pooling.map(|pooling| format!("{pooling:?}").to_lowercase())
}

/// What goes in and what comes out, or nothing for a language model or a stack without ends.
fn task(model: &Network) -> String {
    let has_ends = model.input.layer.is_some() || model.input.positions.is_some() || !model.output.ends_with_norm();
    if !has_ends || !is_own_format(model) {
        return String::new();
    }
    let input = match model.input.vocab_size() {
        Some(vocab_size) => format!("token ids below {vocab_size}"),
        None => format!("{} values a token", model.input.width()),
    };
    let per = pooling(model).map_or("token".into(), |pooling| format!("sequence ({pooling} pooling)"));
    format!("{input} in, {} values a {per} out", model.output_width())
}

/// How many layers there are of each kind.
fn layer_kinds(model: &Network) -> BTreeMap<&'static str, usize> {
    let mut kinds = BTreeMap::new();
    model.mixers().for_each(|mixer| *kinds.entry(mixer.name()).or_default() += 1);
    kinds
}

/// Those of the first layer that has heads.
fn heads(model: &Network) -> usize {
    model.head_layout().query_heads
}

fn mode(model: &Network) -> String {
    let own = |mixer: &Mixer| if let Mixer::Linear(mixer) = mixer { Some(mixer.operator.mode) } else { None };
    let mode = model.mixers().find_map(own).unwrap_or(Mode::Causal);
    format!("{mode:?}").to_lowercase()
}

pub(super) fn describe(model: &Network) -> String {
    let kind = match model.input.vocab_size().filter(|_| !is_own_format(model)) {
        Some(vocab_size) => format!("{}, vocab_size {vocab_size}", model.model_type),
        None => mode(model),
    };
    let heads = heads(model);
    format!("{kind}, d_model {}, n_heads {heads}, n_layers {}", model.width(), model.blocks.len())
}
