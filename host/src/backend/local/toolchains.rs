//! The user's toolchains and package caches, which a sandbox gets without their credential files.

use std::path::{Path, PathBuf};

use super::layout::{SYSTEM_FOLDERS, SYSTEM_PATH};
use crate::backend::{Access, HostMount};
use crate::{environment, files};

/// A tool's folder: the variable that names it, its default in the home folder, and the parts of it
/// that are shown (all, if none is listed).
const TOOLS: [(&str, &str, &[&str]); 19] = [
    ("RUSTUP_HOME", ".rustup", &[]),
    ("PYENV_ROOT", ".pyenv", &[]),
    ("RBENV_ROOT", ".rbenv", &[]),
    ("NVM_DIR", ".nvm", &["versions"]),
    ("VOLTA_HOME", ".volta", &[]),
    ("ASDF_DATA_DIR", ".asdf", &[]),
    ("SDKMAN_DIR", ".sdkman", &["candidates"]),
    ("BUN_INSTALL", ".bun", &["bin", "install/global"]),
    ("GOMODCACHE", "go/pkg/mod", &[]),
    ("MISE_DATA_DIR", ".local/share/mise", &["installs", "shims"]),
    ("FNM_DIR", ".local/share/fnm", &[]),
    ("PNPM_HOME", ".local/share/pnpm", &[]),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", &[]),
    ("UV_TOOL_DIR", ".local/share/uv/tools", &[]),
    ("PIPX_HOME", ".local/share/pipx", &["venvs", "shared"]),
    ("PYTHONUSERBASE", ".local", &["lib"]),
    ("COREPACK_HOME", ".cache/node/corepack", &[]),
    ("PLAYWRIGHT_BROWSERS_PATH", ".cache/ms-playwright", &[]),
    ("JAVA_HOME", ".jdk", &[]),
];
/// Shown whole if anything on PATH lies in them.
const PACKAGE_ROOTS: [&str; 3] = ["/nix/store", "/gnu/store", "/home/linuxbrew/.linuxbrew"];
/// What a program in `PREFIX/bin` may need of its prefix.
const PREFIX_PARTS: [&str; 9] = ["lib", "lib64", "libexec", "include", "share", "pkg", "src", "ssl", "pyvenv.cfg"];
/// Settings in an installation that can hold a registry's token.
const CREDENTIAL_FILES: [&str; 2] = ["etc/npmrc", "pip.conf"];
/// The folders by which version managers lead to their installations. Each `*` is a version.
const INSTALLATIONS: [&str; 7] =
    ["", "node/*", "versions/*", "node-versions/*/installation", "tools/image/node/*", "installs/nodejs/*", "local"];
