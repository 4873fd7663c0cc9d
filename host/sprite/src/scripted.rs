//! Projects and exact file reads on any backend that runs commands, by scripts in the sprite. The
//! number of round trips does not depend on the number of files.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files::as_path;
use run_agent_base::id::{Hashing, Id};
use run_agent_base::paths::PROJECT;
use run_agent_base::{files, id};
use run_agent_project::Seed;
use run_agent_store::tree::object::Sink;
use run_agent_store::tree::select::{Selection, Snapshot};
use run_agent_store::tree::{
    DIRECTORY, LINK, MAX_DEPTH, MAX_ENTRIES, Node, REGULAR, Stamp, TOO_DEEP, Unhashed, cache,
    object, select,
};
use run_agent_store::{Objects, Store};

use super::job::Job;
use super::workspace::{INSPECTION_TIME, MAX_INSPECTION_BYTES, Workspace};
use super::{Backend, BackendError, BackendResult, Command, Contents};

/// Prints each path's kind, permissions, size, ctime and inode. The pause lets the clock tick, so
/// that any later change gives another ctime. Of a git repository, the small files are enough to
/// tell whether it has been written.
const LIST: &str = r"
: >list
if [ -d /work/project ] && [ ! -L /work/project ]; then
  chmod u+rx /work/project
  find /work/project -mindepth 1 -maxdepth $depth \( -path '*/.git/objects' -o -path '*/.git/lfs' -o -path '*/.git/run-agent' \) -prune -o \
    \( -type d ! -perm -500 -exec chmod u+rx {} \; -o -type f ! -perm -400 -exec chmod u+r {} \; -o -true \) \
    -printf '%y %m %s %C@ %i %P\0' >list
fi
sleep 0.02
gzip -1 <list";
/// Gives each repository's index the stat data of its files. A sprite need not have git.
const REFRESH: &str = "xargs -0 -I {} git -C {} update-index -q --unmerged --refresh \
                       <repositories >/dev/null 2>&1 || true";
const LONGEST_LISTED_BYTES: u64 = 64 << 10;
const FIFO: u32 = 0o010_000;
const UNPACKING: &str = "read the files that the sprite sent";

pub struct Scripted {
    pub backend: Arc<dyn Backend>,
    pub store: Arc<Store>,
}

impl Scripted {
    fn job<'a>(&'a self, sprite: &'a str) -> Job<'a> {
        Job::new(&*self.backend, sprite)
    }

    fn cache(&self, sprite: &str) -> PathBuf {
        self.store.path(format!(
            "cache/remote-{}",
            Id::of(format!("{} {sprite}", self.backend.capabilities().scope)).short()
        ))
    }

    fn fetch(&self, sprite: &str, objects: &Objects, unhashed: Vec<Unhashed>) -> Result<()> {
        let paths: Vec<u8> = unhashed
            .iter()
            .flat_map(|(path, _)| path.iter().chain(&[0]))
            .copied()
            .collect();
        // Headers, padding and long names, at their most.
        let most_bytes: u64 = unhashed
            .iter()
            .map(|(path, node)| node.stamp.size + path.len() as u64 + 8192)
            .sum();
        let mut wanted: HashMap<Vec<u8>, &mut Node> = unhashed.into_iter().collect();
        let script = format!(
            "tar -C {PROJECT} --format=gnu --no-recursion --hard-dereference --null \
             --verbatim-files-from -T \"$PWD/paths\" -I 'gzip -1' -cf -"
        );
        let job = self.job(sprite);
        let packed = job
            .run(&script, vec![("paths", Contents::Bytes(paths))])
            .map_err(Error::sprite("collect from", sprite))?;

        let mut archive = tar::Archive::new(GzDecoder::new(packed).take(most_bytes));
        for entry in archive.entries().doing(UNPACKING)? {
            let entry = entry.doing(UNPACKING)?;
            let Some(node) = wanted.remove(&*entry.path_bytes()) else {
                break;
            };
            node.id = Some(
                match (
                    node.kind(),
                    entry.header().entry_type(),
                    entry.link_name_bytes(),
                ) {
                    (LINK, tar::EntryType::Symlink, Some(target)) => {
                        Sink::Store(objects).put_bytes(&target)?
                    }
                    (REGULAR, tar::EntryType::Regular, _) if entry.size() == node.stamp.size => {
                        Sink::Store(objects).put_blob(entry, node.stamp.size)?
                    }
                    _ => return Err(changed_meanwhile()),
                },
            );
        }
        if wanted.is_empty() {
            Ok(())
        } else {
            Err(changed_meanwhile())
        }
    }
}

