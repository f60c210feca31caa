//! AMX's instructions. Stable Rust has no intrinsics for them, and the compiler itself never uses their registers.

use std::{
    arch::{asm, x86_64::__cpuid_count},
    marker::PhantomData,
    sync::LazyLock,
};

use super::registers::{Config, Operands, Registers, Sums};
use crate::{MatRef, PANEL};

/// Proves that the CPU has AMX for int8 and bf16, and that Linux lets this process use it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permission(());

impl Permission {
    pub fn request() -> Option<Self> {
        /// AMX-BF16, AMX-TILE and AMX-INT8, in CPUID's leaf 7.
        const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        const ARCH_PRCTL: usize = 158;
        const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
        const XFEATURE_XTILEDATA: usize = 18;

        static IS_GRANTED: LazyLock<bool> = LazyLock::new(|| {
            // Any CPU with AVX-512 has that leaf.
            if !is_x86_feature_detected!("avx512f") || __cpuid_count(7, 0).edx & FEATURES != FEATURES {
                return false;
            }
            let status: isize;
            // SAFETY: this system call takes no pointer. It only lets the process's threads save more registers.
            unsafe {
                asm!(
                    "syscall",
                    inlateout("rax") ARCH_PRCTL => status, in("rdi") ARCH_REQ_XCOMP_PERM, in("rsi") XFEATURE_XTILEDATA,
                    lateout("rcx") _, lateout("r11") _,
                    options(nostack),
                );
            }
            status == 0
        });
        IS_GRANTED.then_some(Self(()))
    }
}

/// Invariant: this thread's registers have the shapes in `config`. Kernels make one at a time.
pub(super) struct Amx {
    config: Config,
    of_this_thread: PhantomData<*const ()>,
}

impl Amx {
    pub fn new(_: Permission, config: Config) -> Self {
        // SAFETY: AMX is permitted, and the instruction reads the 64 bytes of a valid configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
        Self { config, of_this_thread: PhantomData }
    }
}

impl Drop for Amx {
    /// Until then, the system saves 8 KB more whenever it switches threads, and the core cannot sleep deeply.
    fn drop(&mut self) {
        // SAFETY: AMX is permitted.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}

impl Registers for Amx {
    #[inline(always)]
    fn zero<const TO: usize>(&mut self) {
        // SAFETY: the registers are configured.
        unsafe { asm!("tilezero tmm{}", const TO, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn load<const TO: usize>(&mut self, from: MatRef<'_, u32>) {
        assert!([from.rows(), from.cols()] == self.config.shape(TO));
        let (first, stride) = from.raw();
        // SAFETY: it reads as many rows and words as the register has, which are those of `from`.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 4]",
                const TO, in(reg) first, in(reg) stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store<const FROM: usize>(&mut self, to: &mut Sums) {
        // SAFETY: `to` is as large as any register, and has rows of this stride.
        unsafe {
            asm!(
                "tilestored [{} + {} * 4], tmm{}",
                in(reg) to, in(reg) PANEL, const FROM,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn add_product<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self, operands: Operands) {
        // SAFETY: these touch only the registers. If the shapes disagreed, the process would end with a signal.
        unsafe {
            match operands {
                Operands::Bytes => asm!(
                    "tdpbssd tmm{}, tmm{}, tmm{}",
                    const SUMS, const LEFT, const RIGHT,
                    options(nomem, nostack, preserves_flags),
                ),
                Operands::Bf16 => asm!(
                    "tdpbf16ps tmm{}, tmm{}, tmm{}",
                    const SUMS, const LEFT, const RIGHT,
                    options(nomem, nostack, preserves_flags),
                ),
            }
        }
    }
}
