//! The one patch writer. `git apply` accepts its output.

mod binary;
mod text;

use std::io::{self, Read, Write};

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::Id;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use super::diff::{Change, Entry};
use super::object;
use crate::Objects;

/// A larger file gets a binary hunk, which needs no memory.
const MAX_TEXT_BYTES: u64 = 128 << 20;
pub const MAX_CHANGED_BYTES: u64 = 4 << 30;
const WRITING: &str = "write the patch";

/// The hash of a repository's object ids, which a patch's index lines must use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObjectFormat {
    #[default]
    Sha1,
    Sha256,
}

/// How to write a change to text that is not UTF-8.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherEncodings {
    /// As a binary hunk, so that the patch is always valid UTF-8.
    Binary,
    /// As lines of its own bytes, as git does, so that it can be read.
    Lines,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// Its contents, mode or kind changed.
    Modified,
    /// It is gone.
    Deleted,
}

/// One line of a diffstat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileChange {
    /// Relative to the project. Bytes that are not UTF-8 are replaced.
    pub path: String,
    /// What happened to it.
    pub status: ChangeKind,
    /// Lines added.
    pub added: u64,
    /// Lines removed.
    pub removed: u64,
    /// Whether it has a binary hunk. Unless it is text that is not UTF-8, it then has no lines.
    pub binary: bool,
}

/// Once `must_end` says so, large files soon get one hunk each.
pub fn write(
    objects: &Objects,
    changes: &[Change],
    format: ObjectFormat,
    other_encodings: OtherEncodings,
    must_end: &dyn Fn() -> bool,
    out: &mut impl Write,
) -> Result<Vec<FileChange>> {
    let mut total = 0;
    for entry in changes
        .iter()
        .flat_map(|change| [change.old, change.new])
        .flatten()
    {
        total += objects.size(entry.id)?;
    }
    if total > MAX_CHANGED_BYTES {
        return Err(Error::PastLimit {
            what: "The size of the files in the patch".into(),
            limit: "4 GiB".into(),
        });
    }
    let mut writer = Writer {
        objects,
        format,
        other_encodings,
        patience: text::Patience::until(must_end),
        out,
    };
    changes.iter().map(|change| writer.change(change)).collect()
}

/// Writes the patch that is attested to the store.
pub fn store(
    objects: &Objects,
    changes: &[Change],
    format: ObjectFormat,
    must_end: &dyn Fn() -> bool,
) -> Result<(Id, Vec<FileChange>)> {
    let mut writer = std::io::BufWriter::with_capacity(64 << 10, objects.writer());
    let files = write(
        objects,
        changes,
        format,
        OtherEncodings::Binary,
        must_end,
        &mut writer,
    )?;
    let patch = writer
        .into_inner()
        .map_err(|error| error.into_error())
        .doing("write the patch")?
        .finish()?;
    objects.commit()?;
    Ok((patch, files))
}

struct Writer<'a, W> {
    objects: &'a Objects<'a>,
    format: ObjectFormat,
    other_encodings: OtherEncodings,
    patience: text::Patience<'a>,
    out: W,
}

/// One side of a change.
struct Side {
    /// In the repository's format; zeros for an absent file.
    object_id: String,
    /// `None` if it is binary.
    text: Option<Vec<u8>>,
}

