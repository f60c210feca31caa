//! What the programs that save a language model call its tensors, and what else they put beside them.

use super::gguf;
use crate::weights::{Weights, unnested};

/// MLX's names for stacked experts, and those of transformers.
const MLX_EXPERTS: [(&str, &str); 5] = [
    (".switch_mlp.gate_proj.weight", ".experts.gate_proj"),
    (".switch_mlp.up_proj.weight", ".experts.up_proj"),
    (".switch_mlp.down_proj.weight", ".experts.down_proj"),
    (".switch_mlp.fc1.weight", ".experts.up_proj"),
    (".switch_mlp.fc2.weight", ".experts.down_proj"),
];

/// Leaves the tensors of a model of `n_layers`, under the names that its architecture asks for.
pub(super) fn tidy(weights: &mut Weights<'_>, n_layers: usize) {
    let is_under = |name: &str, modules: &[&str]| modules.iter().any(|module| unnested(name).starts_with(module));
    weights.skip(Some("draft"), |name| is_under(name, &["mtp."]));
    if weights.is_gguf() {
        weights.skip(Some("draft"), |name| gguf::is_past_block(name, n_layers));
        // Ollama keeps the vision model in the same file, and has its own name for a bias.
        weights.skip(Some("vision"), |name| is_under(name, &["v.", "mm."]));
        weights.rename(|name| name.ends_with(".ssm_dt").then(|| format!("{name}.bias")));
    } else {
        weights.skip(Some("vision"), |name| is_under(name, &["visual.", "vision_tower."]));
        weights.rename(|name| MLX_EXPERTS.iter().find_map(|(old, new)| Some([name.strip_suffix(old)?, new].concat())));
    }
}
