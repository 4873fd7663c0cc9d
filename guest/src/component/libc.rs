//! The component has no environment and no standard streams. Rust's panic handler would use both,
//! and wasi-libc's versions of these functions would add thirteen WASI imports that every host
//! would then have to supply. The linker takes these instead.

use std::ffi::{c_char, c_int, c_void};

/// No variable is set.
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(_name: *const c_char) -> *mut c_char {
    std::ptr::null_mut()
}

/// Every write fails. A panic still reaches the host, as a trap.
#[unsafe(no_mangle)]
unsafe extern "C" fn write(_descriptor: c_int, _bytes: *const c_void, _length: usize) -> isize {
    -1
}

/// As [`write`].
#[unsafe(no_mangle)]
unsafe extern "C" fn writev(_descriptor: c_int, _buffers: *const c_void, _count: c_int) -> isize {
    -1
}
