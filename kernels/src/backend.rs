//! Lists back ends, detects which the CPU has, and dispatches to them.

use std::fmt;

use crate::{MatrixUnit, matrix_unit::Unit, simd};

/// An instruction set that the kernels can run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// x86-64 with AVX-512 (F, BW, CD, DQ and VL).
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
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

/// A form of the dot product of bytes, which products with quantised weights are built on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DotProduct {
    /// `vpdpbusd` on 512 bits.
    Avx512Vnni,
    /// `vpdpbusd` on 256 bits.
    AvxVnni,
    /// `vpmaddubsw` on 256 bits.
    Avx2,
    /// Arm's `smmla` for pairs of rows, and `sdot` for a lone one.
    Smmla,
    /// Arm's `sdot`.
    Sdot,
    /// Arm's widening multiplication.
    Neon,
    /// 16-bit products in the compile target's baseline.
    Portable,
    /// One byte at a time.
    Scalar,
}

impl DotProduct {
    /// Every form, fastest first, whether or not this CPU has it.
    pub const ALL: &[Self] = &[
        Self::Avx512Vnni,
        Self::AvxVnni,
        Self::Avx2,
        Self::Smmla,
        Self::Sdot,
        Self::Neon,
        Self::Portable,
        Self::Scalar,
    ];

    /// The form's name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Vnni => "avx512-vnni",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::Smmla => "smmla",
            Self::Sdot => "sdot",
            Self::Neon => "neon",
            Self::Portable => "portable",
            Self::Scalar => "scalar",
        }
    }
}

/// The kernels of one back end. Holding a value proves that the CPU can run them.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(pub(crate) Token, pub(crate) DotToken, pub(crate) Option<Unit>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable(simd::Portable),
    Scalar(simd::Scalar),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum DotToken {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(simd::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(simd::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    Smmla(simd::Arm<true, true>),
    #[cfg(target_arch = "aarch64")]
    Sdot(simd::Arm<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Arm<false>),
    Portable(simd::Portable),
    Scalar(simd::Scalar),
}

impl Kernels {
    /// The kernels of `backend`, with its fastest dot product, if this CPU has it.
    pub fn new(backend: Backend) -> Option<Self> {
        let mut forms = DotProduct::ALL.iter().filter(|&&dot| dot != DotProduct::Smmla || simd::blocks::ARE_QUICKER);
        forms.find_map(|&dot| Self::with_dot_product(backend, dot))
    }

    /// The kernels of `backend` with the form `dot`, if they go together and this CPU has both.
    pub fn with_dot_product(backend: Backend, dot: DotProduct) -> Option<Self> {
        let dot = match (backend, dot) {
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx512, DotProduct::Avx512Vnni) => simd::Avx512Vnni::try_new().map(DotToken::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx2, DotProduct::AvxVnni) => simd::Avx2::try_new().map(DotToken::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx512 | Backend::Avx2, DotProduct::Avx2) => simd::Avx2::try_new().map(DotToken::Avx2),
            #[cfg(target_arch = "aarch64")]
            (Backend::Neon, DotProduct::Smmla) => simd::Arm::try_new().map(DotToken::Smmla),
            #[cfg(target_arch = "aarch64")]
            (Backend::Neon, DotProduct::Sdot) => simd::Arm::try_new().map(DotToken::Sdot),
            #[cfg(target_arch = "aarch64")]
            (Backend::Neon, DotProduct::Neon) => simd::Arm::try_new().map(DotToken::Neon),
            (Backend::Portable, DotProduct::Portable) => Some(DotToken::Portable(simd::Portable)),
            (Backend::Scalar, DotProduct::Scalar) => Some(DotToken::Scalar(simd::Scalar)),
            _ => None,
        }?;
        match backend {
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512 => pulp::x86::V4::try_new().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2 => pulp::x86::V3::try_new().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            Backend::Neon => pulp::aarch64::Neon::try_new().map(Token::Neon),
            Backend::Portable => Some(Token::Portable(simd::Portable)),
            Backend::Scalar => Some(Token::Scalar(simd::Scalar)),
            _ => None,
        }
        .map(|token| Self(token, dot, None))
    }

    /// These kernels, with `unit` for their rounded products, if the CPU has it and their tiles span whole panels.
    ///
    /// Quantised weights give the same bits with it as without.
    pub fn with_matrix_unit(self, unit: MatrixUnit) -> Option<Self> {
        fn suits<D: simd::Dot>(_: D) -> bool {
            D::SUITS_A_UNIT
        }
        let unit = Unit::try_new(unit).filter(|_| self::dispatch_dot!(self, |d| suits(d)))?;
        Some(Self(self.0, self.1, Some(unit)))
    }

    /// Which matrix unit these use, if any.
    pub fn matrix_unit(self) -> Option<MatrixUnit> {
        self.2.map(Unit::kind)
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

    /// Which dot product these use.
    pub fn dot_product(self) -> DotProduct {
        match self.1 {
            #[cfg(target_arch = "x86_64")]
            DotToken::Avx512Vnni(_) => DotProduct::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            DotToken::AvxVnni(_) => DotProduct::AvxVnni,
            #[cfg(target_arch = "x86_64")]
            DotToken::Avx2(_) => DotProduct::Avx2,
            #[cfg(target_arch = "aarch64")]
            DotToken::Smmla(_) => DotProduct::Smmla,
            #[cfg(target_arch = "aarch64")]
            DotToken::Sdot(_) => DotProduct::Sdot,
            #[cfg(target_arch = "aarch64")]
            DotToken::Neon(_) => DotProduct::Neon,
            DotToken::Portable(_) => DotProduct::Portable,
            DotToken::Scalar(_) => DotProduct::Scalar,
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

/// Runs `$body` with `$dot` bound to the token of the chosen dot product. It enables no instructions.
macro_rules! dispatch_dot {
    ($kernels:expr, |$dot:ident| $body:expr) => {{
        use $crate::backend::DotToken;
        match $kernels.1 {
            #[cfg(target_arch = "x86_64")]
            DotToken::Avx512Vnni($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            DotToken::AvxVnni($dot) => $body,
            #[cfg(target_arch = "x86_64")]
            DotToken::Avx2($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            DotToken::Smmla($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            DotToken::Sdot($dot) => $body,
            #[cfg(target_arch = "aarch64")]
            DotToken::Neon($dot) => $body,
            DotToken::Portable($dot) => $body,
            DotToken::Scalar($dot) => $body,
        }
    }};
}
pub(crate) use dispatch_dot;

/// The same for dot products of bf16 pairs. Gives `None` if the back end or the CPU has none worth using.
macro_rules! dispatch_pairs {
    ($kernels:expr, |$pairs:ident| $body:expr) => {
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::backend::Token::Avx512(s) => $crate::simd::pairs::Pairs::try_new(s).map(|$pairs| $body),
            #[cfg(target_arch = "aarch64")]
            $crate::backend::Token::Neon(s) => $crate::simd::pairs::Pairs::try_new(s).map(|$pairs| $body),
            #[cfg(feature = "sixteen-lanes")]
            $crate::backend::Token::Portable(s) => $crate::simd::pairs::Pairs::try_new(s).map(|$pairs| $body),
            _ => None,
        }
    };
}
pub(crate) use dispatch_pairs;
