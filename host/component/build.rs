//! Compiles the committed component for the target, so that no command ever has to.

use std::path::PathBuf;
use std::{env, fs};

use sha2::{Digest, Sha256};

#[path = "src/config.rs"]
mod config;

const COMPONENT: &str = "run-agent.wasm";

fn main() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed={COMPONENT}");
    let wasm = fs::read(COMPONENT)?;
    println!(
        "cargo::rustc-env=COMPONENT_SHA256={}",
        const_hex::encode(Sha256::digest(&wasm))
    );

    let mut config = config::engine_config();
    // Naming the target keeps this machine's processor features out of the code.
    config.target(&env::var("TARGET")?)?;
    let compiled = wasmtime::Engine::new(&config)?.precompile_component(&wasm)?;
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("run-agent.cwasm"),
        compiled,
    )?;
    Ok(())
}
