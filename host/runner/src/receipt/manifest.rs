//! `tree.json`, which the component spells and reads. Its text is hashed here, which is faster.

use std::path::Path;

use run_agent_base::error::Result;
use run_agent_base::id::{Hashing, Id};
use run_agent_component::Component;
use run_agent_component::wit::manifests::{self, FileMode};
use run_agent_project::git::cache::{self, Cached};
use run_agent_store::tree::listing::{self, Listing};
use run_agent_store::tree::{LINK, Node, REGULAR, object};

use crate::Context;

pub const MAX_MANIFEST_BYTES: u64 = 512 << 20;

fn file_mode(bits: &u32) -> FileMode {
    match *bits {
        LINK => FileMode::Link,
        bits if bits & 0o100 != 0 => FileMode::Executable,
        _ => FileMode::Regular,
    }
}

fn mode_bits(mode: FileMode) -> u32 {
    match mode {
        FileMode::Regular => REGULAR | 0o644,
        FileMode::Executable => REGULAR | 0o755,
        FileMode::Link => LINK,
    }
}

fn spell(component: &Component, parts: Vec<Listing>, take: impl FnMut(&[u8])) -> Result<()> {
    let for_guest = |Listing { paths, modes, ids }| manifests::Listing {
        paths,
        modes: modes.iter().map(file_mode).collect(),
        ids,
    };
    component.spell_manifest(parts.into_iter().map(for_guest), take)
}

/// The tree must be loaded whole.
pub fn encode(component: &Component, tree: &Node) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    spell(component, listing::parts_of(tree), |part| {
        text.extend_from_slice(part)
    })
    .map(|()| text)
}

/// The SHA-256 of the text, which names the tree in a statement.
pub fn digest(component: &Component, parts: Vec<Listing>) -> Result<Id> {
    let mut hashing = Hashing::new(());
    spell(component, parts, |part| hashing.update(part)).map(|()| hashing.id())
}

/// For a project's stored files, which are often as they were for the turn before.
pub fn digest_of_project(context: &Context, root: &Path, files: &Node) -> Result<Id> {
    let (name, tree) = (
        format!("manifest {}", root.display()),
        files.id.unwrap_or_else(object::empty_tree),
    );
    if let Some(cached) = cache::get(&context.store, &name)?.filter(|cached| cached.key == tree) {
        return Ok(cached.value);
    }
    let value = digest(&context.component()?, listing::parts_of(files))?;
    cache::put(
        &context.store,
        &name,
        &Cached {
            key: tree,
            tree,
            value,
        },
    )
    .map(|()| value)
}

/// The tree, with its id, or else what is wrong with the text.
pub fn decode(component: &Component, text: &[u8]) -> Result<Result<Node, String>> {
    Ok(component
        .parse_manifest(text)?
        .and_then(|manifests::Listing { paths, modes, ids }| {
            let listing = Listing {
                paths,
                modes: modes.into_iter().map(mode_bits).collect(),
                ids,
            };
            listing
                .to_tree()
                .ok_or_else(|| "its paths are not those of one tree".into())
        }))
}