impl<W: Write> Writer<'_, W> {
    fn change(&mut self, change: &Change) -> Result<FileChange> {
        let status = match (change.old, change.new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        let mut stat = FileChange {
            path: String::from_utf8_lossy(&change.path).into(),
            status,
            added: 0,
            removed: 0,
            binary: false,
        };
        // git writes a change between file and link as a deletion and a creation.
        if change
            .old
            .zip(change.new)
            .is_some_and(|(old, new)| old.is_link() != new.is_link())
        {
            self.section(&change.path, change.old, None, &mut stat)?;
            self.section(&change.path, None, change.new, &mut stat)?;
        } else {
            self.section(&change.path, change.old, change.new, &mut stat)?;
        }
        Ok(stat)
    }

    fn section(
        &mut self,
        path: &[u8],
        old: Option<Entry>,
        new: Option<Entry>,
        stat: &mut FileChange,
    ) -> Result<()> {
        let (modes, same_mode) = match (old, new) {
            (Some(old), Some(new)) if old.mode == new.mode => {
                (String::new(), format!(" {:o}", old.mode))
            }
            (Some(old), Some(new)) => (
                format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode),
                String::new(),
            ),
            (Some(old), None) => (format!("deleted file mode {:o}\n", old.mode), String::new()),
            (None, new) => (
                format!("new file mode {:o}\n", new.map_or(0, |new| new.mode)),
                String::new(),
            ),
        };
        write!(self.out, "{}\n{modes}", header(path)).doing(WRITING)?;
        if old.map(|old| old.id) == new.map(|new| new.id) {
            return Ok(());
        }
        let (before, after) = (self.side(old)?, self.side(new)?);
        writeln!(
            self.out,
            "index {}..{}{same_mode}",
            before.object_id, after.object_id
        )
        .doing(WRITING)?;
        let Some((before, after)) = before.text.zip(after.text) else {
            return self.binary_hunk(old, new, stat);
        };
        if before == after {
            return Ok(());
        }
        let is_utf8 = || str::from_utf8(&before).is_ok() && str::from_utf8(&after).is_ok();
        let (added, removed) = if self.other_encodings == OtherEncodings::Lines || is_utf8() {
            // The tab ends a name that has spaces.
            let name = |side: Option<Entry>, name: String| {
                side.map_or("/dev/null".into(), |_| {
                    format!("{name}{}", if name.contains(' ') { "\t" } else { "" })
                })
            };
            let (a, b) = (name(old, quoted("a/", path)), name(new, quoted("b/", path)));
            write!(self.out, "--- {a}\n+++ {b}\n").doing(WRITING)?;
            text::write_hunks(&before, &after, &mut self.patience, &mut self.out).doing(WRITING)?
        } else {
            self.binary_hunk(old, new, stat)?;
            text::write_hunks(&before, &after, &mut self.patience, &mut io::sink())
                .doing(WRITING)?
        };
        (stat.added, stat.removed) = (stat.added + added, stat.removed + removed);
        Ok(())
    }

    fn binary_hunk(
        &mut self,
        old: Option<Entry>,
        new: Option<Entry>,
        stat: &mut FileChange,
    ) -> Result<()> {
        stat.binary = true;
        writeln!(self.out, "GIT binary patch").doing(WRITING)?;
        [new, old]
            .into_iter()
            .try_for_each(|side| self.literal(side))
    }

    fn side(&self, entry: Option<Entry>) -> Result<Side> {
        let Some(entry) = entry else {
            return Ok(Side {
                object_id: "0".repeat(if self.format == ObjectFormat::Sha1 {
                    40
                } else {
                    64
                }),
                text: Some(Vec::new()),
            });
        };
        let mut blob = object::open_blob(self.objects, entry.id)?;
        let mut sha1 = Sha1::new_with_prefix(object::blob_header(blob.remaining()));
        let mut text = (blob.remaining() <= MAX_TEXT_BYTES).then(Vec::new);
        let mut buffer = vec![0; blob.remaining().min(256 << 10) as usize];
        while let count @ 1.. = blob.read(&mut buffer).doing(WRITING)? {
            let piece = &buffer[..count];
            sha1.update(piece);
            text = text.filter(|_| memchr::memchr(0, piece).is_none());
            if let Some(text) = &mut text {
                text.reserve_exact(blob.remaining() as usize + count);
                text.extend_from_slice(piece);
            }
        }
        let object_id = if self.format == ObjectFormat::Sha1 {
            const_hex::encode(sha1.finalize())
        } else {
            entry.id.to_string()
        };
        Ok(Side { object_id, text })
    }

    fn literal(&mut self, entry: Option<Entry>) -> Result<()> {
        let written = match entry
            .map(|entry| object::open_blob(self.objects, entry.id))
            .transpose()?
        {
            Some(blob) => binary::write_literal(blob.remaining(), blob, &mut self.out),
            None => binary::write_literal(0, io::empty(), &mut self.out),
        };
        written.doing(WRITING)
    }
}

/// The line that starts a path's part of a patch.
pub fn header(path: &[u8]) -> String {
    format!("diff --git {} {}", quoted("a/", path), quoted("b/", path))
}

/// A path as git writes it: in C quotes if it has anything but printable ASCII.
fn quoted(prefix: &str, path: &[u8]) -> String {
    let mut text = String::from(prefix);
    for &byte in path {
        match byte {
            b'"' | b'\\' => text.extend(['\\', char::from(byte)]),
            7..=13 => text.extend(['\\', char::from(b"abtnvfr"[usize::from(byte - 7)])]),
            b' '..=b'~' => text.push(byte.into()),
            _ => text += &format!("\\{byte:03o}"),
        }
    }
    if text.len() == prefix.len() + path.len() {
        text
    } else {
        format!("\"{text}\"")
    }
}

impl From<ObjectFormat> for gix_hash::Kind {
    fn from(format: ObjectFormat) -> Self {
        match format {
            ObjectFormat::Sha1 => Self::Sha1,
            ObjectFormat::Sha256 => Self::Sha256,
        }
    }
}
