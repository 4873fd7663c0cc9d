//! Following a path as the kernel does, and noting the links on the way, which a sandbox needs too.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

/// A link's resolved path, and its destination.
pub type Link = (PathBuf, PathBuf);

/// Where an absolute path leads. `None` if that is nowhere.
pub fn follow(path: &Path) -> Option<(PathBuf, Vec<Link>)> {
    let names = |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
    let (mut resolved, mut pending, mut links) = (PathBuf::from("/"), names(path), Vec::new());
    while let Some(name) = pending.pop() {
        if name == Path::new("..") {
            resolved.pop();
            continue;
        }
        let next: PathBuf = resolved.join(name).components().collect();
        match next.read_link() {
            Err(error) if error.kind() == ErrorKind::InvalidInput => resolved = next,
            Ok(destination) if links.len() < MOST_LINKS => {
                // A sandbox has a `/home` of its own, so a link at the top is made one level down.
                links.push(
                    match pending.last().filter(|_| resolved == Path::new("/")) {
                        Some(below) => (next.join(below), resolved.join(&destination).join(below)),
                        None => (next, destination.clone()),
                    },
                );
                pending.extend(names(&destination));
            }
            _ => return None,
        }
    }
    Some((resolved, links))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_leads_where_the_kernel_says() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        for (link, destination) in [
            ("a/b/up", ".."),
            ("deep", "a/./b"),
            ("chain", "deep/up/b"),
            ("loop", "loop"),
        ] {
            symlink(destination, root.join(link)).unwrap();
        }
        for path in [
            "a",
            "deep/..",
            "chain",
            "chain/up/../deep",
            "loop",
            "absent/..",
        ] {
            let followed = follow(&root.join(path)).map(|(resolved, _)| resolved);
            assert_eq!(followed, root.join(path).canonicalize().ok(), "{path}");
        }
        let links: Vec<PathBuf> = follow(&root.join("chain"))
            .unwrap()
            .1
            .into_iter()
            .map(|(path, _)| path)
            .collect();
        assert_eq!(
            links,
            ["chain", "deep", "a/b/up"].map(|name| root.join(name))
        );
    }
}
