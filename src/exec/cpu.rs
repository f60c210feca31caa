//! The CPU's cores, its caches and its name.

use std::{collections::HashSet, env::consts::ARCH, fs, num::NonZero, path::Path, sync::LazyLock, thread};

/// How many threads the process may run at once, within its affinity mask and its cgroup's quota.
pub(super) static LOGICAL_CPUS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

/// The same, counting the threads of one core once.
pub(super) static PHYSICAL_CORES: LazyLock<usize> = LazyLock::new(|| {
    let cores = allowed_cores(Path::new("/")).or_else(sysinfo::System::physical_core_count);
    cores.unwrap_or(usize::MAX).clamp(1, *LOGICAL_CPUS)
});

/// Under Linux: how many cores have a CPU in the affinity mask.
fn allowed_cores(root: &Path) -> Option<usize> {
    let status = fs::read_to_string(root.join("proc/self/status")).ok()?;
    let mut cores = HashSet::new();
    for run in status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let siblings = |cpu: u32| root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        // The mask may have CPUs that are not online, and those have no such file.
        cores.extend((first.parse().ok()?..=last.parse().ok()?).flat_map(|cpu| fs::read_to_string(siblings(cpu))));
    }
    Some(cores.len()).filter(|&cores| cores > 0)
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threads_of_a_core_count_once() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        assert_eq!(allowed_cores(root.path()), None);
        for cpu in 0..8 {
            let siblings = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            write(&format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), &siblings);
        }
        for (mask, cores) in [("0-7", 4), ("0-63", 4), ("1,5", 1), ("0-1,5-6", 3)] {
            write("proc/self/status", &format!("Name:\tx\nCpus_allowed_list:\t{mask}\nMems_allowed:\t1\n"));
            assert_eq!(allowed_cores(root.path()), Some(cores), "{mask}");
        }
    }
}
