//! The `linattn` program. The built-in model is embedded here, so that the library stays without it.

fn main() -> std::process::ExitCode {
    linattn::__cli_main((
        include_str!("../../models/kjv-bytes/config.json"),
        include_bytes!("../../models/kjv-bytes/model.safetensors"),
        include_str!("../../models/kjv-bytes/tokenizer.json"),
    ))
}
