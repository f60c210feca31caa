//! Sets the process up for the limits that it runs under.

/// Under `ulimit -v`, as clusters set it, keeps threads from reserving the addresses that the work needs.
///
/// Sizes that the input decides are checked, and give an error. If any other allocation fails, Rust says so and aborts,
/// and this turns the abort into the usual status of a failure.
pub(super) fn fit_address_space() {
    #[cfg(target_os = "linux")]
    {
        use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

        if getrlimit(Resource::RLIMIT_AS).is_ok_and(|(limit, _)| limit != RLIM_INFINITY) {
            linattn_kernels::share_one_heap();
            let always = std::sync::Arc::new(true.into());
            signal_hook::flag::register_conditional_shutdown(signal_hook::consts::SIGABRT, 1, always).ok();
        }
    }
}
