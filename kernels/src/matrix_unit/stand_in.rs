//! AMX's instructions in plain code, which panics where they would fault.

use super::registers::{Config, Operands, REGISTERS, Registers, Sums};
use crate::MatRef;

pub(super) struct StandIn {
    config: Config,
    registers: [Sums; REGISTERS],
}

impl StandIn {
    pub fn new(config: Config) -> Self {
        Self { config, registers: [Sums::ZERO; _] }
    }

    #[inline(never)]
    fn add_product_of(&mut self, [sums, left, right]: [usize; 3], operands: Operands) {
        let [[rows, cols], [left_rows, depth], right_shape] = [sums, left, right].map(|own| self.config.shape(own));
        assert!(left_rows == rows && right_shape == [depth, cols]);
        let [sums, left, right] = self.registers.get_disjoint_mut([sums, left, right]).expect("the registers differ");
        for (sums, left) in sums.0[..rows].iter_mut().zip(left.0) {
            for (col, sum) in sums[..cols].iter_mut().enumerate() {
                let words = (0..depth).map(|k| [left[k], right.0[k][col]]);
                *sum = if operands == Operands::Bytes { add_bytes(*sum, words) } else { add_pairs(*sum, words) };
            }
        }
    }
}

fn add_bytes(sum: u32, words: impl Iterator<Item = [u32; 2]>) -> u32 {
    let byte = |word: u32, i: usize| i32::from((word >> (8 * i)) as i8);
    words.fold(sum, |sum, [a, b]| sum.wrapping_add_signed((0..4).map(|i| byte(a, i) * byte(b, i)).sum()))
}

/// The first and the second values of the pairs have sums of their own, and whatever is subnormal counts as zero.
fn add_pairs(sum: u32, words: impl Iterator<Item = [u32; 2]>) -> u32 {
    let flushed = |value: f32| if value.is_subnormal() { 0.0 } else { value };
    let value = |word: u32, i: usize| flushed(f32::from_bits(word >> (16 * i) << 16));
    let [first, second] =
        words.fold([0.0; 2], |sums, [a, b]| [0, 1].map(|i| flushed(value(a, i).mul_add(value(b, i), sums[i]))));
    flushed(flushed(f32::from_bits(sum)) + flushed(first + second)).to_bits()
}

impl Registers for StandIn {
    fn zero<const TO: usize>(&mut self) {
        self.registers[TO] = Sums::ZERO;
    }

    fn load<const TO: usize>(&mut self, from: MatRef<'_, u32>) {
        assert_eq!([from.rows(), from.cols()], self.config.shape(TO));
        (0..from.rows()).for_each(|row| self.registers[TO].0[row][..from.cols()].copy_from_slice(from.row(row)));
    }

    fn store<const FROM: usize>(&mut self, to: &mut Sums) {
        let [rows, words] = self.config.shape(FROM);
        (0..rows).for_each(|row| to.0[row][..words].copy_from_slice(&self.registers[FROM].0[row][..words]));
    }

    fn add_product<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self, operands: Operands) {
        self.add_product_of([SUMS, LEFT, RIGHT], operands);
    }
}
