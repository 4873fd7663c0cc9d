//! What a [`Runner`] can do. Each method hands over to the job of `run-agent-runner` that does it.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::receipt::{ExportOptions, Verification, VerifyOptions};
use crate::{
    Applied, ApplyOptions, Collected, Control, Exposure, Finding, GcOptions, Notice, Observer,
    Options, RecoveredApply, Request, Result, Rollback, RolledBack, Runner, SpriteInfo, Turn,
    TurnResult, Unfinished,
};

/// # Running turns
impl Runner {
    /// Runs a turn to its end. An agent that fails or is interrupted gives a [`Turn`] too.
    pub fn run(&self, request: &Request, options: &Options) -> Result<Turn> {
        self.context.turns().run(request, options)
    }

    /// Refuses what [`Runner::run`] would refuse as bad input, and starts nothing.
    pub fn validate(&self, request: &Request, options: &Options) -> Result<()> {
        self.context.turns().validate(request, options)
    }

    /// As [`Runner::run`], with progress and cancellation.
    pub fn run_with(
        &self,
        request: &Request,
        options: &Options,
        observer: Arc<dyn Observer>,
        control: &Control,
    ) -> Result<Turn> {
        self.context
            .turns()
            .run_with(request, options, observer, control)
    }

    /// What [`Runner::run`] would let this turn see and reach. It reads the project, and stores
    /// none of it.
    pub fn preview(&self, request: &Request, options: &Options) -> Result<Vec<Exposure>> {
        self.context.turns().preview(request, options)
    }
}

/// # The history
impl Runner {
    /// The turn with this id, or with an id that starts so.
    pub fn turn(&self, id: &str) -> Result<Turn> {
        self.context.queries().turn(id)
    }

    /// Newest first. With `dir`: only the turns of the project there, and those that had none.
    pub fn turns(&self, dir: Option<&Path>, limit: usize) -> Result<Vec<Turn>> {
        self.context.queries().turns(dir, limit)
    }

    /// The latest turn on the project at `dir`.
    pub fn latest_turn_of(&self, dir: &Path) -> Result<Option<Turn>> {
        self.context.queries().latest_turn_of(dir)
    }

    /// The latest of the turns that [`Runner::turns`] gives for `dir`. If its record is damaged,
    /// that is an error.
    pub fn latest_turn_here(&self, dir: &Path) -> Result<Option<Turn>> {
        self.context.queries().latest_turn_here(dir)
    }

    /// What `list` shows in a folder, newest first: the turns of the project there. In a folder
    /// that is no git repository and has had none, those that had no project.
    pub fn turns_here(&self, dir: &Path, limit: usize) -> Result<Vec<Turn>> {
        self.context.queries().turns_here(dir, limit)
    }

    /// The latest turn that was run with this [`Options::resume_key`]. One
    /// that was cut short, and has been salvaged, has no receipt.
    pub fn resumable(&self, key: &str) -> Result<Option<Turn>> {
        self.context.queries().resumable(key)
    }

    /// The turns whose runner died, oldest first.
    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        self.context.queries().unfinished()
    }

    /// As [`Runner::unfinished`], but each is returned only once.
    pub fn newly_unfinished(&self) -> Result<Vec<Unfinished>> {
        self.context.queries().newly_unfinished()
    }

    /// A turn's patch, for `git apply`. It is valid UTF-8.
    pub fn patch(&self, turn: &Turn) -> Result<impl Read + use<>> {
        self.context.queries().patch(turn)
    }

    /// A turn's patch for people, which `git apply` takes too. It is [`Runner::patch`], except that
    /// text in another encoding than UTF-8 is shown as its own bytes, and not as a binary hunk.
    pub fn readable_patch(&self, turn: &Turn) -> Result<Box<dyn Read>> {
        self.context.queries().readable_patch(turn)
    }

    /// A turn's stdout and stderr, if it was run with `keep_transcript`.
    pub fn output(&self, turn: &Turn) -> Result<Option<[impl Read + use<>; 2]>> {
        self.context.queries().output(turn)
    }

    /// [`Turn::result`] as a type: the sprite, the times, the artifacts and the provenance.
    pub fn result(&self, turn: &Turn) -> Result<TurnResult> {
        self.context.queries().result(turn)
    }

    /// What `--json` prints: chant's result, and ours. The patch is in it if it is small and holds
    /// no known secret.
    pub fn result_json(&self, turn: &Turn) -> Result<Value> {
        self.context.queries().result_json(turn)
    }
}

/// # Receipts
impl Runner {
    /// Verifies a stored turn, as [`verify_folder`] would its receipt.
    pub fn verify(&self, turn: &Turn, options: &VerifyOptions) -> Result<Verification> {
        self.context.receipts().verify(turn, options)
    }

    /// Writes a turn's receipt to `dir`, which must be absent or empty, unless it is that receipt
    /// already. Its bundle appears last.
    pub fn export(&self, turn: &Turn, dir: &Path, options: &ExportOptions) -> Result<()> {
        self.context.receipts().export(turn, dir, options)
    }
}

