//! The Rust library, and the built component through it.

mod artifacts;
mod component;
mod conformance;
mod environment;
mod faults;
mod layout;
mod output;
mod recorded;
mod store;
mod support;
mod vectors;
