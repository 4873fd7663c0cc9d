//! `tree.json`: a result tree's files, so that a verifier can name the paths that differ.
//!
//! One tree has one manifest, byte for byte. It is most of what `verify` reads, so it is matched
//! against that one spelling in a single pass, and not parsed as JSON in general.

use std::borrow::Cow;
use std::io::{self, Read};

use memchr::memmem;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use run_agent_base::id::{Hashing, Id};

use super::builder::Builder;
use super::diff::Entry;
use super::object::{self, Form, Sink};
use super::{LINK, Node, REGULAR};

pub const MAX_MANIFEST_BYTES: u64 = 512 << 20;

const START: &[u8] = br#"{"version":1,"files":["#;
const END: &[u8] = b"]}";
const BEFORE_PATH: &[u8] = br#"{"path":"#;
/// With what stands between a path and its id. No JSON string can hold that.
const MODES: [(u32, &[u8]); 3] = [
    (REGULAR | 0o644, br#","mode":"100644","id":""#),
    (REGULAR | 0o755, br#","mode":"100755","id":""#),
    (LINK, br#","mode":"120000","id":""#),
];
const BEFORE_MODE: &[u8] = br#"","mode":""#;
const AFTER_ID: &[u8] = br#""}"#;
/// No JSON string can hold this either.
const NEXT_FILE: &[u8] = br#",{"path":""#;
const PIECE_BYTES: usize = 16 << 10;
/// A name need not be UTF-8, so paths are percent-encoded.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// How much of a tree to keep in memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Files,
    /// Its folders are not loaded.
    Id,
}

/// The tree must be loaded whole.
pub fn encode(tree: &Node) -> Vec<u8> {
    let mut text = Vec::new();
    each_piece(tree, |piece| text.extend_from_slice(piece));
    text
}

/// The SHA-256 of what `encode` gives, which names the tree in a statement.
pub fn digest(tree: &Node) -> Id {
    let mut hashing = Hashing::new(());
    each_piece(tree, |piece| hashing.update(piece));
    hashing.id()
}

fn each_piece(tree: &Node, mut take: impl FnMut(&[u8])) {
    let (mut piece, mut comma) = (START.to_vec(), &b""[..]);
    tree.visit(b"", &mut |path, node| {
        if let Some(Entry { mode, id }) = Entry::of(node).filter(|_| node.excluded.is_none())
            && let Some((_, mode)) = MODES.into_iter().find(|(bits, _)| *bits == mode)
        {
            piece.extend_from_slice(std::mem::replace(&mut comma, b","));
            piece.extend_from_slice(BEFORE_PATH);
            push_quoted(&mut piece, path);
            [mode, id.hex().as_bytes(), AFTER_ID].into_iter().for_each(|part| piece.extend_from_slice(part));
        }
        if piece.len() >= PIECE_BYTES {
            take(piece.drain(..).as_slice());
        }
        node.excluded.is_none()
    });
    piece.extend_from_slice(END);
    take(&piece);
}

/// The tree, with its id. Any text that `encode` would not write is refused.
pub fn decode(mut text: impl Read, keep: Keep) -> io::Result<Node> {
    let refusal = || io::Error::new(io::ErrorKind::InvalidData, "it is not a tree's manifest");
    let hash = |folder: &mut Node| {
        object::write_tree(Sink::Nowhere, folder, Form::Source).ok()?;
        if keep == Keep::Id {
            folder.children = Vec::new();
        }
        Some(())
    };
    let mut unread = Vec::with_capacity(2 * PIECE_BYTES);
    text.by_ref().take(START.len() as u64).read_to_end(&mut unread)?;
    if unread.drain(..).as_slice() != START {
        return Err(refusal());
    }
    let (mut builder, path_end, mut comma) = (Builder::new(hash), memmem::Finder::new(BEFORE_MODE), &b""[..]);
    let mut add_files = |mut rest: &[u8]| {
        while !rest.is_empty() {
            rest = rest.strip_prefix(std::mem::replace(&mut comma, &b","[..]))?.strip_prefix(BEFORE_PATH)?;
            let path = unquote(rest.split_off(..=path_end.find(rest)?)?)?;
            let (mode, after) = MODES.into_iter().find_map(|(bits, mode)| Some((bits, rest.strip_prefix(mode)?)))?;
            let (hex, after) = after.split_at_checked(64)?;
            let id = const_hex::decode_to_array(hex).ok().map(Id).filter(|id| id.hex().as_bytes() == hex)?;
            builder.add(&path, Node { mode, id: Some(id), ..Node::default() })?;
            rest = after.strip_prefix(AFTER_ID)?;
        }
        Some(())
    };
    // The pieces double while no file ends in them, so that searching stays linear.
    while text.by_ref().take(unread.len().max(PIECE_BYTES) as u64).read_to_end(&mut unread)? > 0 {
        let whole_files = unread.drain(..memmem::rfind(&unread, NEXT_FILE).unwrap_or(0));
        add_files(whole_files.as_slice()).ok_or_else(refusal)?;
    }
    unread.strip_suffix(END).and_then(add_files).ok_or_else(refusal)?;
    builder.finish().and_then(|mut tree| hash(&mut tree).map(|()| tree)).ok_or_else(refusal)
}

fn quote(path: &[u8]) -> Vec<u8> {
    serde_json::to_vec(&Cow::from(percent_encode(path, ESCAPED))).expect("strings always serialize")
}

fn push_quoted(text: &mut Vec<u8>, path: &[u8]) {
    if needs_no_escape(path) {
        [b"\"", path, b"\""].into_iter().for_each(|part| text.extend_from_slice(part));
    } else {
        text.extend(quote(path));
    }
}

fn needs_no_escape(path: &[u8]) -> bool {
    let stands_for_itself = |byte| matches!(byte, b' '..=b'~') & !matches!(byte, b'%' | b'"' | b'\\');
    // With no early exit, many bytes are tested at once.
    path.iter().fold(true, |all, &byte| all & stands_for_itself(byte))
}

fn unquote(quoted: &[u8]) -> Option<Cow<'_, [u8]>> {
    let inner = quoted.strip_circumfix(b"\"", b"\"")?;
    if needs_no_escape(inner) {
        return Some(inner.into());
    }
    let path: Vec<u8> = percent_decode_str(&serde_json::from_slice::<String>(quoted).ok()?).collect();
    (quote(&path) == quoted).then(|| path.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn listing(files: &[(&str, &str)]) -> String {
        let files: Vec<_> =
            files.iter().map(|(path, mode)| json!({"path": path, "mode": mode, "id": "ab".repeat(32)})).collect();
        json!({"version": 1, "files": files}).to_string()
    }

    #[test]
    fn any_tree_comes_back_from_json_that_others_can_read() {
        let names: [&[u8]; 10] =
            [b"a", b"a.b", b"a0", b"\"", b"\\", b"%41", b"\xff", b"\n\x7f", BEFORE_MODE, NEXT_FILE];
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut tree = Node::folder(b"", Vec::new());
            for _ in 0..random.usize(..20) {
                let path: Vec<_> = (0..random.usize(1..4)).map(|_| names[random.usize(..names.len())]).collect();
                let last =
                    path.iter().try_fold(&mut tree, |node, name| node.is_dir().then(|| node.child_or_folder(name)));
                if let Some(file) = last.filter(|node| node.children.is_empty()) {
                    (file.mode, file.id) = (MODES[random.usize(..3)].0, Some(Id::of(path.concat())));
                }
            }
            let mut files = Vec::new();
            tree.visit(b"", &mut |path, node| {
                let (path, mode) = (percent_encode(path, ESCAPED).to_string(), format!("{:o}", node.mode));
                files.extend((!node.is_dir()).then(|| json!({"path": path, "mode": mode, "id": node.id})));
                true
            });
            let text = encode(&tree);
            assert_eq!(String::from_utf8_lossy(&text), json!({"version": 1, "files": files}).to_string());
            assert_eq!(digest(&tree), Id::of(&text));
            assert_eq!(encode(&decode(&text[..], Keep::Files).unwrap()), text, "seed {seed}");
            let id = object::write_tree(Sink::Nowhere, &mut tree, Form::Source).ok();
            assert_eq!(
                [Keep::Files, Keep::Id].map(|keep| decode(&text[..], keep).unwrap().id),
                [id, id],
                "seed {seed}"
            );
        }
    }

    #[test]
    fn a_manifest_is_read_whole_wherever_its_pieces_end() {
        let later: Vec<_> = (0..400).map(|number| format!("b/{number:03}")).collect();
        for length in (1..150).chain([5 * PIECE_BYTES]) {
            let first = "a".repeat(length);
            let files: Vec<_> = [&first].into_iter().chain(&later).map(|path| (path.as_str(), "100644")).collect();
            let text = listing(&files).into_bytes();
            assert!(text.len() > 2 * PIECE_BYTES);
            assert_eq!(encode(&decode(&text[..], Keep::Files).unwrap()), text, "{length}");
            assert!(decode(&text[..text.len() - length], Keep::Id).is_err(), "{length}");
        }
    }

    #[test]
    fn another_spelling_of_the_same_tree_is_refused() {
        let text = listing(&[("a/b", "100644"), ("c%FF", "120000")]);
        assert!(decode(text.as_bytes(), Keep::Id).is_ok());
        for (from, to) in [
            ("a/b", "a%2Fb"),
            ("a/b", r"a\/b"),
            ("a/b", r"\u0061/b"),
            ("a/b", "/a/b"),
            ("a/b", "a//b"),
            ("a/b", "./a/b"),
            ("c%FF", "/c%FF"),
            ("%FF", "%ff"),
            ("abab", "ABab"),
            ("},{", "}, {"),
            ("},{", "}{"),
            ("[{", "[,{"),
            ("}]", "},]"),
            (":1,", ":2,"),
            ("]}", "]}\n"),
            ("100644", "0100644"),
            (r#""mode""#, r#""more":1,"mode""#),
        ] {
            assert!(decode(text.replacen(from, to, 1).as_bytes(), Keep::Id).is_err(), "{to}");
        }
    }

    #[test]
    fn paths_that_are_out_of_order_or_of_no_tree_are_refused() {
        let deep = |folders| "d/".repeat(folders) + "f";
        let is_tree = |paths: &[&str]| {
            let text = listing(&paths.iter().map(|path| (*path, "100644")).collect::<Vec<_>>());
            decode(text.as_bytes(), Keep::Id).is_ok()
        };
        assert!(is_tree(&[]) && is_tree(&["a/b", "a.b", &deep(crate::tree::MAX_DEPTH)]));
        for paths in [
            &["b", "a"][..],
            &["a", "a"],
            &["a", "a/b"],
            &["a/b", "a"],
            &["a/b", "c", "a/d"],
            &["a/b/c", "a/d", "a/b/e"],
            &["a/b", "a//c"],
            &["a/"],
            &["../a"],
            &["a%00"],
            &[""],
            &[&deep(crate::tree::MAX_DEPTH + 1)],
        ] {
            assert!(!is_tree(paths), "{paths:?}");
        }
    }
}
