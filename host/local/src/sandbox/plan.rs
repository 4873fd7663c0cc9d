//! All that a sandbox's first process needs, prepared beforehand, since it may not allocate.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use run_agent_base::error::{Error, Result};
use rustix::termios::Winsize;

pub enum Source {
    Bind {
        path: CString,
        writable: bool,
    },
    Device(CString),
    /// Read-only. When root starts the sandbox, root's files in it count as somebody else's.
    System(CString),
    /// The lower, upper and work folders.
    Overlay([CString; 3]),
    Tmpfs {
        bytes: CString,
        mode: &'static std::ffi::CStr,
    },
    Proc,
    Terminals,
    /// A path in the sandbox, with all that is mounted below it by then.
    Inside(CString),
}

pub enum Item {
    Mount {
        source: Source,
        is_file: bool,
        tree: Option<OwnedFd>,
    },
    File(Vec<u8>),
    Link(CString),
    Folder,
}

/// Something to put in the new root.
pub struct Entry {
    pub item: Item,
    pub target: CString,
    /// The folders above the target, from the top.
    pub parents: Vec<CString>,
}

/// A lent folder.
pub struct Removable {
    pub name: Vec<u8>,
    /// It is mounted once for each name of the project.
    pub paths: Vec<CString>,
}

/// A sandbox's user and network namespaces, which last for as long as this does.
pub struct Namespaces {
    pub user: OwnedFd,
    pub network: OwnedFd,
}

/// Whose loopback a sandbox has.
#[derive(Clone, Default)]
pub enum Network {
    #[default]
    Own,
    /// A new one, which later sandboxes can join.
    Lasting,
    /// An earlier sandbox's, where the host already listens.
    Joined(Arc<Namespaces>),
}

#[derive(Clone, Copy)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

impl TerminalSize {
    pub fn set_on(self, terminal: impl AsFd) -> rustix::io::Result<()> {
        let size = Winsize {
            ws_row: self.rows,
            ws_col: self.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        rustix::termios::tcsetwinsize(terminal, size)
    }
}

pub struct Plan {
    /// `None` for an empty root that is read-only once it is filled.
    pub root: Option<CString>,
    /// A link in a path can lead only elsewhere in the new root: these are placed once the old root
    /// is gone, and `/proc`, whose links lead out, comes last.
    pub entries: Vec<Entry>,
    /// The mounts that the command may remove.
    pub removable: Vec<Removable>,
    /// Where the program may be, in order.
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub dir: CString,
    pub max_processes: u64,
    /// The text for the PID namespace's own `pid_max`, where the kernel has one.
    pub pid_max: Option<String>,
    /// An open `cgroup.procs` for the command to join.
    pub cgroup: Option<OwnedFd>,
    pub network: Network,
    /// With one, the command's three streams are a terminal of this size.
    pub terminal: Option<TerminalSize>,
}

pub fn c_text(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid("command", "it holds a NUL character"))
}

pub fn c_path(path: impl AsRef<Path>) -> Result<CString> {
    c_text(path.as_ref().as_os_str().as_bytes())
}

impl Source {
    pub fn tmpfs(bytes: u64, mode: &'static std::ffi::CStr) -> Result<Self> {
        Ok(Self::Tmpfs {
            bytes: c_text(bytes.to_string())?,
            mode,
        })
    }

    pub fn overlay(lower: &Path, upper: &Path, work: &Path) -> Result<Self> {
        Ok(Self::Overlay([
            c_path(lower)?,
            c_path(upper)?,
            c_path(work)?,
        ]))
    }
}

impl Entry {
    pub fn new(target: impl AsRef<Path>, item: Item) -> Result<Self> {
        let target = target.as_ref();
        let mut parents: Vec<CString> = target
            .ancestors()
            .skip(1)
            .filter(|path| path.parent().is_some())
            .map(c_path)
            .collect::<Result<_>>()?;
        parents.reverse();
        Ok(Self {
            item,
            target: c_path(target)?,
            parents,
        })
    }

    pub fn folder(target: impl AsRef<Path>, source: Source) -> Result<Self> {
        Self::new(
            target,
            Item::Mount {
                source,
                is_file: false,
                tree: None,
            },
        )
    }
}
