//! `linattn info`.

use serde_json::{Value, json};

use super::{any_model::AnyModel, args::InfoArgs, table};
use crate::{Backend, Mode, Result, exec::DATA_CACHES};

const BUILD: [(&str, &str); 4] = [
    ("version", env!("CARGO_PKG_VERSION")),
    ("compiler", env!("LINATTN_COMPILER")),
    ("target", env!("LINATTN_TARGET")),
    ("profile", env!("LINATTN_PROFILE")),
];

pub(super) fn info(args: &InfoArgs) -> Result<String> {
    let (engine, model, caches) = (args.engine.build()?, AnyModel::from_args(&args.model)?, &*DATA_CACHES);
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
    rows.extend(model.map(|model| ("model", describe(&model))));
    #[cfg(feature = "text")]
    rows.extend(tokens.iter().flat_map(super::text::TokenFacts::rows));
    Ok(table(&rows))
}

fn model_facts(model: &AnyModel) -> Value {
    let stack = model.stack();
    let mut facts = json!({
        "model_type": "linattn",
        "d_model": stack.width(),
        "n_heads": stack.layers[0].attention.layout.query_heads,
        "n_layers": stack.layers.len(),
        "mode": mode(model),
        "flops_per_token": model.flops_per_token(),
        "weight_bytes_per_token": stack.bytes_per_token,
    });
    if let AnyModel::Language(model) = model {
        facts["model_type"] = model.model_type().into();
        facts["vocab_size"] = model.vocab_size().into();
    }
    facts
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
    let (stack, heads) = (model.stack(), model.stack().layers[0].attention.layout.query_heads);
    format!("{kind}, d_model {}, n_heads {heads}, n_layers {}", stack.width(), stack.layers.len())
}
