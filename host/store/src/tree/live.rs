//! Hashing the user's files while editors and builds go on changing them.

use std::io::{Read, Seek};
use std::os::fd::BorrowedFd;

use rayon::prelude::*;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::files::as_path;
use rustix::io::Errno;

use super::object::Sink;
use super::walk::GONE;
use super::{LINK, Node, Stamp};

/// A file that has changed during this many reads is taken as the next one finds it.
const ATTEMPTS: usize = 3;

/// Gives an id to each file that is not left out. One that has vanished since the walk is dropped.
pub fn hash_files(sink: Sink, root: BorrowedFd, tree: &mut Node) -> Result<()> {
    let mut unhashed = tree.unhashed(b"", &|node| node.excluded.is_none())?;
    unhashed
        .par_iter_mut()
        .with_min_len(16)
        .try_for_each(|(path, node)| hash_file(sink, root, path, node))?;
    drop_vanished(tree);
    Ok(())
}

fn hash_file(sink: Sink, root: BorrowedFd, path: &[u8], node: &mut Node) -> Result<()> {
    if node.kind() == LINK {
        match files::read_link(root, path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::INVAL) => node.mode = GONE,
            target => node.id = Some(sink.put_bytes(&target.at("read", as_path(path))?)?),
        }
        return Ok(());
    }
    for attempt in 0..=ATTEMPTS {
        let opened = match files::open_regular(root, path) {
            Err(Errno::NOENT | Errno::NOTDIR) => None,
            opened => opened.at("read", as_path(path))?,
        };
        let Some((file, size)) = opened else {
            node.mode = GONE;
            break;
        };
        if attempt == ATTEMPTS {
            let (copy, size) = copy_of(file.take(size)).at("read", as_path(path))?;
            node.id = Some(sink.put_blob(copy, size)?);
            break;
        }
        let id = sink.put_blob(&file, size);
        let now = Stamp::of(&rustix::fs::fstat(&file).at("read", as_path(path))?);
        let unsure = Stamp { ctime: 0, ..now };
        if now.size == size && [now, unsure].contains(&node.stamp) {
            node.id = Some(id?);
            break;
        }
        // The walk's stamp is not that of these bytes, and git's index must not be asked about it.
        node.stamp = unsure;
    }
    Ok(())
}

/// A blob starts with its size, so that must be known first.
fn copy_of(mut contents: impl Read) -> std::io::Result<(std::fs::File, u64)> {
    let mut copy = tempfile::tempfile()?;
    let size = std::io::copy(&mut contents, &mut copy)?;
    copy.rewind().map(|()| (copy, size))
}

fn drop_vanished(folder: &mut Node) {
    folder.children.retain(|child| child.mode != GONE);
    folder
        .children
        .iter_mut()
        .filter(|child| child.id.is_none())
        .for_each(drop_vanished);
}
