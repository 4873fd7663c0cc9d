//! The local backend: each sprite is a folder in the store, and each command a new Linux sandbox.
#![cfg(target_os = "linux")]

mod idle;
pub mod layout;
mod meter;
mod own_folders;
pub mod process;
mod sandbox;
mod scratch;
mod share;
mod sprite;
mod system;
mod toolchains;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use layout::Layout;
use meter::Meter;
use process::LocalProcess;
use run_agent_base::error::IoContext;
use run_agent_base::paths::WORK;
use run_agent_base::{files, id, lock};
use run_agent_project::Seed;
use run_agent_sprite::share::SharesHost;
use run_agent_sprite::workspace::{
    INSPECTION_TIME, MAX_FILE_BYTES, MAX_INSPECTION_BYTES, Workspace,
};
use run_agent_sprite::{
    Backend, BackendError, BackendResult, Capabilities, Checkpoint, Command, Contents, File,
    Network, Output, Process,
};
use run_agent_store::tree::select::{Selection, Snapshot};
use run_agent_store::{Store, checkpoints};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandbox::limits::Limits;
pub use sandbox::plan::TerminalSize;
use sandbox::plan::{self, Plan};
use scratch::Scratch;
use sprite::{Fresh, Sprite};

pub struct Local {
    store: Arc<Store>,
    /// See [`Layout::whole_root`].
    whole_root: bool,
    open: Mutex<HashMap<String, Arc<Mutex<Sprite>>>>,
}

impl Local {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            whole_root: false,
            open: Mutex::default(),
        }
    }

    /// Sprites in which any path can be written and lasts, and whose commands share a loopback, as
    /// in a virtual machine. Only a sprite's first command gives its network.
    pub fn like_machines(store: Arc<Store>) -> Self {
        Self {
            whole_root: true,
            ..Self::new(store)
        }
    }

    fn dir(&self, name: &str) -> BackendResult<PathBuf> {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            return Err(BackendError::NoSuchSprite);
        }
        Ok(self.store.path("sprites").join(name))
    }

    fn with<T>(
        &self,
        name: &str,
        act: impl FnOnce(&mut Sprite) -> BackendResult<T>,
    ) -> BackendResult<T> {
        let known = lock(&self.open).get(name).cloned();
        let sprite = match known {
            Some(sprite) => sprite,
            None => match Sprite::open(self.dir(name)?) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    return Err(BackendError::NoSuchSprite);
                }
                sprite => lock(&self.open)
                    .entry(name.into())
                    .or_insert(Arc::new(Mutex::new(sprite?)))
                    .clone(),
            },
        };
        act(&mut lock(&sprite))
    }

    fn make(&self, name: &str, seed: Option<Seed>) -> BackendResult<()> {
        let dir = self.dir(name)?;
        let taken = |errno| {
            if errno == Errno::EXIST {
                BackendError::NameTaken
            } else {
                BackendError::failed(errno)
            }
        };
        let reused = seed
            .as_ref()
            .map_or(Ok(false), |seed| idle::take(&self.store, &seed.key, &dir))
            .map_err(taken)?;
        let target = Fresh::new(seed);
        let open = || {
            let mut sprite = Sprite::open(dir.clone())?;
            sprite.reset(&self.store.objects(), &target)?;
            BackendResult::Ok(sprite)
        };
        let mut sprite = match reused.then(open) {
            Some(Ok(sprite)) => sprite,
            warm => {
                // A warm copy is only a cache, whatever is wrong with it.
                warm.map_or(Ok(()), |_| files::remove_path(&dir))?;
                rustix::fs::mkdir(&dir, Mode::RWXU).map_err(taken)?;
                Sprite::make_root(&dir)?;
                open()?
            }
        };
        if self.whole_root {
            sprite.will_change()?;
            files::make_dirs(&sprite.root, b"tmp").map_err(BackendError::failed)?;
        }
        lock(&self.open).insert(name.into(), Arc::new(Mutex::new(sprite)));
        Ok(())
    }

    pub fn start(
        &self,
        sprite: &str,
        command: &Command,
        terminal: Option<TerminalSize>,
    ) -> BackendResult<LocalProcess> {
        self.with(sprite, |sprite| {
            sprite.sandboxes.retain(|sandbox| !sandbox.has_ended());
            let limits = Limits::new(command.view.resources, &sprite.dir);
            // Beside the sprite, so that an idle folder never holds one. `gc` removes any that is
            // left.
            let mut scratch =
                Scratch::new(self.store.path(format!("cache/lent-{}", id::random_name())));
            if !command.view.read_only {
                sprite.will_change()?;
            }
            let root = sprite.root_path();
            let layout = Layout {
                root: &root,
                whole_root: self.whole_root,
                command,
                limits: &limits,
            };
            let network = match &sprite.namespaces {
                Some(namespaces) => plan::Network::Joined(namespaces.clone()),
                None if self.whole_root => plan::Network::Lasting,
                None => plan::Network::Own,
            };
            let plan = Plan {
                network,
                terminal,
                ..layout.plan(&mut scratch)?
            };
            let meter = Meter::new(
                &limits,
                [root, scratch.path().into()],
                sprite.file_system_time()?,
            );
            let mut started = sandbox::start(plan)?;
            let lasting = started.namespaces.take().map(Arc::new);
            let process =
                LocalProcess::new(started, limits, scratch, meter).doing("start a sandbox")?;
            sprite.namespaces = sprite.namespaces.take().or(lasting);
            sprite.sandboxes.push(process.running.clone());
            Ok(process)
        })
    }

    /// The sprite's `/`, for a caller that is about to read or change its files.
    pub fn root(&self, sprite: &str) -> BackendResult<OwnedFd> {
        self.with(sprite, |sprite| {
            sprite.will_change()?;
            sprite.open_up_work()?;
            Ok(sprite.root.try_clone()?)
        })
    }

    /// Opens a path as the running agent would, with `/tmp`, lent folders and read roots in view.
    fn open_inside(
        &self,
        sprite: &str,
        path: &str,
        flags: OFlags,
        resolve: ResolveFlags,
    ) -> BackendResult<OwnedFd> {
        self.with(sprite, |sprite| {
            let root = &sprite.live_sandbox().ok_or(BackendError::NoSuchFile)?.root;
            let file = files::open_in_root(root, path, flags, 0, resolve).map_err(path_error)?;
            // The host may read more there than the agent may.
            if rustix::fs::fstatfs(&file).map_err(path_error)?.f_type
                == rustix::fs::PROC_SUPER_MAGIC
            {
                return Err(BackendError::NotAFile);
            }
            Ok(file)
        })
    }
}

