//! How the component is compiled. The build script shares this file, and compiles it ahead.

/// Small reservations, so that a turn runs under a cap on address space.
pub fn engine_config() -> wasmtime::Config {
    let mut config = wasmtime::Config::new();
    config
        .epoch_interruption(true)
        .memory_init_cow(false)
        .generate_address_map(false)
        .native_unwind_info(false);
    config
        .memory_reservation(16 << 20)
        .memory_reservation_for_growth(32 << 20)
        .memory_guard_size(64 << 10)
        .memory_may_move(true);
    config
}
