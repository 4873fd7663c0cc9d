//! The machine code that the build script made of the component.
#![expect(unsafe_code, reason = "wasmtime cannot check machine code")]

use wasmtime::component::Component;
use wasmtime::{Engine, Result};

use super::config::engine_config;

static CODE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/run-agent.cwasm"));

pub fn load() -> Result<Component> {
    let mut config = engine_config();
    // Setting up a compiler would cost every command time.
    config.enable_compiler(false);
    // SAFETY: the build script made these bytes with this wasmtime.
    unsafe { Component::deserialize(&Engine::new(&config)?, CODE) }
}
