//! The parts of a tensor's name that say how its model was saved, and not what it is.

/// What training and compiling put into names, at whichever depth they wrap a module: DataParallel, `torch.compile`,
/// activation checkpointing and offloading, and FSDP.
const WRAPPERS: [&str; 7] = [
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_offload_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_orig_module",
];

pub(super) fn unwrapped(name: &str) -> String {
    name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

/// The modules that libraries put a backbone in, in any order and perhaps several times.
const NESTS: [&str; 4] = ["model.", "language_model.", "backbone.", "base_model."];

/// `layers.0` of `model.language_model.layers.0`.
pub(crate) fn unnested(mut name: &str) -> &str {
    while let Some(rest) = NESTS.iter().find_map(|nest| name.strip_prefix(nest)) {
        name = rest;
    }
    name
}
