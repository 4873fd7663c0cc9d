//! Digests, and the references that end in one.

use sha2::{Digest, Sha256};

const PREFIX: &str = "sha256:";
const LENGTH: usize = PREFIX.len() + 64;

#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        from_hex(&const_hex::encode(self.0.finalize()))
    }
}

pub fn of(bytes: impl AsRef<[u8]>) -> String {
    Hasher(Sha256::new_with_prefix(bytes)).finish()
}

pub fn from_hex(hex: &str) -> String {
    [PREFIX, hex].concat()
}

/// Whether text is a digest as this crate writes one.
pub fn is_valid(text: &str) -> bool {
    text.strip_prefix(PREFIX).is_some_and(is_hash)
}

/// Whether text is a SHA-256 in lower-case hex.
fn is_hash(hex: &str) -> bool {
    hex.len() == 64
        && hex
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A digest without its prefix, as in-toto wants it.
pub fn bare(digest: &str) -> &str {
    digest.split_once(':').map_or(digest, |(_, hex)| hex)
}

/// `<source ref>@<digest>`, or the digest alone.
pub fn fold(source_ref: Option<&str>, digest: &str) -> String {
    match source_ref {
        None | Some("") => digest.to_owned(),
        Some(source_ref) => format!("{source_ref}@{digest}"),
    }
}

/// The digest at the end of a reference, in either letter case.
pub fn extract(reference: &str) -> Option<&str> {
    let tail = reference.get(reference.len().checked_sub(LENGTH)?..)?;
    let (prefix, hex) = tail.split_at_checked(PREFIX.len())?;
    (prefix.eq_ignore_ascii_case(PREFIX) && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then_some(tail)
}
