//! The types and imports generated from the WIT package, under short names.
//!
//! `guest/build-component` chooses a smaller world than `runner` with `--cfg world=…`. So that all
//! of this crate still compiles, the interfaces that such a world lacks are generated as imports.
//! Its exports never call them, and a component imports only what it calls.
#![allow(
    clippy::crate_in_macro_def,
    reason = "the export macro is used only in this crate"
)]

macro_rules! bind {
    ($($world:tt)*) => {
        wit_bindgen::generate!({
            path: "../wit",
            $($world)*,
            generate_all,
            additional_derives: [PartialEq],
            additional_derives_ignore: ["content"],
            pub_export_macro: true,
            default_bindings_module: "crate::wit",
        });
    };
}

cfg_select! {
    world = "verifier" => {
        bind!(world: "run-agent:guest/bindings", inline: "package run-agent:guest; world bindings {
            include run-agent:turn/verifier@0.2.0;
            import run-agent:turn/turns@0.2.0;
            import run-agent:turn/records@0.2.0;
            import run-agent:turn/observer@0.2.0;
            import run-agent:turn/projects@0.2.0;
            import run-agent:turn/fountain@0.2.0;
            import run-agent:turn/artifact-server@0.2.0;
            import run-agent:turn/artifact-store@0.2.0;
            import run-agent:turn/artifact-tool@0.2.0;
        }");
        pub use run_agent::turn::{artifact_tool, records, turns};
    }
    world = "plain-turn" => {
        bind!(world: "run-agent:guest/bindings", inline: "package run-agent:guest; world bindings {
            include run-agent:turn/plain-turn@0.2.0;
            import run-agent:turn/observer@0.2.0;
            import run-agent:turn/projects@0.2.0;
            import run-agent:turn/fountain@0.2.0;
            import run-agent:turn/artifact-server@0.2.0;
            import run-agent:turn/artifact-store@0.2.0;
            import run-agent:turn/artifact-tool@0.2.0;
        }");
        pub use exports::run_agent::turn::{records, turns};
        pub use run_agent::turn::artifact_tool;
    }
    _ => {
        bind!(world: "runner");
        pub use exports::run_agent::turn::{artifact_tool, records, turns};
    }
}

pub use exports::run_agent::turn::{envelopes, manifests, receipts};
pub use run_agent::turn::{
    artifact_server, artifact_store, artifact_types, fountain, observer, projects, sprites, types,
};
