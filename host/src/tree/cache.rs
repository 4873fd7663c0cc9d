//! A tree with its stamps, on disk. It is only a cache: one that cannot be used counts as absent.

use std::path::Path;
use std::sync::LazyLock;

use super::{Exclusion, MAX_DEPTH, Node, Stamp};
use crate::error::{Doing, Result};
use crate::files;
use crate::id::Id;

const EXCLUSIONS: [Option<Exclusion>; 5] =
    [None, Some(Exclusion::Ignored), Some(Exclusion::Secret), Some(Exclusion::Git), Some(Exclusion::Special)];

/// The format's version, and the boot. Caches and the files that they describe are not synced to
/// disk, so after a power cut they may disagree.
static HEADER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    [b"run-agent stat cache 1\n".to_vec(), std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()]
        .concat()
});

/// `label` is the caller's, and comes back from `load`.
pub fn save(path: &Path, label: &[u8], node: &Node) -> Result<()> {
    let mut bytes = HEADER.clone();
    write_sized(&mut bytes, label);
    write_node(&mut bytes, node);
    files::replace_cache(path, &bytes).at("write", path)
}

pub fn load(path: &Path) -> Option<(Vec<u8>, Node)> {
    let bytes = std::fs::read(path).ok()?;
    let mut rest = bytes.strip_prefix(&HEADER[..])?;
    Some((read_sized(&mut rest)?, read_node(&mut rest, 0)?)).filter(|_| rest.is_empty())
}

fn write_sized(bytes: &mut Vec<u8>, field: &[u8]) {
    bytes.extend((field.len() as u32).to_le_bytes());
    bytes.extend_from_slice(field);
}

fn write_node(bytes: &mut Vec<u8>, node: &Node) {
    write_sized(bytes, &node.name);
    bytes.extend(node.mode.to_le_bytes());
    for field in [node.stamp.ctime, node.stamp.mtime, node.stamp.inode as i64, node.stamp.size as i64] {
        bytes.extend(field.to_le_bytes());
    }
    let excluded = EXCLUSIONS.iter().position(|known| *known == node.excluded).unwrap_or_default() as u8;
    bytes.push(excluded << 2 | u8::from(node.touched) << 1 | u8::from(node.id.is_some()));
    if let Some(id) = &node.id {
        bytes.extend_from_slice(&id.0);
    }
    bytes.extend((node.children.len() as u32).to_le_bytes());
    node.children.iter().for_each(|child| write_node(bytes, child));
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

fn read_sized(rest: &mut &[u8]) -> Option<Vec<u8>> {
    let length = u32::from_le_bytes(take(rest)?);
    rest.split_off(..length as usize).map(Into::into)
}

fn read_node(rest: &mut &[u8], depth: usize) -> Option<Node> {
    let name = read_sized(rest)?;
    let mode = u32::from_le_bytes(take(rest)?);
    let mut field = || take(rest).map(i64::from_le_bytes);
    let stamp = Stamp { ctime: field()?, mtime: field()?, inode: field()? as u64, size: field()? as u64 };
    let [flags] = take(rest)?;
    let id = if flags & 1 == 0 { None } else { Some(Id(take(rest)?)) };
    let count = u32::from_le_bytes(take(rest)?) as usize;
    if count > rest.len() || depth > MAX_DEPTH + 1 {
        return None;
    }
    let mut children = Vec::with_capacity(count);
    for _ in 0..count {
        children.push(read_node(rest, depth + 1)?);
    }
    Some(Node {
        name,
        mode,
        stamp,
        id,
        touched: flags & 2 != 0,
        excluded: *EXCLUSIONS.get(usize::from(flags >> 2))?,
        children,
    })
}
