//! What a local sandbox sees: the system, the sprite's own folders, and the view that it was given.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::sandbox::USER_ID;
use super::sandbox::limits::Limits;
use super::sandbox::plan::{Entry, Item, Plan, Source, c_path, c_text};
use crate::backend::workspace::{PROJECT, WORK};
use crate::backend::{Access, Command};
use crate::error::{Doing, Result};
use crate::files;

pub const HOME: &str = "/home/sprite";
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const SYSTEM_FOLDERS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// All of `/etc` that is shown. The rest may hold secrets, even where all can read it.
const ETC: [&str; 19] = [
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "debian_version",
    "fonts",
    "ld.so.cache",
    "localtime",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
];
const ETC_PREFIXES: [&str; 5] = ["java", "php", "python3", "chromium", "texmf"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const SMALL_TMPFS_BYTES: u64 = 512 << 20;

pub struct Layout<'a> {
    /// The sprite's files on the host.
    pub root: &'a Path,
    /// Whether they are the sandbox's whole `/`, with a lasting `/tmp`, as in a virtual machine.
    pub whole_root: bool,
    /// Where writes to lent folders go. It is made only if needed.
    pub scratch: &'a Path,
    pub command: &'a Command,
    pub limits: &'a Limits,
}

impl Layout<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let mut entries = system()?;
        self.add_own_folders(&mut entries)?;
        self.add_view(&mut entries)?;
        entries.push(Entry::folder("/proc", Source::Proc)?);

        let defaults = [
            ("PATH", SYSTEM_PATH),
            ("HOME", HOME),
            ("USER", "sprite"),
            ("LOGNAME", "sprite"),
            ("LANG", "C.UTF-8"),
            ("TERM", "dumb"),
        ];
        let env: BTreeMap<&str, &str> =
            defaults.into_iter().chain(self.command.env.iter().map(|(name, value)| (&**name, &**value))).collect();
        let program = self.command.argv.first().map_or_default(String::as_str);
        let folders = if program.contains('/') { "" } else { env["PATH"] };
        let fallbacks = SYSTEM_PATH.split(':').filter(|_| !folders.is_empty());
        Ok(Plan {
            root: self.whole_root.then(|| c_path(self.root)).transpose()?,
            entries,
            programs: folders
                .split(':')
                .chain(fallbacks)
                .map(|folder| c_path(Path::new(folder).join(program)))
                .collect::<Result<_>>()?,
            argv: self.command.argv.iter().map(|argument| c_text(argument.as_str())).collect::<Result<_>>()?,
            env: env.iter().map(|(name, value)| c_text(format!("{name}={value}"))).collect::<Result<_>>()?,
            dir: c_path(&self.command.dir)?,
            max_processes: self.limits.processes,
            pid_max: self.limits.pid_max.clone(),
            cgroup: self.limits.cgroup_procs().doing("join a cgroup")?,
        })
    }

    fn add_own_folders(&self, entries: &mut Vec<Entry>) -> Result<()> {
        entries.push(Entry::folder("/dev/shm", Source::tmpfs(self.limits.tmp_bytes.min(SMALL_TMPFS_BYTES), c"1777")?)?);
        if self.whole_root {
            return Ok(());
        }
        entries.push(Entry::folder("/tmp", Source::tmpfs(self.limits.tmp_bytes, c"1777")?)?);
        entries.push(Entry::new("/var/tmp", Item::Link(c"/tmp".into()))?);
        // Both are mount points inside, so no command can have put a link in their place.
        for folder in [WORK, HOME] {
            entries.push(Entry::folder(
                folder,
                Source::Bind { path: c_path(self.root.join(&folder[1..]))?, writable: !self.command.view.read_only },
            )?);
        }
        Ok(())
    }

    fn add_view(&self, entries: &mut Vec<Entry>) -> Result<()> {
        let view = &self.command.view;
        let mut overlays = 0;
        let mut overlay = |lower: &Path| {
            overlays += 1;
            let [upper, work] = ["upper", "work"].map(|name| self.scratch.join(format!("{name}-{overlays}")));
            [&upper, &work].into_iter().try_for_each(|folder| std::fs::create_dir_all(folder).at("make", folder))?;
            Source::overlay(lower, &upper, &work)
        };
        let mut placed = Vec::new();
        if let Some(project) = &view.project_root {
            let copy = files::open_root(self.root).at("open", self.root)?;
            // Only over an empty folder, reached with no link: a lent folder must not hide or move.
            let open = |path: &str| files::open_beneath(&copy, &path.as_bytes()[1..], OFlags::DIRECTORY);
            for lent in &view.lent {
                let (lower, target) = (project.join(lent), format!("{PROJECT}/{lent}"));
                let vacant =
                    open(&target).and_then(|folder| files::list(folder.as_fd())).is_ok_and(|names| names.is_empty());
                if vacant && lower.canonicalize().is_ok_and(|resolved| resolved == lower) {
                    entries.push(Entry::folder(target, overlay(&lower)?)?);
                }
            }
            // Virtualenvs hold absolute paths.
            let hides_ours = [PROJECT, HOME, "/tmp"].iter().any(|ours| Path::new(ours).starts_with(project))
                || project.starts_with(PROJECT);
            if open(PROJECT).is_ok() && !hides_ours {
                placed.push(Entry::folder(project, Source::Inside(c_path(PROJECT)?))?);
            }
        }
        for mount in &view.mounts {
            let source = match mount.access {
                Access::ReadOnly => Source::Bind { path: c_path(&mount.source)?, writable: false },
                Access::CopyOnWrite => overlay(&mount.source)?,
                Access::Hidden => Source::Device(c"/dev/null".into()),
                Access::Empty => Source::tmpfs(SMALL_TMPFS_BYTES, c"755")?,
            };
            placed
                .push(Entry::new(&mount.target, Item::Mount { source, is_file: mount.source.is_file(), tree: None })?);
        }
        for (path, contents) in &view.files {
            placed.push(Entry::new(path, Item::File(contents.clone()))?);
        }
        placed.sort_by_key(|entry| entry.parents.len());
        entries.append(&mut placed);
        Ok(())
    }
}

