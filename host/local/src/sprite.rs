//! A local sprite: a folder in the store, with a stat cache of all that is in it.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use run_agent_base::error::{IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_project::Seed;
use run_agent_project::git::private::stamp::stamp;
use run_agent_store::tree::object::{Form, Sink};
use run_agent_store::tree::patch::ObjectFormat;
use run_agent_store::tree::select::{Selection, Snapshot};
use run_agent_store::tree::sync::{Sync, Times};
use run_agent_store::tree::walk::{Everything, Walk};
use run_agent_store::tree::{Exclusion, Node, Stamp, cache, object, select};
use run_agent_store::{Objects, STAT_CACHE};
use rustix::fs::{self, Timespec, Timestamps};

use super::process::Running;
use super::sandbox::USER_ID;
use super::sandbox::plan::Namespaces;

const ROOT: &str = "root";
const PROJECT_PATH: &[u8] = b"work/project";

/// All that is in a new sprite, with or without a project. The fields are as in [`Seed`].
pub struct Fresh {
    root: Node,
    times: Times,
    key: String,
    repositories: Vec<(Vec<u8>, ObjectFormat)>,
}

impl Fresh {
    pub fn new(seed: Option<Seed>) -> Self {
        let home = Node::folder(b"home", vec![Node::folder(b"sprite", Vec::new())]);
        let root = |work| Node::folder(b"", vec![home, Node::folder(b"work", work)]);
        match seed {
            Some(Seed {
                files,
                times,
                key,
                repositories,
            }) => Self {
                root: root(vec![files]),
                times,
                key,
                repositories,
            },
            None => Self {
                root: root(Vec::new()),
                times: Times::Any,
                key: String::new(),
                repositories: Vec::new(),
            },
        }
    }
}

pub struct Sprite {
    pub dir: PathBuf,
    pub root: OwnedFd,
    tree: Node,
    /// The key of the project that it was made from. Empty if there is none, or it is not known.
    pub project_key: Vec<u8>,
    /// Whether `tree` describes the disk, so that no walk is needed.
    current: bool,
    /// The file system's time when `tree` was last brought up to date.
    stamped_at: i64,
    pub sandboxes: Vec<Arc<Running>>,
    /// Those that its commands share, if they share any.
    pub namespaces: Option<Arc<Namespaces>>,
}

impl Sprite {
    pub fn open(dir: PathBuf) -> std::io::Result<Self> {
        let root = files::open_root(&dir.join(ROOT))?;
        let (project_key, tree) = cache::load(&dir.join(STAT_CACHE)).unwrap_or_default();
        let mut sprite = Self {
            dir,
            root,
            tree,
            project_key,
            current: false,
            stamped_at: 0,
            sandboxes: Vec::new(),
            namespaces: None,
        };
        sprite.stamped_at = sprite.file_system_time()?;
        Ok(sprite)
    }

    pub fn make_root(dir: &Path) -> std::io::Result<()> {
        std::fs::create_dir(dir.join(ROOT))
    }

    pub fn root_path(&self) -> PathBuf {
        self.dir.join(ROOT)
    }

    /// Makes the sprite as new.
    pub fn reset(&mut self, objects: &Objects, fresh: &Fresh) -> Result<()> {
        // Anything may have touched a warm copy while it lay idle.
        self.walk()?;
        // From here a kill would leave the saved cache out of step with the folder.
        let _ = std::fs::remove_file(self.dir.join(STAT_CACHE));
        self.project_key = fresh.key.clone().into();
        self.sync(
            &Sync {
                objects,
                times: fresh.times,
                scrub: true,
            },
            &fresh.root,
        )?;
        for (path, format) in &fresh.repositories {
            let stamped = self
                .stamp_index(&files::join(PROJECT_PATH, path), *format)
                .doing("write git's index");
            self.or_forget(stamped)?;
        }
        self.mark_current()
    }

