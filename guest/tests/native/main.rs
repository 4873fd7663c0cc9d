//! The guest's logic, run natively against doubles.

mod agents;
mod fence;
mod host;
#[path = "../../../tests/fuzz/mutate.rs"]
mod mutate;
mod receipts;
mod requests;
mod turns;