/// # Applying and undoing
impl Runner {
    /// Verifies a turn's receipt, and then changes the user's files, all or nothing.
    pub fn apply(&self, turn: &Turn, options: &ApplyOptions) -> Result<Applied> {
        self.context.applier().apply(turn, options)
    }

    /// Finishes or undoes every apply whose process was killed. [`Runner::recover`] does this, and
    /// more.
    pub fn recover_applies(&self) -> Result<Vec<RecoveredApply>> {
        self.context.applier().recover_applies()
    }

    /// Notes that the user is reading this turn's patch, for [`Runner::refuse_unless_shown`].
    pub fn note_shown(&self, turn: &Turn) -> Result<()> {
        self.context.applier().note_shown(turn)
    }

    /// For a turn that was taken by default: refuses if the user has been reading another of the
    /// project at `dir`, and has applied none since.
    pub fn refuse_unless_shown(&self, turn: &Turn, dir: &Path) -> Result<()> {
        self.context.applier().refuse_unless_shown(turn, dir)
    }

    /// Restores a turn's sprite to its state before the turn. The user's files are not touched.
    /// With `save_first`, a checkpoint is taken before that.
    pub fn rollback_turn(&self, turn: &Turn, save_first: bool) -> Result<RolledBack> {
        self.context.rollbacks().rollback_turn(turn, save_first)
    }

    /// As [`Runner::rollback_turn`], for a turn that need not be in this history.
    pub fn rollback(&self, target: Rollback, save_first: bool) -> Result<RolledBack> {
        self.context.rollbacks().rollback(target, save_first)
    }

    /// Undoes a turn whose runner died: its fresh sprite is destroyed, its reused one restored.
    pub fn rollback_unfinished(&self, turn: &Unfinished, save_first: bool) -> Result<RolledBack> {
        self.context
            .rollbacks()
            .rollback_unfinished(turn, save_first)
    }

    /// Undoes a sprite's newest turn, finished or not, if it was cut short and has this resume key.
    /// It is refused if that would undo any other turn too.
    pub fn undo_for_resume(&self, sprite: &str, resume_key: &str) -> Result<()> {
        self.context.rollbacks().undo_for_resume(sprite, resume_key)
    }
}

/// # Sprites
impl Runner {
    /// Makes a sprite that lasts until it is destroyed, with a copy of the project at `dir`.
    pub fn create_sprite(
        &self,
        name: &str,
        dir: Option<&Path>,
        lend: &[PathBuf],
    ) -> Result<Vec<Notice>> {
        self.context.named_sprites().create_sprite(name, dir, lend)
    }

    /// Every sprite of the backend, by name.
    pub fn sprites(&self) -> Result<Vec<SpriteInfo>> {
        self.context.named_sprites().sprites()
    }

    /// Destroys a sprite and its checkpoints. The history keeps its turns.
    pub fn destroy_sprite(&self, name: &str) -> Result<()> {
        self.context.named_sprites().destroy_sprite(name)
    }

    /// Takes a checkpoint, and returns its id.
    pub fn checkpoint(&self, sprite: &str, comment: &str) -> Result<String> {
        self.context.named_sprites().checkpoint(sprite, comment)
    }

    /// Runs a command in a sprite, with no checkpoint and no receipt, and returns its exit code.
    /// On a lossy backend the input is read whole first, and the output comes at the end.
    pub fn exec(
        &self,
        sprite: &str,
        argv: &[String],
        stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
        control: &Control,
    ) -> Result<i32> {
        self.context
            .named_sprites()
            .exec(sprite, argv, stdin, output, control)
    }
}

/// # Upkeep
impl Runner {
    /// Stores the work of a turn whose runner died, if it ran in a fresh sprite, and destroys that
    /// sprite unless it has more. Returns the turn, which has no receipt, unless it had done
    /// nothing.
    pub fn collect_unfinished(&self, turn: &Unfinished) -> Result<Option<Turn>> {
        self.context.salvage().collect_unfinished(turn)
    }

    /// Finishes or undoes each apply, export and change to a local sprite whose process was killed,
    /// and says what became of it. The command does this when it starts.
    pub fn recover(&self) -> Result<Vec<Notice>> {
        self.context.repairs().recover()
    }

    /// Whether this runner has passed over a damaged record, or met damaged content.
    /// [`Runner::doctor`] says more.
    pub fn has_met_damage(&self) -> bool {
        self.context.repairs().has_met_damage()
    }

    /// Probes the keys, and the backend with the agents in it. It reads the whole store, and heals
    /// what it can there. It makes one sprite, and calls no model.
    pub fn doctor(&self) -> Vec<Finding> {
        self.context.doctor().doctor()
    }

    /// Destroys this backend's left-over and old sprites, if they were made here for a turn, and
    /// removes stored content that nothing names. Work that is only in a sprite is stored first.
    pub fn gc(&self, options: &GcOptions) -> Result<Collected> {
        self.context.collector().gc(options)
    }

    /// Keeps disk use bounded without being asked: of the sprites that turns left it keeps the
    /// newest 20, for a week, and once a day it sweeps the store. It forgets no turn, and no work.
    /// The command calls this after each run; a program that runs many turns should too.
    pub fn tidy(&self) -> Result<()> {
        self.context.collector().tidy()
    }
}
