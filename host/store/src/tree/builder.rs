//! Building a tree from its paths.

use run_agent_base::files;

use super::{MAX_DEPTH, MAX_ENTRIES, Node};

/// Takes paths in the order of [`Node::visit`], and so finishes one folder after another.
pub struct Builder<F> {
    /// The root, and the folders down to the last path.
    open: Vec<Node>,
    /// The path of the last of those.
    folder: Vec<u8>,
    /// Files and folders, since one short path can name many of those.
    entries: usize,
    /// Gets each folder below the root, once it is whole.
    finished: F,
}

fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

impl<F: FnMut(&mut Node) -> Option<()>> Builder<F> {
    pub fn new(finished: F) -> Self {
        Self {
            open: vec![Node::folder(b"", Vec::new())],
            folder: Vec::new(),
            entries: 0,
            finished,
        }
    }

    /// `None` if the path is out of order or past a limit, or cannot be in one tree with the
    /// earlier ones.
    pub fn add(&mut self, path: &[u8], node: Node) -> Option<()> {
        let (folder, name) = files::split(path);
        if path.starts_with(b"/") {
            return None;
        }
        if folder != self.folder {
            self.enter(folder)?;
        }
        self.append(Node {
            name: name.into(),
            ..node
        })
    }

    pub fn finish(mut self) -> Option<Node> {
        self.leave_below(0)?;
        self.open.pop()
    }

    fn append(&mut self, node: Node) -> Option<()> {
        self.entries += 1;
        let siblings = &mut self
            .open
            .last_mut()
            .filter(|_| self.entries <= MAX_ENTRIES)?
            .children;
        let is_name = !matches!(&node.name[..], b"" | b"." | b"..") && !node.name.contains(&0);
        (is_name && siblings.last().is_none_or(|last| last.name < node.name))
            .then(|| siblings.push(node))
    }

    fn enter(&mut self, folder: &[u8]) -> Option<()> {
        let wanted = || names(folder).filter(|_| !folder.is_empty());
        let shared = wanted()
            .zip(&self.open[1..])
            .take_while(|(name, open)| *name == open.name)
            .count();
        self.leave_below(shared)?;
        for name in wanted().skip(shared) {
            // A folder may have come as a path of its own.
            if !self
                .open
                .last()?
                .children
                .last()
                .is_some_and(|last| last.is_dir() && last.name == name)
            {
                self.append(Node::folder(name, Vec::new()))?;
            }
            let entered = self
                .open
                .last_mut()?
                .children
                .pop()
                .filter(|_| self.open.len() <= MAX_DEPTH)?;
            self.open.push(entered);
        }
        folder.clone_into(&mut self.folder);
        Some(())
    }

    fn leave_below(&mut self, depth: usize) -> Option<()> {
        while self.open.len() > depth + 1 {
            let mut folder = self.open.pop()?;
            (self.finished)(&mut folder)?;
            self.open.last_mut()?.children.push(folder);
        }
        Some(())
    }
}

impl Node {
    /// Builds a tree from paths in any order. `None` if they are not those of one tree.
    pub fn from_paths(mut entries: Vec<(Vec<u8>, Node)>) -> Option<Self> {
        entries.sort_by(|(a, _), (b, _)| names(a).cmp(names(b)));
        let mut builder = Builder::new(|_| Some(()));
        entries
            .into_iter()
            .try_for_each(|(path, node)| builder.add(&path, node))?;
        builder.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_count_towards_the_limit_on_entries() {
        let mut builder = Builder::new(|folder| {
            folder.children = Vec::new();
            Some(())
        });
        let (below, fitting) = ("/d".repeat(MAX_DEPTH - 1), MAX_ENTRIES / MAX_DEPTH);
        let refused = (0..=fitting).find(|top| {
            builder
                .add(format!("{top:05}{below}").as_bytes(), Node::default())
                .is_none()
        });
        assert_eq!(refused, Some(fitting));
    }
}
