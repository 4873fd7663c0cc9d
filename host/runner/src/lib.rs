//! A turn, from its request to its record: it supplies the component's imports, keeps the history,
//! and signs, applies and undoes what a turn leaves. It knows nothing of terminals, of flags, or of
//! which backend it has.

pub mod apply;
pub mod artifacts;
mod audit;
mod context;
pub mod doctor;
pub mod gc;
pub mod history;
mod known_secrets;
pub mod receipt;
mod repair;
pub mod rollback;
pub mod sprites;
pub mod turn;

pub use context::Context;
