//! The Rust library, and the built component through it.

mod artifacts;
mod component;
mod conformance;
mod faults;
mod fuzz;
mod layout;
mod recorded;
mod store;
mod support;
mod vectors;
