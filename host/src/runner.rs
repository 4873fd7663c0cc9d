//! The entry point: a store, a backend and the component.

use std::io::{BufWriter, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use crate::backend::fake::Fake;
use crate::backend::fly::Fly;
use crate::backend::scripted::Scripted;
use crate::backend::workspace::{Inert, Workspace};
use crate::backend::{Backend, Capabilities, Network};
use crate::component::Component;
use crate::error::{Doing, Error, Result};
use crate::history::{Changes, Turn, Unfinished};
use crate::id::Id;
use crate::project::Location;
use crate::receipt::key::Signer;
use crate::store::Store;
use crate::tree::diff;
use crate::tree::patch::{self, FileChange, OtherEncodings};

/// The result JSON leaves out a larger patch.
const MAX_INLINE_DIFF_BYTES: u64 = 1 << 20;

/// The backends that are built in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    /// A Linux sandbox on this machine.
    #[default]
    Local,
    /// Fly Sprites, by SPRITES_API_TOKEN and SPRITES_BASE_URL.
    Fly,
    /// In memory. It runs nothing.
    Fake,
}

/// Runs turns, and keeps their history. Clones share everything, and any thread may use one.
#[derive(Clone)]
pub struct Runner {
    pub(crate) store: Arc<Store>,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) workspace: Arc<dyn Workspace>,
    pub(crate) capabilities: Capabilities,
    component: Option<Component>,
    signer: Arc<OnceLock<Arc<Signer>>>,
}

impl Runner {
    /// `RUN_AGENT_HOME`, or `run-agent` in the XDG data folder.
    pub fn default_home() -> Result<PathBuf> {
        Store::default_home()
    }

    /// Opens or makes the store in `home`. The backend is the local one; off Linux, its turns are errors.
    pub fn open(home: &Path) -> Result<Self> {
        let store = Arc::new(Store::open(home)?);
        let (backend, workspace): (Arc<dyn Backend>, Arc<dyn Workspace>) = cfg_select! {
            target_os = "linux" => {{
                let local = Arc::new(crate::backend::local::Local::new(store.clone()));
                (local.clone(), local)
            }}
            _ => {{
                let backend = Arc::new(crate::backend::unsupported::Unsupported);
                (backend.clone(), Arc::new(Inert { backend, store: store.clone() }))
            }}
        };
        let capabilities = backend.capabilities();
        Ok(Self { store, backend, workspace, capabilities, component: None, signer: Arc::default() })
    }

    /// Uses a built-in backend.
    pub fn with_kind(self, kind: BackendKind) -> Result<Self> {
        match kind {
            #[cfg(target_os = "linux")]
            BackendKind::Local => {
                let local = Arc::new(crate::backend::local::Local::new(self.store.clone()));
                Ok(Self { capabilities: local.capabilities(), backend: local.clone(), workspace: local, ..self })
            }
            #[cfg(not(target_os = "linux"))]
            BackendKind::Local => Err(crate::backend::unsupported::Unsupported::error()),
            BackendKind::Fly => Ok(self.with_backend(Arc::new(Fly::from_env()?))),
            BackendKind::Fake => Ok(self.with_backend(Arc::new(Fake::default()))),
        }
    }

    /// Uses a backend of your own.
    pub fn with_backend(self, backend: Arc<dyn Backend>) -> Self {
        let capabilities = backend.capabilities();
        let workspace: Arc<dyn Workspace> = match capabilities.network {
            Network::Absent => Arc::new(Inert { backend: backend.clone(), store: self.store.clone() }),
            _ => Arc::new(Scripted { backend: backend.clone(), store: self.store.clone() }),
        };
        Self { backend, workspace, capabilities, ..self }
    }

    /// Uses another build of the component, or other limits on it.
    pub fn with_component(self, component: Component) -> Self {
        Self { component: Some(component), ..self }
    }

    /// The backend in use.
    pub fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    /// The component in use.
    pub fn component(&self) -> Result<Component> {
        self.component.clone().map_or_else(Component::embedded, Ok)
    }

    /// The store's folder.
    pub fn home(&self) -> &Path {
        self.store.home()
    }

    pub(crate) fn signer(&self) -> Result<Arc<Signer>> {
        if let Some(signer) = self.signer.get() {
            return Ok(signer.clone());
        }
        let signer = Arc::new(Signer::load_or_make(self.home())?);
        Ok(self.signer.get_or_init(|| signer).clone())
    }

    /// The signing key's public half, as PEM. The key is made on first use.
    pub fn public_key(&self) -> Result<String> {
        Ok(self.signer()?.public_key().to_pem())
    }

    /// The turn with this id, or with an id that starts so.
    pub fn turn(&self, id: &str) -> Result<Turn> {
        let found = self.store.turn_by_prefix(id);
        if let Err(Error::NoSuchTurn(_)) = found
            && let Some(turn) = self.unfinished()?.into_iter().find(|turn| !id.is_empty() && turn.id.starts_with(id))
        {
            return Err(Error::UnfinishedTurn(turn.id));
        }
        found
    }

    /// Newest first. With `dir`: only the turns of the project there, and those that had none.
    pub fn turns(&self, dir: Option<&Path>, limit: usize) -> Result<Vec<Turn>> {
        let project = dir.map(Location::find).transpose()?;
        self.store.turns(project.as_ref().map(|location| location.root.as_path()), limit)
    }

