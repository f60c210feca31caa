//! Records how the crate was built, for `linattn info`. It never looks at the build host's CPU.

use std::{env, process::Command};

fn main() {
    let variable = |name| env::var(name).expect("Cargo sets this for build scripts");
    let version = Command::new(variable("RUSTC")).arg("--version").output().expect("the compiler runs");
    println!("cargo::rustc-env=LINATTN_COMPILER={}", String::from_utf8_lossy(&version.stdout).trim());
    println!("cargo::rustc-env=LINATTN_TARGET={}", variable("TARGET"));
    println!("cargo::rustc-env=LINATTN_PROFILE={}", variable("PROFILE"));
    println!("cargo::rerun-if-changed=build.rs");
}
