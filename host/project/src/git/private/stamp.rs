//! Giving an index template the stat data of a sprite's own files. Without it, git there reads
//! every file for `status`, calls each one changed in `diff-index`, and rewrites each one in a
//! checkout.
//!
//! This happens in every turn, so the few fields are changed where they lie. `gitformat-index(5)`
//! has the layout, of which a template uses versions 2 and 3.

use std::ops::Range;

use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::tree::Node;
use run_agent_store::tree::patch::ObjectFormat;
use sha1::{Digest, Sha1};

use crate::git::index;

/// An entry starts with these 32-bit fields: ctime and mtime in two each, device, inode, mode,
/// user, group and size.
const STAT_FIELDS: usize = 10;
const INODE: usize = 5;
const MODE: usize = 6;
/// In the first byte of an entry's flags. Two more bytes of flags follow.
const EXTENDED: u8 = 0x40;

/// Stamps each entry that has an inode with its file in `work_tree`, as `owner` would see that. A
/// stamped index can be stamped again. Returns the parts that changed, or `None` if it is no such
/// index.
pub fn stamp(
    index: &mut [u8],
    format: ObjectFormat,
    work_tree: &Node,
    owner: u32,
) -> Option<Vec<Range<usize>>> {
    let id_bytes = gix_hash::Kind::from(format).len_in_bytes();
    let (body, checksum) = index.split_at_mut_checked(index.len().checked_sub(id_bytes)?)?;
    let body_bytes = body.len();
    let (header, mut rest) = body.split_first_chunk_mut::<12>()?;
    let [signature, [0, 0, 0, 2 | 3], count] = header.as_chunks().0 else {
        return None;
    };
    (signature == b"DIRC").then_some(())?;

    let flags_at = STAT_FIELDS * 4 + id_bytes;
    let (mut changed, mut folder) = (
        Vec::new(),
        Folder {
            path: Vec::new(),
            files: &work_tree.children,
            next: 0,
        },
    );
    for _ in 0..u32::from_be_bytes(*count) {
        let path_at = flags_at
            + if rest.get(flags_at)? & EXTENDED == 0 {
                2
            } else {
                4
            };
        let path_end = path_at + memchr::memchr(0, rest.get(path_at..)?)?;
        let entry_at = body_bytes - rest.len();
        let entry = rest.split_off_mut(..(path_end + 1).next_multiple_of(8))?;
        let (parent, name) = files::split(&entry[path_at..path_end]);
        if folder.path != parent {
            let files = work_tree
                .descendant(parent)
                .map_or_default(|folder| &folder.children[..]);
            folder = Folder {
                path: parent.to_vec(),
                files,
                next: 0,
            };
        }
        let file = folder.find(name);
        let fields = &mut entry.as_chunks_mut().0[..STAT_FIELDS];
        if let Some(file) = file.filter(|_| fields[INODE] != [0; 4]) {
            let gix_index::entry::Stat {
                ctime,
                mtime,
                ino,
                size,
                ..
            } = index::stat_of(file.stamp);
            let mode = u32::from_be_bytes(fields[MODE]);
            let wanted = [
                ctime.secs,
                ctime.nsecs,
                mtime.secs,
                mtime.nsecs,
                0,
                ino,
                mode,
                owner,
                owner,
                size,
            ];
            if *fields != wanted.map(u32::to_be_bytes) {
                fields.copy_from_slice(&wanted.map(u32::to_be_bytes));
                note_change(&mut changed, entry_at..entry_at + STAT_FIELDS * 4);
            }
        }
    }
    match format {
        _ if changed.is_empty() => return Some(changed),
        ObjectFormat::Sha1 => checksum.copy_from_slice(&Sha1::digest(&*body)),
        ObjectFormat::Sha256 => checksum.copy_from_slice(&Id::of(&*body).0),
    }
    note_change(&mut changed, body_bytes..body_bytes + id_bytes);
    Some(changed)
}

/// Parts that lie close together are joined, so that a new index takes one write.
fn note_change(changed: &mut Vec<Range<usize>>, part: Range<usize>) {
    match changed
        .last_mut()
        .filter(|last| part.start - last.end < 4096)
    {
        Some(last) => last.end = part.end,
        None => changed.push(part),
    }
}

/// The folder of the entry before.
struct Folder<'a> {
    path: Vec<u8>,
    files: &'a [Node],
    /// Both lists are sorted, so the next entry is nearly always this file's.
    next: usize,
}

impl<'a> Folder<'a> {
    fn find(&mut self, name: &[u8]) -> Option<&'a Node> {
        if self
            .files
            .get(self.next)
            .is_none_or(|file| file.name != name)
        {
            self.next = self
                .files
                .binary_search_by(|file| file.name[..].cmp(name))
                .ok()?;
        }
        self.next += 1;
        self.files.get(self.next - 1)
    }
}
