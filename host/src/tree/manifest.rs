//! `tree.json`: a result tree's files, so that a verifier can name the paths that differ.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use super::object::{self, Form, Sink};
use super::{LINK, Node, REGULAR};
use crate::id::Id;

pub const MAX_MANIFEST_BYTES: u64 = 512 << 20;
const VERSION: u32 = 1;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
struct File {
    /// Percent-encoded, since a name need not be UTF-8.
    path: String,
    mode: String,
    id: Id,
}

/// The tree must be loaded whole.
pub fn encode(tree: &Node) -> Vec<u8> {
    let mut files = Vec::new();
    tree.visit(b"", &mut |path, node| {
        if let Some(id) = node.id.filter(|_| !node.is_dir()) {
            files.push(File { path: percent_encode(path, ESCAPED).to_string(), mode: format!("{:o}", node.mode), id });
        }
        true
    });
    serde_json::to_vec(&Manifest { version: VERSION, files }).expect("strings always serialize")
}

/// The tree, with its id. One tree has one manifest: any other spelling is refused.
pub fn decode(bytes: &[u8]) -> Option<Node> {
    let manifest: Manifest = serde_json::from_slice(bytes).ok()?;
    let entries = manifest.files.into_iter().map(|file| {
        let mode = u32::from_str_radix(&file.mode, 8)
            .ok()
            .filter(|mode| [REGULAR | 0o644, REGULAR | 0o755, LINK].contains(mode))?;
        Some((percent_decode_str(&file.path).collect(), Node { mode, id: Some(file.id), ..Node::default() }))
    });
    let mut tree = Node::from_paths(entries.collect::<Option<_>>()?)?;
    object::write_tree(Sink::Nowhere, &mut tree, Form::Source).ok()?;
    (encode(&tree) == bytes).then_some(tree)
}