    /// The index keeps its template's id, since it means the same. So it is never stored, and a
    /// warm copy keeps it.
    fn stamp_index(&mut self, work_tree: &[u8], format: ObjectFormat) -> std::io::Result<()> {
        let path = files::join(work_tree.trim_suffix(b"/"), b".git/index");
        let mut file =
            std::fs::File::from(files::open_beneath(&self.root, &path, fs::OFlags::RDWR)?);
        let mut index = Vec::new();
        file.read_to_end(&mut index)?;
        let files = self
            .tree
            .descendant(work_tree)
            .ok_or(std::io::ErrorKind::NotFound)?;
        let changed =
            stamp(&mut index, format, files, USER_ID).ok_or(std::io::ErrorKind::InvalidData)?;
        if !changed.is_empty() {
            changed
                .into_iter()
                .try_for_each(|part| file.write_all_at(&index[part.clone()], part.start as u64))?;
            let node = path
                .split(|&byte| byte == b'/')
                .fold(&mut self.tree, Node::child_or_folder);
            node.stamp = Stamp::of(&fs::fstat(&file)?);
        }
        Ok(())
    }

    pub fn restore(&mut self, objects: &Objects, tree: Id) -> Result<()> {
        self.stop();
        if self.refresh().is_err() {
            // A tree that is past a limit cannot be compared, but it can be replaced.
            for name in files::list(self.root.as_fd()).doing("list the sprite")? {
                files::remove(self.root.as_fd(), &name).doing("empty the sprite")?;
            }
            self.refresh()?;
        }
        self.sync(
            &Sync {
                objects,
                times: Times::Any,
                scrub: false,
            },
            &Node::stored_folder(b"", tree),
        )
    }

    fn sync(&mut self, sync: &Sync, target: &Node) -> Result<()> {
        let synced = sync.tree(self.root.as_fd(), &mut self.tree, target);
        self.or_forget(synced)?;
        self.mark_current()
    }

