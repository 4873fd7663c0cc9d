//! What every local sandbox has of the system: its programs and libraries, a small `/etc`, and a
//! few devices.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use run_agent_base::error::Result;
use run_agent_base::files;

use super::sandbox::USER_ID;
use super::sandbox::plan::{Entry, Item, Source, c_path, c_text};

pub const SYSTEM_FOLDERS: [&str; 7] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
];

/// What every sandbox gets of `/etc`. The rest may hold secrets, even where all can read it.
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
const MADE_IN_ETC: [&str; 4] = ["passwd", "group", "hosts", "nsswitch.conf"];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The paths in `/etc` that every sandbox gets, if they are there.
pub fn fixed_etc() -> impl Iterator<Item = PathBuf> {
    let by_prefix = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        ETC_PREFIXES
            .iter()
            .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
    };
    ETC.iter().map(|name| Path::new("/etc").join(name)).chain(
        files::entries(Path::new("/etc"))
            .into_iter()
            .filter(by_prefix),
    )
}

/// Whether every sandbox has something of its own under this name in `/etc`.
pub fn is_taken_in_etc(name: &str) -> bool {
    ETC.iter()
        .chain(&MADE_IN_ETC)
        .any(|path| path.split('/').next() == Some(name))
        || ETC_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// `home` is the home folder of the sandbox's one user.
pub fn entries(home: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for folder in SYSTEM_FOLDERS.map(Path::new) {
        match folder.read_link() {
            Ok(destination) => entries.push(Entry::new(folder, Item::Link(c_path(destination)?))?),
            Err(_) if folder.is_dir() => {
                entries.push(Entry::folder(folder, Source::System(c_path(folder)?))?)
            }
            Err(_) => {}
        }
    }
    for path in fixed_etc() {
        if let Ok(metadata) = path.metadata() {
            let source = Source::Bind {
                path: c_path(&path)?,
                writable: false,
            };
            entries.push(Entry::new(
                &path,
                Item::Mount {
                    source,
                    is_file: !metadata.is_dir(),
                    tree: None,
                },
            )?);
        }
    }
    let texts = [
        format!(
            "sprite:x:{USER_ID}:{USER_ID}::{home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
        ),
        format!("sprite:x:{USER_ID}:\nnogroup:x:65534:\n"),
        "127.0.0.1 localhost sprite\n::1 localhost\n".into(),
        "passwd: files\ngroup: files\nhosts: files\n".into(),
    ];
    for (name, text) in MADE_IN_ETC.into_iter().zip(texts) {
        entries.push(Entry::new(format!("/etc/{name}"), Item::File(text.into()))?);
    }
    for path in DEVICES
        .map(|name| format!("/dev/{name}"))
        .into_iter()
        .filter(|path| Path::new(path).exists())
    {
        entries.push(Entry::new(
            &path,
            Item::Mount {
                source: Source::Device(c_path(&path)?),
                is_file: true,
                tree: None,
            },
        )?);
    }
    for (name, destination) in DEVICE_LINKS {
        entries.push(Entry::new(
            format!("/dev/{name}"),
            Item::Link(c_text(destination)?),
        )?);
    }
    entries.push(Entry::folder("/dev/pts", Source::Terminals)?);
    Ok(entries)
}