fn changed_meanwhile() -> Error {
    Error::Io {
        action: UNPACKING.into(),
        source: std::io::Error::other("they changed while they were collected"),
    }
}

fn list_script() -> String {
    format!("depth={}{LIST}", MAX_DEPTH + 1)
}

impl Workspace for Scripted {
    fn create(&self, name: &str, image: Option<&str>, seed: Seed) -> BackendResult<()> {
        let objects = self.store.objects();
        let mut uploaded = seed.files;
        object::load_all(&objects, &mut uploaded)?;
        let archive = tempfile::NamedTempFile::new_in(self.store.path("cache"))?;
        let (created, packed) = std::thread::scope(|scope| {
            let created = scope.spawn(|| self.backend.create(name, image));
            let packed = pack(&objects, &uploaded, archive.as_file());
            (run_agent_base::join(created), packed)
        });
        created?;
        packed?;
        let script = format!(
            "mkdir -p {PROJECT}\ntar -C {PROJECT} --touch --no-same-owner -xpzf \
             project.tar.gz\n{REFRESH}\n{}",
            list_script()
        );
        let repositories = seed
            .repositories
            .iter()
            .flat_map(|(path, _)| [PROJECT.as_bytes(), b"/", path, b"\0"].concat());
        let inputs = vec![
            ("project.tar.gz", Contents::HostFile(archive.path().into())),
            ("repositories", Contents::Bytes(repositories.collect())),
        ];
        let job = self.job(name);
        let mut tree = parse_listing(GzDecoder::new(job.run(&script, inputs)?))?;
        carry_ids(&uploaded, &mut tree, &|_, _| true);
        // Without the cache, the first snapshot only fetches more.
        let _ = cache::save(&self.cache(name), b"", &tree);
        Ok(())
    }

    fn snapshot(&self, sprite: &str, selection: Selection) -> BackendResult<Snapshot> {
        let mut tree = parse_listing(GzDecoder::new(
            self.job(sprite).run(&list_script(), Vec::new())?,
        ))?;
        if let Some((_, known)) = cache::load(&self.cache(sprite)) {
            carry_ids(&known, &mut tree, &|old, new| old.stamp == new.stamp);
        }
        let objects = self.store.objects();
        let snapshot = select::snapshot(&objects, &mut tree, selection, |unhashed| {
            self.fetch(sprite, &objects, unhashed)
        })?;
        let _ = cache::save(&self.cache(sprite), b"", &tree);
        Ok(snapshot)
    }

    fn inspect(
        &self,
        sprite: &str,
        script: &str,
        _: &dyn Fn(&mut Command),
    ) -> BackendResult<Vec<u8>> {
        let (job, line) = (
            self.job(sprite),
            format!("timeout {} sh inspection", INSPECTION_TIME.as_secs()),
        );
        let output = job.run(&line, vec![("inspection", Contents::Bytes(script.into()))])?;
        Ok(files::read_at_most(output, MAX_INSPECTION_BYTES)?)
    }

    fn resolve(&self, sprite: &str, path: &str) -> BackendResult<String> {
        let job = self.job(sprite);
        let resolved = job.run(
            "xargs -0 realpath -qez -- <path || true",
            vec![("path", Contents::Bytes(path.into()))],
        )?;
        let resolved = String::from_utf8(files::read_at_most(resolved, LONGEST_LISTED_BYTES)?).ok();
        resolved
            .and_then(|text| Some(text.strip_suffix('\0')?.into()))
            .ok_or(BackendError::NoSuchFile)
    }

