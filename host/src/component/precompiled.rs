//! The machine code that the build script made of the component. On Linux it runs where it lies in
//! the program's file, so that a command reads only the pages that it uses, and copies none.
#![expect(unsafe_code, reason = "wasmtime cannot check machine code")]

use wasmtime::component::Component;
use wasmtime::{Config, Engine, Result};

use super::config::engine_config;

/// To the architecture's largest page, so that the code shares none with other data.
#[cfg_attr(target_arch = "x86_64", repr(align(4096)))]
#[cfg_attr(not(target_arch = "x86_64"), repr(align(65536)))]
struct Aligned<T: ?Sized>(T);

static CODE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/run-agent.cwasm")));

/// Setting up a compiler would cost every command time.
fn config() -> Config {
    let mut config = engine_config();
    config.enable_compiler(false);
    config
}

#[cfg(target_os = "linux")]
pub fn load() -> Result<Component> {
    let engine = Engine::new(config().with_custom_code_memory(Some(std::sync::Arc::new(InPlace))))?;
    // SAFETY: the build script made these bytes with this wasmtime, and they last and never change.
    unsafe { Component::deserialize_raw(&engine, std::ptr::NonNull::from(&CODE.0)) }
}

#[cfg(not(target_os = "linux"))]
pub fn load() -> Result<Component> {
    // SAFETY: the build script made these bytes with this wasmtime.
    unsafe { Component::deserialize(&Engine::new(&config())?, &CODE.0) }
}

#[cfg(target_os = "linux")]
struct InPlace;

#[cfg(target_os = "linux")]
impl wasmtime::CustomCodeMemory for InPlace {
    fn required_alignment(&self) -> usize {
        rustix::param::page_size()
    }

    fn publish_executable(&self, start: *const u8, length: usize) -> Result<()> {
        use rustix::mm::{MprotectFlags, mprotect};
        // SAFETY: these are whole pages of `CODE`, which stay readable and were never writable.
        Ok(unsafe { mprotect(start.cast_mut().cast(), length, MprotectFlags::READ | MprotectFlags::EXEC) }?)
    }

    /// It is as lasting as the rest of the program's code.
    fn unpublish_executable(&self, _: *const u8, _: usize) -> Result<()> {
        Ok(())
    }
}
