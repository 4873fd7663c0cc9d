//! git-lfs's pointer files.

use crate::id::Id;

const VERSION: &str = "version https://git-lfs.github.com/spec/v1\n";
/// git-lfs takes nothing larger for a pointer.
pub const MAX_POINTER_BYTES: u64 = 1024;

pub fn pointer(oid: Id, size: u64) -> String {
    format!("{VERSION}oid sha256:{oid}\nsize {size}\n")
}

/// The SHA-256 of the contents that a pointer stands for. `None` if the bytes are no pointer.
pub fn target(bytes: &[u8]) -> Option<Id> {
    let mut lines = str::from_utf8(bytes).ok()?.strip_prefix(VERSION)?.lines();
    let oid = lines.next()?.strip_prefix("oid sha256:")?.parse().ok()?;
    lines.next()?.strip_prefix("size ")?.parse::<u64>().ok()?;
    lines.all(str::is_empty).then_some(oid)
}
