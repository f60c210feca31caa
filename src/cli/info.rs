//! `linattn info`.

use serde_json::json;

use super::{args::InfoArgs, caches::data_caches, table};
use crate::{Backend, Model, Result};

const BUILD: [(&str, &str); 4] = [
    ("version", env!("CARGO_PKG_VERSION")),
    ("compiler", env!("LINATTN_COMPILER")),
    ("target", env!("LINATTN_TARGET")),
    ("profile", env!("LINATTN_PROFILE")),
];

pub(super) fn info(args: &InfoArgs) -> Result<String> {
    let (engine, model, caches) = (args.engine.build()?, args.model.load()?, data_caches());
    let backends: Vec<_> = Backend::available().map(Backend::name).collect();
    if args.json {
        let mut facts = json!({
            "backend": engine.backend().name(),
            "backends": backends,
            "threads": engine.threads(),
            "caches": caches.iter().map(|cache| json!({"level": cache.level, "bytes": cache.kib * 1024})).collect::<Vec<_>>(),
            "chunk_size": engine.chunk_size(),
            "block_size": engine.block_size(),
        });
        BUILD.iter().for_each(|&(key, value)| facts[key] = value.into());
        if let Some(model) = model {
            let config = model.config();
            facts["model"] = json!({
                "d_model": config.d_model(),
                "n_heads": config.n_heads(),
                "n_layers": config.n_layers(),
                "mode": mode(&model),
                "flops_per_token": model.flops_per_token(),
            });
        }
        return Ok(format!("{facts:#}"));
    }

    let caches: Vec<_> = caches.iter().map(|cache| format!("L{} {} KiB", cache.level, cache.kib)).collect();
    let mut rows = vec![
        ("back end", engine.backend().to_string()),
        ("available", backends.join(", ")),
        ("threads", engine.threads().to_string()),
        ("caches", if caches.is_empty() { "unknown".into() } else { caches.join(", ") }),
        ("tuning", format!("chunks of {} tokens, blocks of {}", engine.chunk_size(), engine.block_size())),
    ];
    rows.extend(BUILD.map(|(label, fact)| (label, fact.into())));
    rows.extend(model.map(|model| ("model", describe(&model))));
    Ok(table(&rows))
}

fn mode(model: &Model) -> String {
    format!("{:?}", model.config().attention.mode).to_lowercase()
}

pub(super) fn describe(model: &Model) -> String {
    let config = model.config();
    format!(
        "{}, d_model {}, n_heads {}, n_layers {}",
        mode(model),
        config.d_model(),
        config.n_heads(),
        config.n_layers()
    )
}
