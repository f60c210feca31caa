//! A matrix unit, which multiplies whole tiles in registers of its own: Intel's AMX, or a stand-in for it.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod registers;
mod stand_in;

use registers::{Config, Registers};
pub(crate) use registers::{Operands, ROWS, Sums};
use stand_in::StandIn;

use crate::{MatRef, PANEL, tile::Panels};

/// The most panels of a right operand.
pub(crate) const MAX_PANELS: usize = 4;

/// The register for the left operand. The sums have those below it, and the right operands take turns in those above.
const LEFT: usize = MAX_PANELS;

/// A unit for products with many rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatrixUnit {
    /// AMX for int8 and bf16, under Linux.
    Amx,
    /// Plain code that does what AMX's instructions are documented to do. It is slow, and is for tests.
    StandIn,
}

/// Proves that a [`MatrixUnit`] may be used.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(amx::Permission),
    StandIn,
}

/// A unit that is set up for one shape of product, until this is dropped. A thread has one at a time.
pub(crate) struct Configured {
    registers: AnyRegisters,
    /// The words of a row that one instruction takes.
    step: usize,
}

#[cfg_attr(
    all(target_arch = "x86_64", target_os = "linux"),
    expect(clippy::large_enum_variant, reason = "kernels never allocate")
)]
enum AnyRegisters {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(amx::Amx),
    StandIn(StandIn),
}

/// Evaluates an expression for whichever registers these are.
macro_rules! with_registers {
    ($any:expr, |$registers:ident| $body:expr) => {
        match $any {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            AnyRegisters::Amx($registers) => $body,
            AnyRegisters::StandIn($registers) => $body,
        }
    };
}

impl Unit {
    pub fn try_new(unit: MatrixUnit) -> Option<Self> {
        match unit {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            MatrixUnit::Amx => amx::Permission::request().map(Self::Amx),
            _ => (unit == MatrixUnit::StandIn).then_some(Self::StandIn),
        }
    }

    pub fn kind(self) -> MatrixUnit {
        if matches!(self, Self::StandIn) { MatrixUnit::StandIn } else { MatrixUnit::Amx }
    }

    /// For left operands of 1 to [`ROWS`] rows, each of `words` words or a multiple of that.
    pub fn configure(self, rows: usize, words: usize) -> Configured {
        assert!((1..=ROWS).contains(&rows) && words > 0);
        let step = PANEL.min(1 << words.trailing_zeros());
        let config = Config::new(|register| match register {
            ..LEFT => [rows, PANEL],
            LEFT => [rows, step],
            _ => [step, PANEL],
        });
        let registers = match self {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx(permission) => AnyRegisters::Amx(amx::Amx::new(permission, config)),
            Self::StandIn => AnyRegisters::StandIn(StandIn::new(config)),
        };
        Configured { registers, step }
    }
}

impl Configured {
    /// Fills the first rows of each of `sums` with the product of `left` and one of the first panels of `right`.
    pub fn multiply(&mut self, operands: Operands, left: MatRef<'_, u32>, right: Panels<'_, u32>, sums: &mut [Sums]) {
        with_registers!(&mut self.registers, |registers| multiply(registers, self.step, operands, left, right, sums));
    }

    /// Runs `rounds` rounds of products of bytes that touch no memory, and returns the multiply-adds done.
    pub fn saturate(&mut self, rounds: usize) -> usize {
        with_registers!(&mut self.registers, |registers| for _ in 0..rounds {
            registers.add_product::<0, LEFT, 5>(Operands::Bytes);
            registers.add_product::<1, LEFT, 5>(Operands::Bytes);
        });
        rounds * 2 * ROWS * PANEL * self.step * size_of::<u32>()
    }
}

fn multiply(
    registers: &mut impl Registers,
    step: usize,
    operands: Operands,
    left: MatRef<'_, u32>,
    right: Panels<'_, u32>,
    sums: &mut [Sums],
) {
    /// Registers are named in the instructions, so a loop over them is written out.
    macro_rules! for_each_panel {
        (|$panel:ident, $right:ident| $body:block) => {
            for_each_panel!($panel, $right, $body, 0 5, 1 6, 2 7, 3 5)
        };
        ($panel:ident, $right:ident, $body:block, $($sums:literal $operand:literal),*) => {$(
            if $sums < sums.len() {
                const $panel: usize = $sums;
                const $right: usize = $operand;
                $body
            }
        )*};
    }

    assert!(sums.len() <= MAX_PANELS && left.cols().is_multiple_of(step));
    for_each_panel!(|SUMS, _RIGHT| { registers.zero::<SUMS>() });
    for start in (0..left.cols()).step_by(step) {
        registers.load::<LEFT>(left.slice_cols(start..start + step));
        for_each_panel!(|SUMS, RIGHT| {
            registers
                .load::<RIGHT>(MatRef::new(&right.data[SUMS * right.stride + start * PANEL..][..step * PANEL], PANEL));
            registers.add_product::<SUMS, LEFT, RIGHT>(operands);
        });
    }
    for_each_panel!(|SUMS, _RIGHT| { registers.store::<SUMS>(&mut sums[SUMS]) });
}