    /// The latest turn on the project at `dir`.
    pub fn latest_turn_of(&self, dir: &Path) -> Result<Option<Turn>> {
        self.store.latest_turn(&Location::find(dir)?.root, false)
    }

    /// The latest of the turns that [`Runner::turns`] gives for `dir`. If its record is damaged, that is an error.
    pub fn latest_turn_here(&self, dir: &Path) -> Result<Option<Turn>> {
        self.store.latest_turn(&Location::find(dir)?.root, true)
    }

    /// What `list` shows in a folder, newest first: the turns of the project there. In a folder that
    /// is no git repository and has had none, those that had no project.
    pub fn turns_here(&self, dir: &Path, limit: usize) -> Result<Vec<Turn>> {
        let location = Location::find(dir)?;
        let own = self.store.turns_of(&location.root, limit)?;
        if own.is_empty() && !location.is_git { self.store.turns(Some(&location.root), limit) } else { Ok(own) }
    }

    /// The latest turn that was run with this [`Options::resume_key`](crate::Options::resume_key). One
    /// that was cut short, and has been salvaged, has no receipt.
    pub fn resumable(&self, key: &str) -> Result<Option<Turn>> {
        self.store.turn_by_resume_key(key)
    }

    /// The turns whose runner died, oldest first.
    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        self.store.abandoned()
    }

    /// As [`Runner::unfinished`], but each is returned only once.
    pub fn newly_unfinished(&self) -> Result<Vec<Unfinished>> {
        let mut turns = self.unfinished()?;
        turns.retain(|turn| !turn.reported);
        for turn in &turns {
            // On a full disk it is merely reported again.
            let _ = self.store.save_unfinished(&Unfinished { reported: true, ..turn.clone() });
        }
        Ok(turns)
    }

    pub(crate) fn open_object(&self, id: Id) -> Result<crate::store::ObjectReader> {
        // Once it is open, a pack can be read even if `gc` removes it.
        let _hold = self.store.hold()?;
        self.store.objects().open(id)
    }

    /// A turn's patch, for `git apply`. It is valid UTF-8.
    pub fn patch(&self, turn: &Turn) -> Result<impl Read + use<>> {
        let id = turn.changes.as_ref().ok_or_else(|| Error::NoProject(turn.id.clone()))?.patch;
        // It is checked first, since whoever reads it may act on its start before they reach its end.
        self.mending_turn(turn, || {
            std::io::copy(&mut self.open_object(id)?, &mut std::io::sink()).doing("read the patch")
        })?;
        self.open_object(id)
    }

    /// A turn's patch for people, which `git apply` takes too. It is [`Runner::patch`], except that
    /// text in another encoding than UTF-8 is shown as its own bytes, and not as a binary hunk.
    pub fn readable_patch(&self, turn: &Turn) -> Result<Box<dyn Read>> {
        let is_other_encoding = |file: &FileChange| file.binary && file.added + file.removed > 0;
        let Some(trees) = turn.changes.as_ref().filter(|changes| changes.files.iter().any(is_other_encoding)) else {
            return Ok(Box::new(self.patch(turn)?));
        };
        self.mending_turn(turn, || self.patch_with_lines(turn, trees))
    }

    fn patch_with_lines(&self, turn: &Turn, trees: &Changes) -> Result<Box<dyn Read>> {
        const WRITING: &str = "write the patch";
        let _hold = self.store.hold()?;
        let objects = self.store.objects();
        let changes = diff::between_stored(&objects, trees.base_tree, trees.result_tree)?;
        let mut file = BufWriter::new(tempfile::tempfile_in(self.store.path("cache")).doing(WRITING)?);
        patch::write(&objects, &changes, turn.object_format, OtherEncodings::Lines, &|| false, &mut file)?;
        let mut file = file.into_inner().map_err(|error| error.into_error()).doing(WRITING)?;
        file.rewind().doing(WRITING)?;
        Ok(Box::new(file))
    }

    /// A turn's stdout and stderr, if it was run with `keep_transcript`.
    pub fn output(&self, turn: &Turn) -> Result<Option<[impl Read + use<>; 2]>> {
        turn.output.map(|[stdout, stderr]| Ok([self.open_object(stdout)?, self.open_object(stderr)?])).transpose()
    }

    /// What `--json` prints: chant's result, and ours. The patch is in it if it is small and holds
    /// no known secret.
    pub fn result_json(&self, turn: &Turn) -> Result<Value> {
        let mut result = turn.result.clone();
        if let Some(changes) = turn.changes.as_ref().filter(|_| turn.leaks.is_empty()) {
            let small = self.mending_turn(turn, || {
                let patch = self.open_object(changes.patch)?;
                (patch.remaining() <= MAX_INLINE_DIFF_BYTES).then(|| patch.into_bytes()).transpose()
            })?;
            if let Some(patch) = small {
                result["artifacts"]["diff"] = String::from_utf8_lossy_owned(patch).into();
            }
        }
        for (key, value) in [
            ("id", json!(turn.id)),
            ("backend", json!(turn.backend)),
            ("answer", json!(turn.answer)),
            ("failure", json!(turn.failure)),
            ("stopped", json!(turn.stopped)),
            ("changes", json!(turn.changes)),
            ("usage", json!(turn.usage)),
            ("check", json!(turn.check)),
            ("notices", json!(turn.notices)),
        ] {
            result[key] = value;
        }
        Ok(result)
    }
}
