//! The types and imports generated from the WIT package, under short names.
#![allow(clippy::crate_in_macro_def, reason = "the export macro is used only in this crate")]

wit_bindgen::generate!({
    path: "../wit",
    world: "runner",
    generate_all,
    additional_derives: [PartialEq],
    additional_derives_ignore: ["content"],
    pub_export_macro: true,
    default_bindings_module: "crate::wit",
});

pub use exports::run_agent::turn::{artifact_tool, receipts, records, turns};
pub use run_agent::turn::{
    artifact_server, artifact_store, artifact_types, fountain, observer, projects, sprites, types,
};
