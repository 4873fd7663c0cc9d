//! The guest's logic, run natively against doubles.

mod agents;
mod envelopes;
mod fence;
mod host;
mod manifests;
mod receipts;
mod requests;
mod samples;
mod turns;