fn path_error(errno: Errno) -> BackendError {
    match errno {
        Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG => BackendError::NoSuchFile,
        Errno::LOOP | Errno::NXIO => BackendError::NotAFile,
        errno => BackendError::failed(std::io::Error::from(errno)),
    }
}

fn relative(path: &str) -> &[u8] {
    path.trim_start_matches('/').as_bytes()
}

/// Whatever is at the path is removed first, so that nothing is written through a link.
fn write_file(root: &OwnedFd, file: &File) -> std::io::Result<()> {
    let (folder, name) = files::split(relative(&file.path));
    let folder = match (
        &file.contents,
        files::open_beneath(root, folder, OFlags::DIRECTORY),
    ) {
        (_, Ok(folder)) => folder,
        (Contents::Absent, Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => return Ok(()),
        (_, Err(_)) => files::make_dirs(root, folder)?,
    };
    if matches!(name, b"" | b"." | b"..") {
        return Err(Errno::INVAL.into());
    }
    files::remove(folder.as_fd(), name)?;
    match &file.contents {
        Contents::Bytes(bytes) => files::create_new(&folder, name, 0o644)?.write_all(bytes),
        Contents::HostFile(source) => std::io::copy(
            &mut std::fs::File::open(source)?,
            &mut files::create_new(&folder, name, 0o644)?,
        )
        .map(drop),
        Contents::Absent => Ok(()),
    }
}

impl Backend for Local {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("local", "urn:run-agent:builder:local");
        capabilities.network = Network::Gateway;
        capabilities
    }

    fn create(&self, name: &str, _: Option<&str>) -> BackendResult<()> {
        self.make(name, None)
    }

    fn checkpoint(&self, name: &str, comment: &str) -> BackendResult<String> {
        let tree = self.with(name, |sprite| Ok(sprite.checkpoint(&self.store.objects())?))?;
        Ok(checkpoints::add(&self.store, name, comment, tree)?)
    }

    fn exec(&self, sprite: &str, command: &Command) -> BackendResult<Box<dyn Process>> {
        Ok(Box::new(self.start(sprite, command, None)?))
    }

    fn restore(&self, name: &str, checkpoint: &Checkpoint) -> BackendResult<String> {
        self.with(name, |sprite| {
            let found = checkpoints::of(&self.store, name)?
                .into_iter()
                .find(|saved| match checkpoint {
                    Checkpoint::Id(id) => saved.id == *id,
                    Checkpoint::Comment(comment) => saved.comment == *comment,
                });
            let saved = found.ok_or(BackendError::NoSuchCheckpoint)?;
            sprite.restore(&self.store.objects(), saved.tree)?;
            Ok(saved.id)
        })
    }

    fn destroy(&self, name: &str) -> BackendResult<()> {
        let dir = self.dir(name)?;
        // First, so that a later sprite of this name can never find them.
        checkpoints::forget(&self.store, name)?;
        let open = lock(&self.open).remove(name);
        if let Some(sprite) = open {
            let sprite = &mut lock(&sprite);
            sprite.stop();
            // A folder that cannot be tidied is simply not kept.
            if idle::offer(&self.store, sprite).unwrap_or(false) {
                return Ok(());
            }
        }
        Ok(files::remove_path(&dir).at("remove", &dir)?)
    }

    fn write_files(&self, sprite: &str, files: &[File]) -> BackendResult<()> {
        let root = self.root(sprite)?;
        Ok(files
            .iter()
            .try_for_each(|file| write_file(&root, file).at("write", &file.path))?)
    }

    fn read_file(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>> {
        self.with(sprite, |sprite| {
            sprite.open_up_work()?;
            // A FIFO is not even opened.
            let handle = files::open_beneath(&sprite.root, relative(path), OFlags::PATH)
                .map_err(path_error)?;
            reopen_regular(&handle, true)
        })
    }

    fn shares_host(&self) -> Option<&dyn SharesHost> {
        Some(self)
    }

    fn list(&self) -> BackendResult<Vec<String>> {
        Ok(files::entries(&self.store.path("sprites"))
            .iter()
            .filter_map(|path| Some(path.file_name()?.to_str()?.into()))
            .collect())
    }
}

/// Opens for reading what an `O_PATH` descriptor names. With `ours`, whatever its permissions.
fn reopen_regular(handle: &OwnedFd, ours: bool) -> BackendResult<Box<dyn Read + Send>> {
    let rustix::fs::Stat {
        st_mode: mode,
        st_size: size,
        ..
    } = rustix::fs::fstat(handle).map_err(path_error)?;
    if size as u64 > MAX_FILE_BYTES {
        return Err(BackendError::failed("the file is past the limit of 16 GiB"));
    }
    if !rustix::fs::FileType::from_raw_mode(mode).is_file() {
        return Err(BackendError::NotAFile);
    }
    if mode & 0o400 == 0 && ours {
        rustix::fs::chmod(files::descriptor_path(handle), files::mode(mode | 0o400))
            .map_err(path_error)?;
    }
    Ok(Box::new(std::fs::File::open(files::descriptor_path(
        handle,
    ))?))
}

impl Workspace for Local {
    fn create(&self, name: &str, _: Option<&str>, seed: Seed) -> BackendResult<()> {
        self.make(name, Some(seed))
    }

    fn snapshot(&self, sprite: &str, selection: Selection) -> BackendResult<Snapshot> {
        self.with(sprite, |sprite| {
            Ok(sprite.snapshot(&self.store.objects(), selection)?)
        })
    }

    fn inspect(
        &self,
        sprite: &str,
        script: &str,
        confine: &dyn Fn(&mut Command),
    ) -> BackendResult<Vec<u8>> {
        let mut command = Command::new(["sh", "-s"], WORK);
        confine(&mut command);
        // Nothing that the agent planted can then change the files, so they need no second walk.
        (command.view.read_only, command.view.lent) = (true, Vec::new());
        let mut process = self.start(sprite, &command, None)?;
        process.write(script.as_bytes());
        let output = Output::up_to(MAX_INSPECTION_BYTES as usize, &mut process, INSPECTION_TIME)?;
        if output.code == 0 {
            Ok(output.stdout)
        } else {
            Err(output.into_failure())
        }
    }

    fn resolve(&self, sprite: &str, path: &str) -> BackendResult<String> {
        let handle = self.open_inside(sprite, path, OFlags::PATH, ResolveFlags::empty())?;
        // For a file in another mount namespace, the kernel gives the path from that one's root.
        std::fs::read_link(files::descriptor_path(&handle))?
            .into_string()
            .map_err(|_| BackendError::NoSuchFile)
    }

    fn open_resolved(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>> {
        reopen_regular(
            &self.open_inside(sprite, path, OFlags::PATH, ResolveFlags::NO_SYMLINKS)?,
            false,
        )
    }

    fn restock(&self, sprite: &str) -> BackendResult<()> {
        self.with(sprite, |sprite| Ok(sprite.restock(&self.store.objects())?))
    }

    fn is_private(&self) -> bool {
        true
    }

    fn release(&self, sprite: &str) {
        let open = lock(&self.open).remove(sprite);
        // Without its cache, the sprite's next user only has more to read.
        let _ = open.map(|sprite| lock(&sprite).save());
    }
}
