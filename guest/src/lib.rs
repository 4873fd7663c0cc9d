//! Every decision of a turn, and no I/O. Effects go through [`host::Host`] and
//! [`artifact::Store`], which the component binds to its WIT imports and tests bind to doubles.
//! Start at [`turn::run`].

pub mod agents;
pub mod artifact;
pub mod component;
pub mod digest;
pub mod envelope;
mod evidence;
mod exec;
mod fountain;
pub mod host;
mod json;
pub mod manifest;
pub mod names;
pub mod plan;
pub mod receipt;
pub mod request;
pub mod result;
pub mod rollback;
pub mod statement;
pub mod transcript;
pub mod turn;
pub mod wit;
