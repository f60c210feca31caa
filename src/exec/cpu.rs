//! The CPU's caches and its name.

use std::{env::consts::ARCH, fs, sync::LazyLock};

pub(crate) struct Cache {
    pub level: u32,
    pub kib: u64,
}

/// Those of one core, nearest first. It is empty where the system does not say.
pub(crate) static DATA_CACHES: LazyLock<Vec<Cache>> = LazyLock::new(data_caches);

#[cfg(target_arch = "x86_64")]
fn data_caches() -> Vec<Cache> {
    let caches = raw_cpuid::CpuId::new().get_cache_parameters().into_iter().flatten();
    caches
        .filter(|cache| cache.cache_type() != raw_cpuid::CacheType::Instruction)
        .map(|cache| {
            let lines = cache.associativity() * cache.physical_line_partitions() * cache.sets();
            Cache { level: cache.level().into(), kib: (lines * cache.coherency_line_size() / 1024) as u64 }
        })
        .collect()
}

/// Those of the fastest kind of core.
#[cfg(all(not(target_arch = "x86_64"), target_os = "macos"))]
fn data_caches() -> Vec<Cache> {
    use sysctl::{Ctl, Sysctl};

    let bytes = |name| Ctl::new(&format!("hw.perflevel0.{name}")).ok()?.value_string().ok()?.parse::<u64>().ok();
    let cache = |(level, name)| Some(Cache { level, kib: bytes(name)? / 1024 });
    [(1, "l1dcachesize"), (2, "l2cachesize")].into_iter().filter_map(cache).collect()
}

#[cfg(not(any(target_arch = "x86_64", target_os = "macos")))]
fn data_caches() -> Vec<Cache> {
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

/// What tells one kind of CPU from another. Virtual machines often hide the model's name, but not
/// its number. Outside Linux it is just the architecture.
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