fn system() -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for folder in SYSTEM_FOLDERS.map(Path::new) {
        match folder.read_link() {
            Ok(destination) => entries.push(Entry::new(folder, Item::Link(c_path(destination)?))?),
            Err(_) if folder.is_dir() => entries.push(Entry::folder(folder, Source::System(c_path(folder)?))?),
            Err(_) => {}
        }
    }
    let by_prefix = |path: &PathBuf| {
        ETC_PREFIXES
            .iter()
            .any(|prefix| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes())))
    };
    for path in ETC
        .iter()
        .map(|name| Path::new("/etc").join(name))
        .chain(files::entries(Path::new("/etc")).into_iter().filter(by_prefix))
    {
        if let Ok(metadata) = path.metadata() {
            let source = Source::Bind { path: c_path(&path)?, writable: false };
            entries.push(Entry::new(&path, Item::Mount { source, is_file: !metadata.is_dir(), tree: None })?);
        }
    }
    for (name, text) in [
        ("passwd", format!("sprite:x:{USER_ID}:{USER_ID}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")),
        ("group", format!("sprite:x:{USER_ID}:\nnogroup:x:65534:\n")),
        ("hosts", "127.0.0.1 localhost sprite\n::1 localhost\n".into()),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
    ] {
        entries.push(Entry::new(format!("/etc/{name}"), Item::File(text.into()))?);
    }
    for path in DEVICES.map(|name| format!("/dev/{name}")).into_iter().filter(|path| Path::new(path).exists()) {
        entries.push(Entry::new(
            &path,
            Item::Mount { source: Source::Device(c_path(&path)?), is_file: true, tree: None },
        )?);
    }
    for (name, destination) in DEVICE_LINKS {
        entries.push(Entry::new(format!("/dev/{name}"), Item::Link(c_text(destination)?))?);
    }
    entries.push(Entry::folder("/dev/pts", Source::Terminals)?);
    Ok(entries)
}
