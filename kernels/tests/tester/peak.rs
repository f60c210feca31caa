use linattn_kernels::PANEL;

use crate::{on_every_backend, size};

#[test]
fn the_yardsticks_do_the_work_that_they_are_credited_with() {
    on_every_backend(40, |kernels, random| {
        let len = size(random, 2000);
        let read = kernels.saturate_reads(&vec![1.0; len]) as usize;
        assert!(read <= len && len - read < 8 * PANEL, "{read} of {len}");
        assert!(kernels.saturate_fma(1) > 0 && kernels.saturate_fma(len) == len * kernels.saturate_fma(1));
        assert!(kernels.saturate_dot(1) > 0 && kernels.saturate_dot(len) == len * kernels.saturate_dot(1));
    });
}