    fn open_resolved(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>> {
        // The descriptor says what was really opened. The agent could swap the copy, so its hash
        // comes another way: on the script's own stream.
        const SCRIPT: &str = r#"
path=$(cat path; echo .) && path=${path%.}
[ -f "$path" ] && exec 3<"$path" && [ -f /dev/fd/3 ] && [ "$(readlink /dev/fd/3; echo .)" = "$path
." ] || { echo not-a-file; exit; }
rm -f copy && set -C && exec 4>copy
tee /dev/fd/4 <&3 | sha256sum"#;
        let job = self.job(sprite);
        let said = job.run_for_stream(
            SCRIPT,
            vec![("path", Contents::Bytes(path.into()))],
            |said| said.ends_with(b"  -\n") && said.len() == 68 || said == b"not-a-file\n",
        )?;
        let expected: Id = String::from_utf8_lossy(&said)
            .get(..64)
            .and_then(|hex| hex.parse().ok())
            .ok_or(BackendError::NotAFile)?;
        let mut copy = Hashing::new(tempfile::tempfile_in(self.store.path("cache"))?);
        id::copy(
            &mut job.read("copy")?.take(super::workspace::MAX_FILE_BYTES),
            &mut copy,
        )?;
        if copy.id() != expected {
            return Err(BackendError::NotAFile);
        }
        copy.inner.rewind()?;
        Ok(Box::new(copy.inner))
    }

    fn forget(&self, sprite: &str) {
        let _ = std::fs::remove_file(self.cache(sprite));
    }
}

fn pack(objects: &Objects, tree: &Node, file: &std::fs::File) -> Result<()> {
    const PACKING: &str = "pack the project";
    let mut entries = Vec::new();
    tree.visit(b"", &mut |path, node| {
        entries.push((path.to_vec(), node.mode, node.kind(), node.id));
        true
    });
    let mut archive = tar::Builder::new(BufWriter::new(GzEncoder::new(file, Compression::fast())));
    for (path, mode, kind, id) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_mode(mode & 0o777);
        header.set_size(0);
        let appended = match (kind, id) {
            (REGULAR, Some(id)) => {
                let blob = object::open_blob(objects, id)?;
                header.set_size(blob.remaining());
                archive.append_data(&mut header, as_path(&path), blob)
            }
            (LINK, Some(id)) => {
                let target = object::read_blob(objects, id)?;
                header.set_entry_type(tar::EntryType::Symlink);
                // The builder would tidy a short target, and `a//b` must stay as it is.
                match header.set_link_name_literal(&target) {
                    Ok(()) => archive.append_data(&mut header, as_path(&path), std::io::empty()),
                    Err(_) => archive.append_link(&mut header, as_path(&path), as_path(&target)),
                }
            }
            _ => {
                header.set_entry_type(tar::EntryType::Directory);
                archive.append_data(&mut header, as_path(&path), std::io::empty())
            }
        };
        appended.doing(PACKING)?;
    }
    let mut compressed = archive.into_inner().doing(PACKING)?;
    compressed
        .flush()
        .and_then(|()| compressed.get_mut().try_finish())
        .doing(PACKING)
}

pub fn parse_listing(listing: impl Read) -> BackendResult<Node> {
    let senseless = || {
        BackendError::failed("the sprite's list of its files makes no sense, or is past a limit")
    };
    let (mut listing, mut entries, mut line) = (BufReader::new(listing), Vec::new(), Vec::new());
    while listing
        .by_ref()
        .take(LONGEST_LISTED_BYTES)
        .read_until(0, &mut line)?
        > 0
    {
        entries.push(
            parse_entry(&line)
                .filter(|_| entries.len() < MAX_ENTRIES)
                .ok_or_else(senseless)?,
        );
        line.clear();
    }
    Node::from_paths(entries).ok_or_else(senseless)
}

fn parse_entry(line: &[u8]) -> Option<(Vec<u8>, Node)> {
    let mut fields = line.strip_suffix(&[0])?.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (kind, permissions, size) = (
        text()?,
        u32::from_str_radix(text()?, 8).ok()? & 0o1777,
        text()?.parse().ok()?,
    );
    let ((seconds, fraction), inode) = (text()?.split_once('.')?, text()?.parse().ok()?);
    let ctime = seconds
        .parse::<i64>()
        .ok()?
        .checked_mul(1_000_000_000)?
        .checked_add(fraction.get(..9)?.parse().ok()?)?;
    let path = fields.next()?;
    let mode = match kind {
        "f" => REGULAR | permissions,
        "d" if memchr::memchr_iter(b'/', path).count() >= MAX_DEPTH => TOO_DEEP,
        "d" => DIRECTORY | permissions,
        "l" => LINK,
        _ => FIFO,
    };
    Some((
        path.into(),
        Node {
            mode,
            stamp: Stamp {
                ctime,
                mtime: 0,
                inode,
                size,
            },
            ..Node::default()
        },
    ))
}

/// Gives the files in `new` the ids of those in `old` that are the same.
fn carry_ids(old: &Node, new: &mut Node, is_same: &impl Fn(&Node, &Node) -> bool) {
    for child in &mut new.children {
        match old
            .child(&child.name)
            .filter(|known| known.kind() == child.kind())
        {
            Some(known) if child.is_dir() => carry_ids(known, child, is_same),
            Some(known) if is_same(known, child) => child.id = known.id,
            _ => {}
        }
    }
}