    /// After an error the tree may not match the disk, or may name objects that were never stored.
    fn or_forget<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| (self.tree, self.current) = (Node::default(), false))
    }

    pub fn checkpoint(&mut self, objects: &Objects) -> Result<Id> {
        let stored = self.store_all(objects);
        self.or_forget(stored)
    }

    pub fn snapshot(&mut self, objects: &Objects, selection: Selection) -> Result<Snapshot> {
        let stored = self.store_project(objects, selection);
        self.or_forget(stored)
    }

    /// Stores every file again, whatever the cache says of it.
    pub fn restock(&mut self, objects: &Objects) -> Result<()> {
        self.refresh()?;
        let mut all = self.tree.clone();
        all.forget_ids();
        store_whole(objects, &self.root, &mut all).map(drop)
    }

    fn store_all(&mut self, objects: &Objects) -> Result<Id> {
        self.refresh()?;
        store_whole(objects, &self.root, &mut self.tree)
    }

    fn store_project(&mut self, objects: &Objects, selection: Selection) -> Result<Snapshot> {
        self.refresh()?;
        // Marking what is left out makes the folders above it other than plain.
        self.tree.id = None;
        let work = self.tree.child_or_folder(b"work");
        work.id = None;
        let Some(project) = work
            .child_mut(b"project")
            .filter(|project| project.is_dir())
        else {
            return Snapshot::of_stored(objects, object::empty_tree());
        };
        let folder = files::open_beneath(&self.root, PROJECT_PATH, fs::OFlags::DIRECTORY)
            .doing("open the sprite's project")?;
        select::snapshot(objects, project, selection, |unhashed| {
            Sink::Store(objects).put_paths(folder.as_fd(), unhashed)
        })
    }

    /// Removes all but the project's files and git, so that the next turn can start from the
    /// folder.
    pub fn retire(&mut self) -> Result<()> {
        self.stop();
        self.refresh()?;
        let mut litter = Vec::new();
        self.tree.visit(b"", &mut |path, node| {
            let wanted = if path.starts_with(b"work/project/") {
                node.excluded != Some(Exclusion::Ignored)
                    || node.children.is_empty() && node.is_dir()
            } else {
                [&b"work"[..], PROJECT_PATH, b"home", b"home/sprite"].contains(&path)
            };
            litter.extend((!wanted).then(|| path.to_vec()));
            // A folder with an id is plain, and so holds nothing ignored.
            wanted && (node.id.is_none() || !path.starts_with(PROJECT_PATH))
        });
        for path in litter {
            let (folder, name) = files::split(&path);
            let removed = files::open_beneath(&self.root, folder, fs::OFlags::DIRECTORY)
                .and_then(|folder| files::remove(folder.as_fd(), name));
            removed.at("remove", files::as_path(&path))?;
            let parent = folder
                .split(|&byte| byte == b'/')
                .filter(|name| !name.is_empty())
                .fold(&mut self.tree, |node, name| {
                    node.id = None;
                    node.child_or_folder(name)
                });
            parent.children.retain(|child| child.name != name);
            (parent.id, parent.touched) = (None, true);
        }
        self.save()
    }

    pub fn save(&self) -> Result<()> {
        cache::save(&self.dir.join(STAT_CACHE), &self.project_key, &self.tree)
    }

    /// An agent may have taken away our right to stage and collect.
    pub fn open_up_work(&mut self) -> Result<()> {
        let mode = fs::statat(&self.root, "work", fs::AtFlags::SYMLINK_NOFOLLOW)
            .map_or(0o700, |stat| stat.st_mode);
        if mode & 0o700 != 0o700 && fs::FileType::from_raw_mode(mode).is_dir() {
            self.will_change()?;
            files::change_mode(&self.root, b"work", mode & 0o777 | 0o700).doing("open up /work")?;
        }
        Ok(())
    }

    pub fn live_sandbox(&self) -> Option<&Arc<Running>> {
        self.sandboxes.iter().find(|sandbox| !sandbox.has_ended())
    }

    pub fn stop(&self) {
        self.sandboxes.iter().for_each(|sandbox| sandbox.stop());
    }

    fn refresh(&mut self) -> Result<()> {
        if self.current {
            return Ok(());
        }
        // On tmpfs, a write through a memory map need not move any time.
        if fs::fstatfs(&self.root).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC) {
            self.tree.forget_ids();
        }
        self.walk()
    }

    fn walk(&mut self) -> Result<()> {
        let _span = tracing::debug_span!("walk").entered();
        let live = self.live_sandbox().is_some();
        let walked = Walk::new(&Everything, live).refresh(self.root.as_fd(), &mut self.tree, &());
        self.or_forget(walked)?;
        self.mark_current()?;
        self.current = !live;
        Ok(())
    }

    fn mark_current(&mut self) -> Result<()> {
        (self.stamped_at, self.current) = (self.file_system_time().at("touch", &self.dir)?, true);
        Ok(())
    }

    /// Call before anything can change the files. Waits, for at most one tick of the file system's
    /// clock, until a change would get a stamp that differs from those in the tree.
    pub fn will_change(&mut self) -> Result<()> {
        self.current = false;
        while self.stamped_at != 0
            && self.file_system_time().at("touch", &self.dir)? == self.stamped_at
        {
            std::thread::sleep(std::time::Duration::from_micros(500));
        }
        self.stamped_at = 0;
        Ok(())
    }

    pub fn file_system_time(&self) -> std::io::Result<i64> {
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: fs::UTIME_NOW,
        };
        fs::utimensat(
            fs::CWD,
            &self.dir,
            &Timestamps {
                last_access: now,
                last_modification: now,
            },
            fs::AtFlags::empty(),
        )?;
        Ok(Stamp::of(&fs::stat(&self.dir)?).ctime)
    }
}

fn store_whole(objects: &Objects, root: &OwnedFd, tree: &mut Node) -> Result<Id> {
    Sink::Store(objects).put_paths(root.as_fd(), tree.unhashed(b"", &|_| true)?)?;
    let id = object::write_tree(Sink::Store(objects), tree, Form::Exact)?;
    objects.commit()?;
    Ok(id)
}
