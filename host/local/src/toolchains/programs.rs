//! The programs on PATH. A folder gives its executables. A link gives its target, and the
//! installation around that only if it is one: lying near a program is never enough.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use run_agent_base::files;
use run_agent_project::secrets;
use run_agent_sprite::Form;

use super::{Finder, links, logins};
use crate::layout::SYSTEM_PATH;

/// Each holds packages alone, which need one another.
const PACKAGE_ROOTS: [&str; 4] = [
    "/nix/store",
    "/gnu/store",
    "/home/linuxbrew/.linuxbrew",
    "/snap",
];
/// A folder with one of these in it is an installation: conda's, a JDK of two layouts, Go's, Rust's
/// or Maven's.
const MARKERS: [&str; 6] = [
    "conda-meta/history",
    "lib/jrt-fs.jar",
    "jre/lib/rt.jar",
    "src/runtime/proc.go",
    "lib/rustlib",
    "bin/m2.conf",
];
/// What else a program in `PREFIX/bin` may need, if the prefix has a library folder and is no
/// checkout.
const PREFIX_PARTS: [&str; 6] = ["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];
/// Installers give each program a folder of its own in these, at least this deep.
const SOFTWARE_FOLDERS: [(&str, usize); 3] = [("/opt", 1), (".local/opt", 1), (".local/share", 2)];
/// The distribution's own, whose thousands of links stay in the system.
const PACKAGED: [&str; 2] = ["/usr/bin", "/usr/sbin"];
/// A folder with more is some other system's, as `System32` is under WSL.
const MOST_ENTRIES: usize = 1000;
/// Each is a mount.
const MOST_SINGLE_PROGRAMS: usize = 300;

impl Finder<'_> {
    pub(super) fn programs(&mut self) {
        let mut kept = Vec::new();
        for folder in self.wanted.environment.program_folders() {
            if !kept.contains(&folder) && self.show_path_folder(&folder).is_some() {
                kept.push(folder);
            }
        }
        let path = std::env::join_paths(kept)
            .ok()
            .filter(|path| !path.is_empty());
        self.set(
            "PATH",
            Path::new(path.as_deref().unwrap_or(SYSTEM_PATH.as_ref())),
        );
        for program in self.wanted.programs {
            self.show_program(program);
        }
        for lent in self.wanted.lent {
            self.show_base_python(&lent.source);
        }
    }

    /// `None` if there is no such folder.
    fn show_path_folder(&mut self, spelled: &Path) -> Option<()> {
        let (folder, links) = links::follow(spelled).filter(|(folder, _)| folder.is_dir())?;
        self.add_links(links, "on the way to a folder on PATH");
        // The project's own folders are there as the project has them.
        if PACKAGED
            .iter()
            .any(|packaged| folder == Path::new(packaged))
            || !(self.wanted.admit)(&folder)
        {
            return Some(());
        }
        self.show_installation(&folder, "the installation of a folder on PATH");
        let entries: Vec<_> = std::fs::read_dir(&folder).ok()?.flatten().collect();
        if !self.is_shown(&folder) && entries.len() <= MOST_ENTRIES {
            self.show_executables(&folder, &entries);
        }
        let is_in_view = self.is_shown(&folder) || entries.len() <= MOST_ENTRIES;
        for link in entries
            .iter()
            .filter(|entry| is_in_view && entry.file_type().is_ok_and(|kind| kind.is_symlink()))
        {
            // Most links in an installation name the file beside them.
            let leads_away = link
                .path()
                .read_link()
                .is_ok_and(|destination| destination.iter().count() > 1);
            if leads_away || !self.is_shown(&folder) {
                self.show_program(&link.path());
            }
        }
        Some(())
    }

    fn show_executables(&mut self, folder: &Path, entries: &[std::fs::DirEntry]) {
        const REASON: &str = "a program on PATH";
        let others = entries
            .iter()
            .filter(|entry| !entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        let (programs, rest): (Vec<PathBuf>, Vec<PathBuf>) = others
            .map(|entry| entry.path())
            .partition(|path| is_program(path) && !is_private_text(path));
        if rest.is_empty()
            && self
                .show(
                    folder,
                    Form::ReadOnly,
                    "a folder on PATH, with only programs in it",
                )
                .is_some()
        {
            return;
        }
        for program in programs.iter().take(MOST_SINGLE_PROGRAMS) {
            self.show(program, Form::ReadOnly, REASON);
        }
    }

    fn show_program(&mut self, path: &Path) {
        let Some((program, links)) = links::follow(path).filter(|(program, _)| is_program(program))
        else {
            return;
        };
        let reason = format!(
            "the program `{}` on PATH",
            path.file_name().unwrap_or_default().display()
        );
        self.show_installation(program.parent().unwrap_or(&program), &reason);
        if !self.is_shown(&program) && !is_private_text(&program) {
            self.show(&program, Form::ReadOnly, &reason);
        }
        if self.is_shown(&program) {
            self.add_links(links, &reason);
        }
    }

    /// Shows the installation that a resolved folder of programs is part of, if it is part of one.
    fn show_installation(&mut self, folder: &Path, reason: &str) {
        let Some(prefix) = folder
            .parent()
            .filter(|_| self.judged.insert(folder.into()))
        else {
            return;
        };
        let package_root = PACKAGE_ROOTS.iter().find(|root| folder.starts_with(root));
        let is_marked = MARKERS.iter().any(|marker| prefix.join(marker).exists())
            && !prefix.join(".git").exists();
        // Even one that is in view, as under `/usr/local`, has logins to hide.
        if is_marked && package_root.is_none() {
            self.show_installed(prefix, &["envs/*"], reason);
        }
        if self.is_shown(folder) {
            return;
        }
        if let Some(root) = package_root {
            self.show(Path::new(root), Form::ReadOnly, reason);
        } else if let Some(packages) = folder
            .ancestors()
            .filter(|above| above.ends_with("node_modules"))
            .last()
        {
            self.show_guessed(packages, reason);
        } else if self.is_prefix(folder, prefix) {
            for part in PREFIX_PARTS {
                self.show_guessed(&prefix.join(part), reason);
            }
            self.show_base_python(prefix);
        } else if self.is_software_folder(folder) {
            self.show_guessed(folder, reason);
        }
    }

    fn is_prefix(&self, folder: &Path, prefix: &Path) -> bool {
        let has = |name: &str| prefix.join(name).exists();
        let is_laid_out = ["bin", "sbin", "libexec"]
            .iter()
            .any(|name| folder.ends_with(name))
            && (has("lib") || has("libexec"));
        is_laid_out
            && !self.is_too_wide(prefix)
            && (has("pyvenv.cfg") && !has(".git") || !self.is_in_checkout(prefix))
    }

    fn is_software_folder(&self, folder: &Path) -> bool {
        let is_deep_in = |(root, depth): &(&str, usize)| {
            folder
                .strip_prefix(self.home.join(root))
                .is_ok_and(|inner| inner.iter().count() >= *depth)
        };
        SOFTWARE_FOLDERS.iter().any(is_deep_in)
            && !folder.ends_with("bin")
            && !self.is_in_checkout(folder)
    }

    /// A home folder that is kept in git does not make a checkout of all that is in it.
    fn is_in_checkout(&self, folder: &Path) -> bool {
        folder
            .ancestors()
            .take_while(|above| !self.home.starts_with(above))
            .any(|above| above.join(".git").exists())
    }

    /// A virtualenv may be the project's, and so cannot have anything but a Python installation
    /// shown.
    fn show_base_python(&mut self, virtualenv: &Path) -> Option<()> {
        const REASON: &str = "the Python that a virtualenv was made from";
        let settings = logins::read_text(&virtualenv.join("pyvenv.cfg"))?;
        let named = Path::new(
            settings
                .lines()
                .find_map(|line| line.strip_prefix("home = "))?
                .trim(),
        );
        let by_link = links::follow(&virtualenv.join("bin/python"))
            .map(|(python, links)| (python.with_file_name(""), links));
        for (folder, links) in links::follow(named)
            .filter(|_| named.is_absolute())
            .into_iter()
            .chain(by_link)
        {
            let Some(prefix) = folder.parent() else {
                continue;
            };
            let is_own = |part: &&str| {
                prefix
                    .join(part)
                    .symlink_metadata()
                    .is_ok_and(|found| found.is_dir())
            };
            let has_library = || {
                files::entries(&prefix.join("lib"))
                    .iter()
                    .any(|library| library.join("os.py").is_file())
            };
            if !self.is_shown(&folder) && ["bin", "lib"].iter().all(is_own) && has_library() {
                for part in ["bin", "lib", "include"].into_iter().filter(is_own) {
                    self.show_installed(&prefix.join(part), &[], REASON);
                }
            }
            if self.is_shown(&folder) {
                self.add_links(links, REASON);
            }
        }
        Some(())
    }
}

/// Some file systems mark every file as executable, so a secret's name counts against it.
fn is_program(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
        && !secrets::has_secret_name(path.as_os_str().as_bytes(), false)
}

/// People paste tokens into their own scripts, and a note from a USB stick is executable too.
fn is_private_text(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = |file: std::fs::File| {
        (&file).take(4).read_to_end(&mut start)?;
        if start == b"\x7fELF" {
            Ok(0)
        } else {
            file.take(secrets::SEARCHED_BYTES).read_to_end(&mut start)
        }
    };
    let is_text = std::fs::File::open(path)
        .and_then(read)
        .is_ok_and(|count| count > 0)
        && !start.contains(&0);
    // A shell runs a script that has no `#!` too.
    let is_script =
        start.starts_with(b"#!") || path.extension().is_none_or(|extension| extension == "sh");
    is_text && (!is_script || secrets::file_holds_secret(b"", &start))
}
