//! git-lfs's pointer files.

use run_agent_base::id::Id;
use run_agent_store::tree::object::Sink;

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

/// Where git-lfs keeps the contents with this SHA-256, below its own folder.
pub fn path(oid: Id) -> String {
    let hex = oid.to_string();
    format!("objects/{}/{}/{hex}", &hex[..2], &hex[2..4])
}

pub struct Pointer {
    /// Our id for a file that holds the pointer itself.
    pub blob: Id,
    pub target: Id,
}

impl Pointer {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self {
            target: target(bytes)?,
            blob: Sink::Nowhere.put_bytes(bytes).ok()?,
        })
    }
}
