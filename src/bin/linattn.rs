//! The `linattn` program. The Python package starts the same code.

fn main() -> std::process::ExitCode {
    linattn::__cli_main(std::env::args_os().collect()).into()
}
