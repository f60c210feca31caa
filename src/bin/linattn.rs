//! The `linattn` program.

fn main() -> std::process::ExitCode {
    linattn::__cli_main()
}
