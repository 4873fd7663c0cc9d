//! A tree with its stamps, on disk. It is only a cache: one that cannot be used counts as absent.
//! Its ids are signed unread, so it ends in a checksum.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::sync::LazyLock;

use flate2::{CrcReader, CrcWriter};
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;

use super::{Exclusion, MAX_DEPTH, MAX_ENTRIES, Node, Stamp};

const EXCLUSIONS: [Option<Exclusion>; 6] = [
    None,
    Some(Exclusion::Ignored),
    Some(Exclusion::Private),
    Some(Exclusion::Secret),
    Some(Exclusion::Git),
    Some(Exclusion::Special),
];

/// The format's version, and the boot. Caches and the files that they describe are not synced to
/// disk, so after a power cut they may disagree.
static HEADER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    [
        b"run-agent stat cache 4\n".to_vec(),
        std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
    ]
    .concat()
});

/// Streamed, since fresh memory for a whole file costs more than reading it.
const BUFFER_BYTES: usize = 64 << 10;
const LONGEST_FIELD_BYTES: usize = 4096;

/// `label` is the caller's, and comes back from `load`.
pub fn save(path: &Path, label: &[u8], node: &Node) -> Result<()> {
    let write = |file: &mut File| {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, CrcWriter::new(file));
        write_sized(&mut out, &HEADER)?;
        write_sized(&mut out, label)?;
        write_node(&mut out, node)?;
        let mut summed = out.into_inner()?;
        summed.write_all(&summed.crc().sum().to_le_bytes())
    };
    files::replace_cache(path, write).at("write", path)
}

pub fn load(path: &Path) -> Option<(Vec<u8>, Node)> {
    let file = File::open(path).ok()?;
    let length = file.metadata().ok()?.len().checked_sub(4)?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, CrcReader::new((&file).take(length)));
    read_sized(&mut input).filter(|header| *header == *HEADER)?;
    let contents = (read_sized(&mut input)?, read_node(&mut input, 0)?);
    (take(&mut &file) == Some(input.get_ref().crc().sum().to_le_bytes())).then_some(contents)
}

fn write_sized(out: &mut impl Write, field: &[u8]) -> io::Result<()> {
    out.write_all(&(field.len() as u16).to_le_bytes())?;
    out.write_all(field)
}

fn write_node(out: &mut impl Write, node: &Node) -> io::Result<()> {
    write_sized(out, &node.name)?;
    let Stamp {
        ctime,
        mtime,
        inode,
        size,
    } = node.stamp;
    out.write_all(
        [ctime, mtime, inode as i64, size as i64]
            .map(i64::to_le_bytes)
            .as_flattened(),
    )?;
    let excluded = EXCLUSIONS
        .iter()
        .position(|known| *known == node.excluded)
        .unwrap_or_default() as u32;
    let flags = excluded << 2 | u32::from(node.touched) << 1 | u32::from(node.id.is_some());
    out.write_all(
        [flags << 16 | node.mode, node.children.len() as u32]
            .map(u32::to_le_bytes)
            .as_flattened(),
    )?;
    node.id.iter().try_for_each(|id| out.write_all(&id.0))?;
    node.children
        .iter()
        .try_for_each(|child| write_node(out, child))
}

fn take<const N: usize>(input: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).ok().map(|()| bytes)
}

fn read_sized(input: &mut impl Read) -> Option<Vec<u8>> {
    let mut field = vec![0; LONGEST_FIELD_BYTES.min(u16::from_le_bytes(take(input)?).into())];
    input.read_exact(&mut field).ok().map(|()| field)
}

fn read_node(input: &mut impl Read, depth: usize) -> Option<Node> {
    let name = read_sized(input)?;
    let mut field = || take(input).map(i64::from_le_bytes);
    let stamp = Stamp {
        ctime: field()?,
        mtime: field()?,
        inode: field()? as u64,
        size: field()? as u64,
    };
    let (bits, count) = (
        u32::from_le_bytes(take(input)?),
        u32::from_le_bytes(take(input)?) as usize,
    );
    let (flags, mode) = (bits >> 16, bits & 0xffff);
    let id = if flags & 1 == 0 {
        None
    } else {
        Some(Id(take(input)?))
    };
    if count > MAX_ENTRIES || depth > MAX_DEPTH + 4 {
        return None;
    }
    let mut children = Vec::with_capacity(count);
    for _ in 0..count {
        children.push(read_node(input, depth + 1)?);
    }
    Some(Node {
        name,
        mode,
        stamp,
        id,
        touched: flags & 2 != 0,
        excluded: *EXCLUSIONS.get(flags as usize >> 2)?,
        children,
    })
}
