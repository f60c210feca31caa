//! The first core, as Linux describes it. Elsewhere it has no name and no caches to report.

use std::{env::consts::ARCH, fs, sync::LazyLock};

pub(crate) struct Cache {
    pub level: u32,
    pub kib: u64,
}

pub(crate) static DATA_CACHES: LazyLock<Vec<Cache>> = LazyLock::new(|| {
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
});

/// What tells one kind of CPU from another. Virtual machines often hide the model's name, but not
/// its number.
pub(crate) fn cpu_name() -> String {
    const FIELDS: [&str; 5] = ["model name", "cpu family", "model", "CPU implementer", "CPU part"];
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let value = |field| text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == field);
    [ARCH]
        .into_iter()
        .chain(FIELDS.into_iter().filter_map(|field| Some(value(field)?.1.trim())))
        .collect::<Vec<_>>()
        .join(", ")
}