/// Settings that choose among toolchains.
const PASSED: [&str; 5] = ["RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "GOROOT", "GOTOOLCHAIN"];
/// Passed if they name the system's certificates.
const CERTIFICATES: [&str; 5] =
    ["SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "PIP_CERT"];
/// The tables of cargo's configuration that builds depend on, and that hold no token.
const CARGO_TABLES: [&str; 7] = ["source", "registries", "build", "target", "profile", "alias", "resolver"];

#[derive(Default)]
pub struct Toolchains {
    pub mounts: Vec<HostMount>,
    pub files: Vec<(PathBuf, Vec<u8>)>,
    pub env: Vec<(String, String)>,
}

impl Toolchains {
    /// `programs` are agent CLIs on PATH, which may link elsewhere. With `downloads`, cargo's cache
    /// takes writes, which are thrown away.
    pub fn discover(programs: &[PathBuf], lent: &[PathBuf], downloads: bool) -> Self {
        let home =
            std::env::home_dir().and_then(|home| home.canonicalize().ok()).unwrap_or_else(|| "/nonexistent".into());
        let mut finder = Finder { home, found: Self::default() };
        finder.cargo(downloads);
        for (variable, default, parts) in TOOLS {
            finder.tool(variable, default, parts, Access::ReadOnly);
        }
        finder.path();
        for program in programs.iter().flat_map(|program| program.canonicalize()) {
            // An npm package needs the others beside it.
            let packages = program.ancestors().filter(|folder| folder.ends_with("node_modules")).last();
            finder.show(packages.or(program.parent()).unwrap_or(&program), Access::ReadOnly);
            finder.show(&program, Access::ReadOnly);
        }
        for prefix in lent.iter().filter_map(|folder| base_python(folder)) {
            for part in ["bin", "lib"] {
                finder.show(&prefix.join(part), Access::ReadOnly);
            }
        }
        finder.hide_credentials();
        let certificates = CERTIFICATES
            .iter()
            .filter(|name| environment::path(name).is_some_and(|path| path.starts_with("/etc/ssl/certs")));
        for name in PASSED.iter().chain(certificates) {
            finder.found.env.extend(environment::variable(&[name]).map(|value| (name.to_string(), value)));
        }
        finder.found
    }
}

struct Finder {
    home: PathBuf,
    found: Toolchains,
}

impl Finder {
    /// Whether a folder holds too much of the user's, or of the machine's, to be shown whole.
    fn is_too_wide(&self, folder: &Path) -> bool {
        let in_home =
            [".local", ".local/share", ".config", ".cache", ".cargo", ".ssh"].map(|name| self.home.join(name));
        self.home.starts_with(folder) || in_home.iter().any(|wide| wide == folder) || folder.components().count() <= 2
    }

    fn show(&mut self, path: &Path, access: Access) -> bool {
        let Ok(source) = path.canonicalize() else { return false };
        if access != Access::Empty && self.is_too_wide(&source) {
            return false;
        }
        // Links into it may use either spelling.
        for target in [path, &source] {
            let covers = |mount: &HostMount| {
                target.starts_with(&mount.target) && (mount.access != Access::Empty || mount.target == target)
            };
            if !SYSTEM_FOLDERS.iter().any(|system| target.starts_with(system)) && !self.found.mounts.iter().any(covers)
            {
                self.found.mounts.retain(|mount| !mount.target.starts_with(target));
                self.found.mounts.push(HostMount { source: source.clone(), target: target.into(), access });
            }
        }
        true
    }

    fn tool(&mut self, variable: &str, default: &str, parts: &[&str], access: Access) -> Option<PathBuf> {
        let folder =
            environment::path(variable).filter(|path| path.is_absolute()).unwrap_or_else(|| self.home.join(default));
        let mut shown = folder.is_dir() && parts.is_empty() && self.show(&folder, access);
        for part in parts.iter().filter(|_| folder.is_dir()) {
            shown |= self.show(&folder.join(part), access);
        }
        // The sandbox has a home of its own, so the defaults would not lead here.
        shown.then(|| self.found.env.push((variable.into(), folder.to_string_lossy().into()))).map(|()| folder)
    }

    /// Cargo rebuilds everything if its home moves, and wants to write locks there.
    fn cargo(&mut self, downloads: bool) {
        let Some(home) = self.tool("CARGO_HOME", ".cargo", &[], Access::Empty) else { return };
        self.show(&home.join("bin"), Access::ReadOnly);
        for cache in ["registry", "git"] {
            self.show(&home.join(cache), if downloads { Access::CopyOnWrite } else { Access::ReadOnly });
        }
        let config = home.join("config.toml");
        if let Some(table) = std::fs::read_to_string(&config).ok().and_then(|text| text.parse::<toml::Table>().ok()) {
            let mut table: toml::Table =
                table.into_iter().filter(|(name, _)| CARGO_TABLES.contains(&name.as_str())).collect();
            drop_credentials(&mut table);
            self.found.files.push((config, table.to_string().into()));
        }
    }

    fn hide_credentials(&mut self) {
        let shown = self
            .found
            .mounts
            .iter()
            .filter(|mount| mount.access == Access::ReadOnly)
            .map(|mount| mount.target.as_path());
        let mut hidden = Vec::new();
        for folder in shown.chain([Path::new("/usr")]) {
            let installations = INSTALLATIONS.iter().flat_map(|pattern| match pattern.split_once('*') {
                Some((above, below)) => files::entries(&folder.join(above))
                    .iter()
                    .map(|version| version.join(below.trim_start_matches('/')))
                    .collect(),
                None => vec![folder.join(pattern)],
            });
            hidden.extend(
                installations
                    .flat_map(|installation| CREDENTIAL_FILES.map(|name| installation.join(name)))
                    .filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_file())),
            );
        }
        self.found.mounts.extend(hidden.into_iter().map(|path| HostMount {
            source: path.clone(),
            target: path,
            access: Access::Hidden,
        }));
    }

    fn path(&mut self) {
        let mut kept = Vec::new();
        for folder in
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).filter(|folder| folder.is_absolute())
        {
            let Ok(resolved) = folder.canonicalize() else { continue };
            if kept.contains(&folder) {
                continue;
            }
            for root in PACKAGE_ROOTS.iter().filter(|root| resolved.starts_with(root)) {
                self.show(Path::new(root), Access::ReadOnly);
            }
            let is_system =
                SYSTEM_FOLDERS.iter().any(|system| folder.starts_with(system) && resolved.starts_with(system));
            if !is_system && !self.show(&folder, Access::ReadOnly) {
                continue;
            }
            match resolved.parent() {
                Some(packages) if resolved.ends_with("node_modules/.bin") => {
                    self.show(packages, Access::ReadOnly);
                }
                // A folder of scripts is no prefix, and what lies beside it is the user's own.
                Some(prefix)
                    if !is_system && resolved.ends_with("bin") && !self.is_too_wide(prefix) && is_prefix(prefix) =>
                {
                    for part in PREFIX_PARTS {
                        self.show(&prefix.join(part), Access::ReadOnly);
                    }
                }
                _ => {}
            }
            kept.push(folder);
        }
        let path =
            std::env::join_paths(kept).ok().and_then(|path| path.into_string().ok()).filter(|path| !path.is_empty());
        self.found.env.push(("PATH".into(), path.unwrap_or_else(|| SYSTEM_PATH.into())));
    }
}

