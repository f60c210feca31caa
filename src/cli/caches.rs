//! The first core's data caches, as Linux describes them. Elsewhere there are none to report.

use std::fs;

pub(super) struct Cache {
    pub level: u32,
    pub kib: u64,
}

pub(super) fn data_caches() -> Vec<Cache> {
    let field =
        |index, name| fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok();
    let kinds = (0..).map_while(|index| Some((index, field(index, "type")?)));
    kinds
        .filter(|(_, kind)| kind.trim() != "Instruction")
        .filter_map(|(index, _)| {
            let level = field(index, "level")?.trim().parse().ok()?;
            Some(Cache { level, kib: field(index, "size")?.trim().strip_suffix('K')?.parse().ok()? })
        })
        .collect()
}
