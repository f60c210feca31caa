//! Lists back ends, detects which the CPU has, and dispatches to them.

use std::fmt;

/// An instruction set that the kernels can run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// x86-64 with AVX-512 (F, BW, CD, DQ and VL).
    Avx512,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// The 128-bit vectors of the compile target's baseline, such as SSE2.
    Portable,
    /// One `f32` at a time.
    Scalar,
}

impl Backend {
    /// Every back end, fastest first, whether or not this CPU has it.
    pub const ALL: &[Self] = &[Self::Avx512, Self::Avx2, Self::Neon, Self::Portable, Self::Scalar];

    /// The back ends that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Kernels::available().map(Kernels::backend)
    }

    /// The name that `--backend` and `LINATTN_BACKEND` take.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
            Self::Scalar => "scalar",
        }
    }

    /// The back end with this [`name`](Self::name), in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|backend| backend.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The kernels of one back end. Holding a value proves that the CPU can run them.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(pub(crate) Token);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable(crate::simd::Portable),
    Scalar(crate::simd::Scalar),
}

impl Kernels {
    /// The kernels of `backend`, if this CPU has it.
    pub fn new(backend: Backend) -> Option<Self> {
        match backend {
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512 => pulp::x86::V4::try_new().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2 => pulp::x86::V3::try_new().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            Backend::Neon => pulp::aarch64::Neon::try_new().map(Token::Neon),
            Backend::Portable => Some(Token::Portable(crate::simd::Portable)),
            Backend::Scalar => Some(Token::Scalar(crate::simd::Scalar)),
            _ => None,
        }
        .map(Self)
    }

    /// The kernels of each back end that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Backend::ALL.iter().copied().filter_map(Self::new)
    }

    /// The fastest kernels that this CPU has.
    pub fn best() -> Self {
        Self::available().next().expect("every CPU has the scalar back end")
    }

    /// Which back end these are.
    pub fn backend(self) -> Backend {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => Backend::Avx512,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => Backend::Avx2,
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => Backend::Neon,
            Token::Portable(_) => Backend::Portable,
            Token::Scalar(_) => Backend::Scalar,
        }
    }
}

/// Compiles `$body` once per back end, with `$simd` bound to its token, and runs the chosen one.
macro_rules! dispatch {
    ($kernels:expr, |$simd:ident| $body:expr) => {{
        use $crate::{backend::Token, simd::vectorize};
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => vectorize!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => vectorize!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => vectorize!($simd, $body),
            Token::Portable($simd) => vectorize!($simd, $body),
            Token::Scalar($simd) => vectorize!($simd, $body),
        }
    }};
}
pub(crate) use dispatch;
