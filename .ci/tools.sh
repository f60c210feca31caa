# Sourced by the scripts beside it. Each function installs a tool unless it is already there.
# System packages are Debian's or Ubuntu's.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The compiler of the instruction counts and of the emulated runs, and the oldest that is supported.
PINNED_RUST=1.94.0
ARM_TARGET=aarch64-unknown-linux-gnu
TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/linattn-ci
CASES=${LINATTN_CASES:-../shared/cases}

# The checks' models stay out of the user's weight cache. This one goes with the build.
export LINATTN_WEIGHT_CACHE=$PWD/target/weight-cache

# Nobody debugs these builds, and they are quicker without.
export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0

step() {
    printf '\n=== %s %s\n' "$(date +%T)" "$*"
}

need_packages() {
    local missing=() sudo=() package
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *" installed" ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Makes `cargo` the pinned one, with a build folder of its own. It can build for Arm, and for any targets that are given.
use_pinned_rust() {
    local prefix=$TOOLS/rust-$PINNED_RUST targets=("$ARM_TARGET" "$@") packages=() target
    if command -v micromamba >/dev/null; then
        [[ -x $prefix/bin/cargo ]] || micromamba create -y -q -p "$prefix" -c conda-forge "rust=$PINNED_RUST"
        for target in "${targets[@]}"; do
            [[ -d $prefix/lib/rustlib/$target ]] || packages+=("rust-std-$target=$PINNED_RUST")
        done
        ((${#packages[@]} == 0)) || micromamba install -y -q -p "$prefix" -c conda-forge "${packages[@]}"
        # The prefix also has a C compiler, which must not take the place of the system's.
        mkdir -p "$prefix/rust-only"
        ln -sf "$prefix"/bin/{cargo,rustc,rustdoc} "$prefix/rust-only"
        export PATH=$prefix/rust-only:$PATH
    else
        rustup toolchain install "$PINNED_RUST" --profile minimal "${targets[@]/#/--target=}"
        export RUSTUP_TOOLCHAIN=$PINNED_RUST
    fi
    export CARGO_TARGET_DIR=target/pinned
    mkdir -p "$CARGO_TARGET_DIR"
}

# emulate TARGET BACKEND RUNNER OPTIONS...: runs tests, which fail unless BACKEND is the best that they detect.
emulate() {
    step "tests under $3"
    need_packages qemu-user
    mkdir -p target
    local variable=${1//-/_}
    env -u LINATTN_BACKEND "CARGO_TARGET_${variable^^}_RUNNER=$3" LINATTN_TEST_RUNNER="$3" LINATTN_EXPECT_BACKEND="$2" \
        cargo test --locked "${@:4}" 2>&1 | tee target/emulated.log
    grep -q "back end $2: tested" target/emulated.log
}

# emulate_arm CPU OPTIONS...
emulate_arm() {
    need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        emulate "$ARM_TARGET" neon "qemu-aarch64 -cpu $1 -L /usr/aarch64-linux-gnu" --target "$ARM_TARGET" "${@:2}"
}

use_python_tools() {
    [[ -x $TOOLS/python/bin/pip ]] || python3 -m venv --clear "$TOOLS/python" ||
        { need_packages python3-venv && python3 -m venv --clear "$TOOLS/python"; }
    "$TOOLS/python/bin/pip" install -q -r .ci/requirements.txt
    export PATH=$TOOLS/python/bin:$PATH
}

use_scratch() {
    SCRATCH=$(mktemp -d)
    trap 'rm -rf "$SCRATCH"' EXIT
}

use_release_tools() {
    [[ -d $TOOLS/release ]] || python3 -m venv "$TOOLS/release"
    export PATH=$TOOLS/release/bin:$TOOLS/release/Scripts:$PATH
    python -m pip install -q -r .ci/release-requirements.txt
    use_scratch
}

# Makes `python` and `linattn` those of a fresh environment that has the wheel and the tests' libraries.
use_wheel() {
    step "the wheel"
    # PyTorch and the rest take long to install, so they have a lasting environment, which the fresh one borrows.
    use_python_tools
    local libraries=$TOOLS/python-tests packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    [[ -x $libraries/bin/pip ]] || python -m venv --clear "$libraries"
    "$libraries/bin/pip" install -q -r python/requirements.txt

    use_scratch
    python -m venv "$SCRATCH/venv"
    export PATH=$SCRATCH/venv/bin:$PATH
    "$libraries/bin/maturin" build --locked --release --out "$SCRATCH"
    pip install -q --constraint python/requirements.txt "$SCRATCH"/linattn-*-abi3-*.whl
    python -c 'import linattn, numpy; print("with NumPy alone:", linattn.rms_norm(numpy.ones(2), numpy.ones(2)))'
    "$libraries/bin/python" -c "$packages" >"$(python -c "$packages")/libraries.pth"
}
