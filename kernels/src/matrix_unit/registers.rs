//! The instructions of a matrix unit, as in Intel's manual for AMX.

use crate::{MatRef, PANEL};

/// The most rows in a register. Each has at most [`PANEL`] words.
pub(crate) const ROWS: usize = 16;

pub(super) const REGISTERS: usize = 8;

/// What the words of both operands hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operands {
    /// Four signed bytes. The sums are `i32`.
    Bytes,
    /// Two bf16 values. The sums are `f32`.
    Bf16,
}

/// The contents of a register.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub [[u32; PANEL]; ROWS]);

impl Sums {
    pub const ZERO: Self = Self([[0; PANEL]; ROWS]);
}

/// The shape of each register, as `ldtilecfg` reads it.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Config {
    palette: u8,
    /// Where an interrupted instruction goes on, and then reserved bytes.
    zeros: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Config {
    /// `shape` gives the rows of a register, and the words in each.
    pub fn new(shape: impl Fn(usize) -> [usize; 2]) -> Self {
        let mut config = Self { palette: 1, zeros: [0; _], row_bytes: [0; _], rows: [0; _] };
        for register in 0..REGISTERS {
            let [rows, words] = shape(register);
            assert!((1..=ROWS).contains(&rows) && (1..=PANEL).contains(&words));
            (config.rows[register], config.row_bytes[register]) = (rows as u8, (words * size_of::<u32>()) as u16);
        }
        config
    }

    #[inline(always)]
    pub fn shape(&self, register: usize) -> [usize; 2] {
        [self.rows[register].into(), usize::from(self.row_bytes[register]) / size_of::<u32>()]
    }
}

pub(super) trait Registers {
    fn zero<const TO: usize>(&mut self);

    /// `from` has the register's shape.
    fn load<const TO: usize>(&mut self, from: MatRef<'_, u32>);

    fn store<const FROM: usize>(&mut self, to: &mut Sums);

    /// Row `k` of `RIGHT` has, for each column of `SUMS`, the word that goes with word `k` of the rows of `LEFT`.
    fn add_product<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self, operands: Operands);
}
