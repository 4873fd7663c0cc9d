//! Packing some of the user's objects into the store.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_store::tree::REGULAR;
use run_agent_store::tree::object::Sink;
use run_agent_store::{Objects, Store};

use crate::git::{Git, Repository};

/// The names of a pack and its index in `objects/pack`, with their blobs.
pub type PackFiles = Vec<(String, Id)>;

pub struct Packer<'a> {
    pub repository: &'a Repository,
    objects: &'a Objects<'a>,
    scratch: tempfile::TempDir,
    /// A list of commits whose parents are to be left out, in place of the repository's own.
    shallow_file: Option<PathBuf>,
}

/// The revisions for what `wanted` reach and `known` do not, a line each.
pub fn range(wanted: &[impl AsRef<str>], known: &[String]) -> String {
    let wanted = wanted.iter().map(|id| format!("{}\n", id.as_ref()));
    wanted
        .chain(known.iter().map(|id| format!("^{id}\n")))
        .collect()
}

impl<'a> Packer<'a> {
    pub fn new(
        store: &Store,
        objects: &'a Objects<'a>,
        repository: &'a Repository,
    ) -> Result<Self> {
        let scratch = tempfile::tempdir_in(store.path("cache")).doing("make a temporary folder")?;
        Ok(Self {
            repository,
            objects,
            scratch,
            shallow_file: None,
        })
    }

    /// From now on git sees the history as ending at these commits, a line each. With none, it sees
    /// all that there is.
    pub fn cut_at(&mut self, shallow: &str) -> Result<()> {
        let path = self.scratch.path().join("shallow");
        std::fs::write(&path, shallow).at("write", &path)?;
        self.shallow_file = (!shallow.is_empty()).then_some(path);
        Ok(())
    }

    pub fn git(&self, args: &[&str]) -> Git {
        let mut git = self.repository.git(args);
        git.command.envs(
            self.shallow_file
                .iter()
                .map(|path| ("GIT_SHALLOW_FILE", path)),
        );
        git
    }

    /// `git rev-list`, over the revisions in `range`.
    pub fn list(&self, options: &[&str], range: &str) -> Result<String> {
        let listed = self
            .git(&[&["rev-list"], options, &["--stdin"]].concat())
            .output_for(range.as_bytes())?;
        Ok(listed.trim().to_str_lossy().into())
    }

    /// Packs what the revisions reach, less what a partial clone has not fetched.
    pub fn pack(&self, range: &str) -> Result<PackFiles> {
        // `pack-objects` could walk the history itself, but not past a missing tree.
        let ids = self.list(
            &[
                "--objects",
                "--no-object-names",
                "--missing=allow-any",
                "--ignore-missing",
            ],
            range,
        )?;
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        // git writes a pack in its object folder first, so it is given one that is not the user's.
        let own_objects = self.scratch.path().join("objects");
        let packs = own_objects.join("pack");
        files::make_private_dir(&packs).at("make", &packs)?;
        let mut git = self.git(&[
            "pack-objects",
            "--quiet",
            "--window=0",
            "--compression=1",
            "--delta-base-offset",
        ]);
        git.command
            .arg(packs.join("pack"))
            .env("GIT_OBJECT_DIRECTORY", &own_objects);
        git.command.env(
            "GIT_ALTERNATE_OBJECT_DIRECTORIES",
            quoted(&self.repository.common_dir.join("objects")),
        );
        let hashes = git.output_for(format!("{ids}\n").as_bytes())?;

        let folder = files::open_root(&packs).at("open", &packs)?;
        let mut stored = Vec::new();
        for hash in hashes.to_str_lossy().lines() {
            for name in ["pack", "idx"].map(|extension| format!("pack-{hash}.{extension}")) {
                let id =
                    Sink::Store(self.objects).put_path(folder.as_fd(), name.as_bytes(), REGULAR)?;
                stored.push((name, id));
            }
        }
        Ok(stored)
    }
}

/// As one entry of a list that colons separate.
fn quoted(path: &Path) -> String {
    format!(
        "\"{}\"",
        path.to_string_lossy()
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
    )
}