/// The Python installation that a virtualenv was made from. Its file can name no other kind of folder.
fn base_python(virtualenv: &Path) -> Option<PathBuf> {
    let (file, _) = files::open_regular(files::open_root(virtualenv).ok()?, b"pyvenv.cfg").ok()??;
    let settings = String::from_utf8(files::read_at_most(file, 64 << 10).ok()?).ok()?;
    let prefix = Path::new(settings.lines().find_map(|line| line.strip_prefix("home = "))?.trim())
        .parent()
        .filter(|path| path.is_absolute())?;
    let has_library = files::entries(&prefix.join("lib")).iter().any(|folder| folder.join("os.py").is_file());
    let is_inside = |part: &&str| prefix.join(part).symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    (has_library && ["bin", "lib"].iter().all(is_inside)).then(|| prefix.into())
}

/// Whether a folder is an installation, and not a checkout or a folder of the user's.
fn is_prefix(folder: &Path) -> bool {
    let names = files::entries(folder);
    let has = |name: &str| names.iter().any(|path| path.ends_with(name));
    (has("lib") || has("libexec")) && !has(".git")
}

fn drop_credentials(table: &mut toml::Table) {
    let has_login = |text: &str| {
        text.split_once("://").is_some_and(|(_, rest)| rest.split('/').next().is_some_and(|host| host.contains('@')))
    };
    table.retain(|key, value| {
        !key.contains("token")
            && !key.contains("credential")
            && !key.contains("secret")
            && !value.as_str().is_some_and(has_login)
    });
    table.iter_mut().filter_map(|(_, value)| value.as_table_mut()).for_each(drop_credentials);
}
