//! The component's boundary: WIT exports that call the logic, over WIT imports.

#[cfg(not(world = "verifier"))]
mod imports;
#[cfg(target_arch = "wasm32")]
mod libc;
mod receipts;
#[cfg(not(any(world = "verifier", world = "plain-turn")))]
mod services;
#[cfg(not(any(world = "verifier", world = "plain-turn")))]
mod tool;
#[cfg(not(world = "verifier"))]
mod turns;

pub struct Component;

#[cfg(target_arch = "wasm32")]
crate::wit::export!(Component);
