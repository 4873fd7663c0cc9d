//! What may be near the store, and which files may be published.

use std::path::{Component, Path, PathBuf};

use glob::{MatchOptions, Pattern, PatternError};

use crate::wit::artifact_tool::{Declaration, Overlap, ReadFace};

const BUILT_IN_DENY: [&str; 5] = ["/proc", "/sys", "/dev", crate::names::SCRATCH, ".git"];
/// The one list of secrets' names, as git's ignore rules.
const SECRET_NAMES: &str = include_str!("../../../host/project/src/secrets/names.txt");

/// The one judge of overlap. Both paths are resolved.
pub fn admit_root(protected: &str, root: &str) -> Result<(), Overlap> {
    if Path::new(protected).starts_with(root) || Path::new(root).starts_with(protected) {
        return Err(Overlap {
            protected: protected.into(),
            root: root.into(),
        });
    }
    Ok(())
}

/// A pattern that does not start with `/` matches at any depth.
pub fn compile(pattern: &str) -> Result<Pattern, PatternError> {
    let pattern = pattern.trim_start_matches("./").trim_end_matches('/');
    Pattern::new(&if pattern.starts_with('/') {
        pattern.to_owned()
    } else {
        format!("/**/{pattern}")
    })
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("this task has no project, so it cannot publish files; give the text as `content`")]
    NoRoot,
    #[error("the file is outside the folders that may be published from; put it under {0}")]
    Outside(String),
    #[error("the file is on the deny list, and cannot be published")]
    Denied,
}

pub struct Fence {
    /// The task's root is first. Empty if the task has none.
    roots: Vec<String>,
    face: ReadFace,
    deny: Vec<Pattern>,
    /// The names of secrets, and of their examples, which are none.
    secrets: Vec<Pattern>,
    examples: Vec<Pattern>,
    /// The project's path on the host, and the declared patterns that could be written against it.
    project: PathBuf,
    deny_on_host: Vec<Pattern>,
}

impl Fence {
    pub fn new(
        declaration: &Declaration,
        project: &str,
        root: Option<String>,
        extra_roots: Vec<String>,
    ) -> Self {
        let literal =
            |text: &str| Pattern::new(&Pattern::escape(text)).expect("an escaped pattern is valid");
        let patterns = BUILT_IN_DENY
            .into_iter()
            .chain(declaration.deny.iter().map(String::as_str));
        // A harness may build a declaration by hand: what it cannot compile denies everything.
        let mut deny: Vec<Pattern> = patterns
            .map(|pattern| compile(pattern).unwrap_or_else(|_| literal("/")))
            .collect();
        deny.push(literal(declaration.storage_dir.trim_end_matches('/')));
        let roots = root
            .map(|root| [vec![root], extra_roots].concat())
            .unwrap_or_default();
        let deny_on_host = declaration
            .deny
            .iter()
            .filter(|pattern| pattern.starts_with('/'))
            .flat_map(|pattern| compile(pattern))
            .collect();
        let names = || {
            SECRET_NAMES
                .lines()
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
        };
        let secrets = names()
            .filter(|name| !name.starts_with('!'))
            .flat_map(compile)
            .collect();
        let examples = names()
            .filter_map(|name| name.strip_prefix('!'))
            .flat_map(compile)
            .collect();
        Self {
            roots,
            face: declaration.read_face,
            deny,
            secrets,
            examples,
            project: project.into(),
            deny_on_host,
        }
    }

    pub fn has_root(&self) -> bool {
        !self.roots.is_empty()
    }

    pub fn add_root(&mut self, root: String) {
        if self.has_root() {
            self.roots.push(root);
        }
    }

    /// `spelled` is the absolute path as the caller gave it, and `resolved` is where it leads.
    /// A denied name stays denied when it is a link to an innocent one.
    pub fn admit(&self, spelled: &str, resolved: &str) -> Result<(), Refusal> {
        let root = self.roots.first().ok_or(Refusal::NoRoot)?;
        let resolved = normalize(resolved);
        if self.face == ReadFace::Roots && !self.roots.iter().any(|root| resolved.starts_with(root))
        {
            return Err(Refusal::Outside(root.clone()));
        }
        let on_host = |path: &Path| {
            path.strip_prefix(root)
                .is_ok_and(|relative| matches(&self.deny_on_host, &self.project.join(relative)))
        };
        let is_secret =
            |path: &Path| is_match(&self.secrets, path) && !is_match(&self.examples, path);
        let is_denied = |path: &PathBuf| {
            matches(&self.deny, path) || on_host(path) || path.ancestors().any(is_secret)
        };
        if [resolved, self.under_root(normalize(spelled), root)]
            .iter()
            .any(is_denied)
        {
            return Err(Refusal::Denied);
        }
        Ok(())
    }

    /// The sandbox may show the task's root at the project's own path too. One file has one name
    /// here.
    fn under_root(&self, path: PathBuf, root: &str) -> PathBuf {
        match path.strip_prefix(&self.project) {
            Ok(relative) if self.project.is_absolute() && !path.starts_with(root) => {
                Path::new(root).join(relative)
            }
            _ => path,
        }
    }
}

/// Judges the folders above the path too.
fn matches(patterns: &[Pattern], path: &Path) -> bool {
    path.ancestors()
        .any(|ancestor| is_match(patterns, ancestor))
}

fn is_match(patterns: &[Pattern], path: &Path) -> bool {
    let options = MatchOptions {
        case_sensitive: false,
        require_literal_separator: true,
        require_literal_leading_dot: false,
    };
    patterns
        .iter()
        .any(|pattern| pattern.matches_path_with(path, options))
}

fn normalize(path: &str) -> PathBuf {
    let mut normal = PathBuf::from("/");
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => {
                normal.pop();
            }
            _ => {}
        }
    }
    normal
}
