//! What a local sandbox sees: the system, the sprite's own folders, and the view that it was given.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::paths::{PROJECT, WORK};
use run_agent_sprite::workspace::RESERVED;
use run_agent_sprite::{Command, Form, Shared};
use run_agent_store::tree::ignore;
use rustix::fs::OFlags;

use super::own_folders::OwnFolders;
use super::sandbox::limits::Limits;
use super::sandbox::plan::{Entry, Item, Network, Plan, Removable, Source, c_path, c_text};
use super::scratch::Scratch;
use super::system;

pub const HOME: &str = "/home/sprite";
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where servers from the system's packages put their sockets, or expect to find a folder.
const SERVER_FOLDERS: [&str; 5] = [
    "/run/lock",
    "/run/mysqld",
    "/run/postgresql",
    "/run/redis",
    "/var/log/postgresql",
];
const SMALL_TMPFS_BYTES: u64 = 512 << 20;

pub struct Layout<'a> {
    /// The sprite's files on the host.
    pub root: &'a Path,
    /// Whether they are the sandbox's whole `/`, with a lasting `/tmp`, as in a virtual machine.
    pub whole_root: bool,
    pub command: &'a Command,
    pub limits: &'a Limits,
}

impl Layout<'_> {
    pub fn plan(&self, scratch: &mut Scratch) -> Result<Plan> {
        let view = &self.command.view;
        let sprite = files::open_root(self.root).at("open", self.root)?;
        let own = OwnFolders::new(&sprite, view);
        let project =
            files::open_beneath(&sprite, &PROJECT.as_bytes()[1..], OFlags::DIRECTORY).ok();
        let own_path = view.project_root.as_deref();
        let own_path =
            own_path.filter(|path| project.is_some() && is_free(path) && own.has_room(path, true));
        let home = own.home().to_str().unwrap_or(HOME);

        let mut entries = system::entries(home)?;
        self.add_own_folders(&mut entries)?;
        let removable = project
            .map(|project| self.add_lent(&project, own_path, scratch, &mut entries))
            .transpose()?
            .unwrap_or_default();
        let git_variable = self.ignore_lent_files(&mut entries)?;
        self.add_shared(&own, own_path, scratch, &mut entries)?;
        entries.push(Entry::folder("/proc", Source::Proc)?);

        let defaults = [
            ("PATH", SYSTEM_PATH),
            ("HOME", home),
            ("USER", "sprite"),
            ("LOGNAME", "sprite"),
            ("LANG", "C.UTF-8"),
            ("TERM", "dumb"),
        ];
        let env: BTreeMap<&str, &str> = defaults
            .into_iter()
            .chain(git_variable)
            .chain(
                self.command
                    .env
                    .iter()
                    .map(|(name, value)| (&**name, &**value)),
            )
            .collect();
        let program = self.command.argv.first().map_or_default(String::as_str);
        let folders = if program.contains('/') {
            ""
        } else {
            env["PATH"]
        };
        let fallbacks = SYSTEM_PATH.split(':').filter(|_| !folders.is_empty());
        Ok(Plan {
            root: self.whole_root.then(|| c_path(self.root)).transpose()?,
            entries,
            removable,
            programs: folders
                .split(':')
                .chain(fallbacks)
                .map(|folder| c_path(Path::new(folder).join(program)))
                .collect::<Result<_>>()?,
            argv: self
                .command
                .argv
                .iter()
                .map(|argument| c_text(argument.as_str()))
                .collect::<Result<_>>()?,
            env: env
                .iter()
                .map(|(name, value)| c_text(format!("{name}={value}")))
                .collect::<Result<_>>()?,
            dir: c_path(self.start_dir(own_path.is_some()))?,
            max_processes: self.limits.processes,
            pid_max: self.limits.pid_max.clone(),
            cgroup: self.limits.cgroup_procs().doing("join a cgroup")?,
            network: Network::Own,
            terminal: None,
        })
    }

    /// An earlier turn in the sprite may have put something in the way of the project's own path.
    fn start_dir(&self, has_own_path: bool) -> PathBuf {
        let dir = Path::new(&self.command.dir);
        let in_project = self
            .command
            .view
            .project_root
            .as_ref()
            .and_then(|root| dir.strip_prefix(root).ok());
        match in_project {
            Some(relative) if !has_own_path && !dir.starts_with(PROJECT) => {
                Path::new(PROJECT).join(relative)
            }
            _ => dir.into(),
        }
    }

    fn add_own_folders(&self, entries: &mut Vec<Entry>) -> Result<()> {
        entries.push(Entry::folder(
            "/dev/shm",
            Source::tmpfs(self.limits.tmp_bytes.min(SMALL_TMPFS_BYTES), c"1777")?,
        )?);
        if self.whole_root {
            return Ok(());
        }
        entries.push(Entry::folder(
            "/tmp",
            Source::tmpfs(self.limits.tmp_bytes, c"1777")?,
        )?);
        entries.push(Entry::new("/var/tmp", Item::Link(c"/tmp".into()))?);
        entries.push(Entry::folder(
            "/run",
            Source::tmpfs(self.limits.tmp_bytes.min(SMALL_TMPFS_BYTES), c"755")?,
        )?);
        entries.push(Entry::new("/var/run", Item::Link(c"/run".into()))?);
        for folder in SERVER_FOLDERS {
            entries.push(Entry::new(folder, Item::Folder)?);
        }
        // Both are mount points inside, so no command can have put a link in their place.
        for folder in [WORK, HOME] {
            entries.push(Entry::folder(folder, self.own_folder(folder)?)?);
        }
        Ok(())
    }

    fn own_folder(&self, folder: &str) -> Result<Source> {
        Ok(Source::Bind {
            path: c_path(self.root.join(&folder[1..]))?,
            writable: !self.command.view.read_only,
        })
    }

    /// Returns the folders that can be removed.
    fn add_lent(
        &self,
        project: &OwnedFd,
        own_path: Option<&Path>,
        scratch: &mut Scratch,
        entries: &mut Vec<Entry>,
    ) -> Result<Vec<Removable>> {
        let mut removable = Vec::new();
        for lent in &self.command.view.lent {
            if !lent.source.is_dir() {
                scratch.lend_file(project, lent)?;
                continue;
            }
            let (relative, target) = (
                lent.target.as_os_str().as_bytes(),
                Path::new(PROJECT).join(&lent.target),
            );
            // Only where no link leads to it, so that it cannot be moved.
            let Ok(place) = files::make_dirs(project, relative) else {
                continue;
            };
            if lent.form == Form::ReadOnly {
                entries.push(Entry::folder(
                    target,
                    Source::Bind {
                        path: c_path(&lent.source)?,
                        writable: false,
                    },
                )?);
            } else if files::list(place.as_fd()).is_ok_and(|names| names.is_empty()) {
                // A sprite that has filled the folder itself keeps what it has.
                let paths = [target.clone()]
                    .into_iter()
                    .chain(own_path.map(|path| path.join(&lent.target)));
                let name = files::split(relative).1.into();
                removable.push(Removable {
                    name,
                    paths: paths.map(c_path).collect::<Result<_>>()?,
                });
                entries.push(Entry::folder(target, scratch.overlay(lent)?)?);
            }
        }
        Ok(removable)
    }

    /// Has git ignore the lent files, or `git add -A` would commit a secret that was only lent.
    /// Returns the variable that this takes, if any is lent.
    fn ignore_lent_files(&self, entries: &mut Vec<Entry>) -> Result<Option<(&str, &str)>> {
        let files = self
            .command
            .view
            .lent
            .iter()
            .filter(|lent| !lent.source.is_dir());
        let rules: String = files
            .map(|lent| ignore::exactly(&lent.target.to_string_lossy()))
            .collect();
        if rules.is_empty() {
            return Ok(None);
        }
        entries.push(Entry::new("/etc/lent/files", Item::File(rules.into()))?);
        entries.push(Entry::new(
            "/etc/lent/gitconfig",
            Item::File("[core]\nexcludesFile = /etc/lent/files\n".into()),
        )?);
        Ok(Some(("GIT_CONFIG_SYSTEM", "/etc/lent/gitconfig")))
    }

    fn add_shared(
        &self,
        own: &OwnFolders,
        own_path: Option<&Path>,
        scratch: &mut Scratch,
        entries: &mut Vec<Entry>,
    ) -> Result<()> {
        let view = &self.command.view;
        // Each is a mount, and then those that hide parts of it.
        let mut groups: Vec<Vec<Entry>> = Vec::new();
        for (path, folder) in &own.second_names {
            groups.push(vec![Entry::folder(path, self.own_folder(folder)?)?]);
        }
        if let Some(path) = own_path {
            groups.push(vec![Entry::folder(path, Source::Inside(c_path(PROJECT)?))?]);
        }
        let can_overlay = !view.read_only && scratch.can_overlay();
        for shared in &view.shared {
            let is_dir = shared.form == Form::Empty || shared.source.is_dir();
            let has_room = match shared.form {
                Form::Text(_) | Form::Link(_) => own.can_write(&shared.target),
                _ => own.has_room(&shared.target, is_dir),
            };
            if has_room {
                groups.push(entries_for(shared, is_dir, can_overlay, scratch)?);
            }
        }
        groups.retain(|group| !group.is_empty());
        groups.sort_by_key(|group| group[0].parents.len());
        entries.extend(groups.into_iter().flatten());
        Ok(())
    }
}

