//! The settings that decide how git stores a file. They are kept with a sprite's project, so that
//! its later turns are judged as its first was.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gix_filter::eol;
use run_agent_base::environment::Environment;
use run_agent_store::tree::patch::ObjectFormat;
use serde::{Deserialize, Serialize};

use super::config::Config;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub format: ObjectFormat,
    auto_crlf: AutoCrlf,
    /// Whether `core.eol` is `crlf`.
    crlf: bool,
    pub file_mode: bool,
    pub symlinks: bool,
    pub ignore_case: bool,
    /// The user's global attributes, which the project's files override.
    pub global_attributes: String,
    /// The repository's `info/attributes`, which override the project's files.
    pub own_attributes: String,
    /// By the names that the `filter` attribute gives them.
    pub filters: BTreeMap<String, Filter>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum AutoCrlf {
    False,
    True,
    Input,
}

/// A configured filter driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Filter {
    /// git-lfs, whose pointers we work out ourselves.
    Lfs,
    /// git-crypt, installed outside the project. The options name its key.
    GitCrypt {
        program: PathBuf,
        options: Vec<String>,
    },
    /// Any other program, which is never run. With no smudge command, a checkout gives the stored
    /// bytes.
    Other { smudges: bool },
}

impl Settings {
    pub(super) fn new(
        root: &Path,
        format: ObjectFormat,
        config: &Config,
        global: Vec<u8>,
        own: Vec<u8>,
    ) -> Self {
        let auto_crlf = match config.get("core.autocrlf") {
            Some(value) if value.eq_ignore_ascii_case("input") => AutoCrlf::Input,
            _ if config.flag("core.autocrlf") == Some(true) => AutoCrlf::True,
            _ => AutoCrlf::False,
        };
        let names = ["clean", "smudge", "process"]
            .into_iter()
            .flat_map(|key| config.subsections("filter", key));
        Self {
            format,
            auto_crlf,
            crlf: config
                .get("core.eol")
                .is_some_and(|value| value.eq_ignore_ascii_case("crlf")),
            file_mode: config.flag("core.filemode").unwrap_or(true),
            symlinks: config.flag("core.symlinks").unwrap_or(true),
            ignore_case: config.flag("core.ignorecase").unwrap_or(false),
            global_attributes: String::from_utf8_lossy_owned(global),
            own_attributes: String::from_utf8_lossy_owned(own),
            filters: names
                .filter_map(|name| Some((name.into(), Filter::configured(root, config, name)?)))
                .collect(),
        }
    }

    pub(super) fn line_ends(&self) -> eol::Configuration {
        let auto_crlf = match self.auto_crlf {
            AutoCrlf::False => eol::AutoCrlf::Disabled,
            AutoCrlf::True => eol::AutoCrlf::Enabled,
            AutoCrlf::Input => eol::AutoCrlf::Input,
        };
        eol::Configuration {
            auto_crlf,
            eol: self.crlf.then_some(eol::Mode::CrLf),
        }
    }
}

impl Filter {
    /// `None` if the driver's commands change nothing.
    fn configured(root: &Path, config: &Config, name: &str) -> Option<Self> {
        let command = |key: &str| {
            config
                .get(&format!("filter.{name}.{key}"))
                .filter(|command| !["", "cat"].contains(&command.trim()))
        };
        let (process, clean, smudge) = (command("process"), command("clean"), command("smudge"));
        let other = Self::Other {
            smudges: process.or(smudge).is_some(),
        };
        let Some(cleaner) = process.or(clean) else {
            return smudge.map(|_| other);
        };

        let words: Vec<&str> = cleaner
            .split_whitespace()
            .map(|word| word.trim_matches('"'))
            .collect();
        let is = |program: &str, name: &str| Path::new(program).ends_with(name);
        // An LFS extension is one more program that changes the contents.
        let plain_lfs = config
            .subsections("lfs.extension", "clean")
            .next()
            .is_none();
        Some(match words[..] {
            [program, "clean" | "filter-process", ..] if is(program, "git-lfs") && plain_lfs => {
                Self::Lfs
            }
            ["git", "lfs", "clean" | "filter-process", ..] if plain_lfs => Self::Lfs,
            [program, "clean", ref options @ ..]
                if is(program, "git-crypt")
                    && options
                        .iter()
                        .all(|option| option.starts_with("--key-name="))
                    && let Some(program) = installed_outside(root, program) =>
            {
                Self::GitCrypt {
                    program,
                    options: options.iter().map(|option| option.to_string()).collect(),
                }
            }
            _ => other,
        })
    }
}

fn installed_outside(root: &Path, program: &str) -> Option<PathBuf> {
    let named = if program.contains('/') {
        root.join(program)
    } else {
        Environment::of_process().find_program(program)?
    };
    named.canonicalize().ok().filter(|path| {
        !named.starts_with(root) && !path.starts_with(root) && path.to_str().is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(root: &Path, settings: &str) -> Option<Filter> {
        Filter::configured(
            root,
            &Config::parse(settings.replace(" = ", "\n").replace("; ", "\0").as_bytes()),
            "x",
        )
    }

    #[test]
    fn only_plain_lfs_and_an_installed_git_crypt_are_known() {
        let (project, tools) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (root, installed) = (project.path(), tools.path().join("git-crypt"));
        for program in [&installed, &root.join("git-crypt")] {
            std::fs::write(program, "").unwrap();
        }
        let other = Some(Filter::Other { smudges: false });
        assert_eq!(
            filter(root, "filter.x.process = git-lfs filter-process"),
            Some(Filter::Lfs)
        );
        assert_eq!(
            filter(
                root,
                "filter.x.clean = git-lfs clean -- %f; lfs.extension.a.clean = ./a"
            ),
            other
        );
        assert_eq!(filter(root, "filter.x.clean = ./git-crypt clean"), other);
        assert_eq!(
            filter(
                root,
                &format!("filter.x.clean = {} clean | ./a", installed.display())
            ),
            other
        );
        assert_eq!(
            filter(root, "filter.x.clean = cat; filter.x.smudge = cat"),
            None
        );
        assert_eq!(
            filter(
                root,
                &format!(
                    "filter.x.clean = \"{}\" clean --key-name=a",
                    installed.display()
                )
            ),
            Some(Filter::GitCrypt {
                program: installed,
                options: vec!["--key-name=a".into()]
            })
        );
    }
}
