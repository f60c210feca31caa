//! An allocator under which every buffer of `f32` or `u32` ends at a page that cannot be touched. So a kernel that
//! reads or writes past an operand, a state or its scratch stops the tests, even if it makes no use of the value.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    env,
    hint::black_box,
    os::unix::process::ExitStatusExt,
    process::Command,
    ptr,
};

struct Guarded;

#[global_allocator]
static ALLOCATOR: Guarded = Guarded;

/// A whole number of pages on every system.
const PAGE: usize = 64 << 10;

thread_local! {
    /// Mappings of one page are used again, since making one is slow. Each free one starts with the address of the next.
    static FREE: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
}

/// The tests make single values by the million, and no kernel reads those. AddressSanitizer watches both ends of a
/// buffer, but only of one that the system's allocator has made.
fn is_guarded(layout: Layout) -> bool {
    layout.align() == align_of::<f32>() && layout.size() > size_of::<f32>() && !is_sanitized()
}

fn is_sanitized() -> bool {
    option_env!("LINATTN_SANITIZE").is_some()
}

// SAFETY: a guarded buffer is the end of a mapping of its own, before the guard page. Its size is rounded up to its
// alignment.
unsafe impl GlobalAlloc for Guarded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !is_guarded(layout) {
            // SAFETY: the caller's contract is the same.
            return unsafe { System.alloc(layout) };
        }
        let (len, flags) = (layout.size().next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: this takes a free mapping or makes a new one, and changes and points into that alone.
        unsafe {
            let mut start = FREE.get();
            if len == PAGE && !start.is_null() {
                FREE.set(start.cast::<*mut u8>().read());
            } else {
                let new = libc::mmap(ptr::null_mut(), len + PAGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
                if new == libc::MAP_FAILED || libc::mprotect(new.byte_add(len), PAGE, libc::PROT_NONE) != 0 {
                    return ptr::null_mut();
                }
                start = new.cast();
            }
            start.add(len - layout.pad_to_align().size())
        }
    }

    unsafe fn dealloc(&self, buffer: *mut u8, layout: Layout) {
        let len = layout.size().next_multiple_of(PAGE);
        // SAFETY: `alloc` made `buffer` for this layout, in the way that is undone here.
        unsafe {
            if !is_guarded(layout) {
                return System.dealloc(buffer, layout);
            }
            let start = buffer.sub(len - layout.pad_to_align().size());
            if len == PAGE {
                start.cast::<*mut u8>().write(FREE.replace(start));
            } else {
                libc::munmap(start.cast(), len + PAGE);
            }
        }
    }
}

/// The test runs itself once more, to make the fault there.
#[test]
fn a_read_past_a_buffer_is_caught() {
    const IS_CHILD: &str = "LINATTN_READ_PAST_THE_END";
    if env::var_os(IS_CHILD).is_some() {
        let values = black_box(vec![1.0f32; 5]);
        // SAFETY: none. This process is there to be stopped by it.
        black_box(unsafe { values.as_ptr().add(5).read_volatile() });
        return;
    }
    let emulator = env::var("LINATTN_TEST_RUNNER").unwrap_or_default();
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -c 0; exec \"$@\"", "sh"]).args(emulator.split_whitespace());
    command.arg(env::current_exe().unwrap()).arg("a_read_past_a_buffer_is_caught").env(IS_CHILD, "1");
    let output = command.output().unwrap();
    let is_caught = match is_sanitized() {
        true => String::from_utf8_lossy(&output.stderr).contains("heap-buffer-overflow"),
        false => matches!(output.status.signal(), Some(libc::SIGSEGV | libc::SIGBUS)),
    };
    assert!(is_caught, "{output:?}");
}