/// Whether a folder of the host can be mounted at its own path without covering the sandbox's own.
pub fn is_free(path: &Path) -> bool {
    let covers = [
        PROJECT, HOME, "/tmp", "/run", "/etc", "/var/tmp", "/var/run",
    ]
    .iter()
    .any(|ours| Path::new(ours).starts_with(path));
    !covers && !RESERVED.iter().any(|ours| path.starts_with(ours))
}

fn entries_for(
    shared: &Shared,
    is_dir: bool,
    can_overlay: bool,
    scratch: &mut Scratch,
) -> Result<Vec<Entry>> {
    let bind = |path: &Path, target: &Path, is_dir: bool, writable| {
        let source = Source::Bind {
            path: c_path(path)?,
            writable,
        };
        Entry::new(
            target,
            Item::Mount {
                source,
                is_file: !is_dir,
                tree: None,
            },
        )
    };
    let mut entries = match &shared.form {
        Form::CopyOnWrite if can_overlay && is_dir => {
            return Ok(vec![Entry::folder(
                &shared.target,
                scratch.overlay(shared)?,
            )?]);
        }
        Form::System => Vec::new(),
        Form::ReadOnly | Form::CopyOnWrite => {
            vec![bind(&shared.source, &shared.target, is_dir, false)?]
        }
        Form::Empty => vec![bind(&scratch.folder("empty")?, &shared.target, true, true)?],
        Form::Text(text) => vec![Entry::new(&shared.target, Item::File(text.clone().into()))?],
        Form::Link(destination) => vec![Entry::new(
            &shared.target,
            Item::Link(c_path(destination)?),
        )?],
    };
    for hidden in &shared.hidden {
        let is_dir = shared.source.join(&hidden.path).is_dir();
        let text = hidden.stand_in.as_deref().unwrap_or_default();
        let cover = if is_dir {
            scratch.folder("empty")
        } else {
            scratch.file(text)
        }?;
        entries.push(bind(
            &cover,
            &shared.target.join(&hidden.path),
            is_dir,
            false,
        )?);
    }
    Ok(entries)
}
