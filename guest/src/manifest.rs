//! `tree.json`: a tree's files, so that a verifier can name the paths that differ. One tree has one
//! manifest, byte for byte, so that its digest names the tree.

use std::borrow::Cow;
use std::ffi::CStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::Deserialize;

use crate::wit::manifests::{FileMode, Listing};

const ID_BYTES: usize = 32;
const MODES: [(FileMode, &str); 3] = [
    (FileMode::Regular, "100644"),
    (FileMode::Executable, "100755"),
    (FileMode::Link, "120000"),
];
/// A name need not be UTF-8, so paths are percent-encoded.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// Of the text for one file, all but its path.
const ENTRY_BYTES: usize = 100;

#[derive(Deserialize)]
struct Manifest<'a> {
    #[serde(borrow)]
    files: Vec<File<'a>>,
}

#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    path: Cow<'a, str>,
    mode: &'a str,
    id: &'a str,
}

pub fn spell(files: &Listing, is_first: bool, is_last: bool) -> Result<Vec<u8>, String> {
    let (mut paths, mut ids) = (&files.paths[..], &files.ids[..]);
    let uneven = || "the listing's columns differ in length".to_owned();
    let mut text = Vec::with_capacity(paths.len() + (files.modes.len() + 1) * ENTRY_BYTES);
    if is_first {
        text.extend_from_slice(br#"{"version":1,"files":["#);
    }
    for (index, mode) in files.modes.iter().enumerate() {
        let path = CStr::from_bytes_until_nul(paths)
            .map_err(|_| uneven())?
            .to_bytes();
        paths = &paths[path.len() + 1..];
        let id = ids.split_off(..ID_BYTES).ok_or_else(uneven)?;
        if index > 0 || !is_first {
            text.push(b',');
        }
        spell_file(&mut text, path, *mode, id);
    }
    if is_last {
        text.extend_from_slice(b"]}");
    }
    if paths.is_empty() && ids.is_empty() {
        Ok(text)
    } else {
        Err(uneven())
    }
}

fn spell_file(text: &mut Vec<u8>, path: &[u8], mode: FileMode, id: &[u8]) {
    text.extend_from_slice(br#"{"path":"#);
    spell_path(text, path);
    text.extend_from_slice(br#","mode":""#);
    text.extend_from_slice(MODES[mode as usize].1.as_bytes());
    text.extend_from_slice(br#"","id":""#);
    let mut digits = [0; 2 * ID_BYTES];
    const_hex::encode_to_slice(id, &mut digits).expect("an id has two digits for each byte");
    text.extend_from_slice(&digits);
    text.extend_from_slice(br#""}"#);
}

fn spell_path(text: &mut Vec<u8>, path: &[u8]) {
    // Nearly every path needs no escape, and every turn spells them all.
    if path
        .iter()
        .all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'%' | b'"' | b'\\'))
    {
        text.push(b'"');
        text.extend_from_slice(path);
        text.push(b'"');
    } else {
        let path = Cow::from(percent_encode(path, ESCAPED));
        serde_json::to_writer(text, &path).expect("a string can be written to memory");
    }
}

pub fn parse(text: &[u8]) -> Result<Listing, String> {
    let files =
        read(text).filter(|files| spell(files, true, true).is_ok_and(|spelled| spelled == text));
    files.ok_or_else(|| "it is not a tree's manifest".into())
}

/// Takes any spelling.
fn read(text: &[u8]) -> Option<Listing> {
    let mut listing = Listing {
        paths: Vec::new(),
        modes: Vec::new(),
        ids: Vec::new(),
    };
    for file in serde_json::from_slice::<Manifest>(text).ok()?.files {
        listing
            .paths
            .extend(percent_decode_str(&file.path).chain([0]));
        listing
            .modes
            .push(MODES.into_iter().find(|(_, name)| *name == file.mode)?.0);
        listing.ids.extend(const_hex::decode(file.id).ok()?);
    }
    Some(listing)
}
