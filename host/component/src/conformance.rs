//! One suite for every backend, built in or your own. Its commands run as turns, through the
//! component, so a lossy backend is held to the same exact results as any other.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use run_agent_base::id;
use run_agent_base::id::Id;
use run_agent_sprite::fake::{Behaviour, Fake};
use run_agent_sprite::{Backend, BackendError, Checkpoint, File};
use serde_json::Value;

use crate::Component;
use crate::wit::turns::{RollbackRequest, Settings};
use crate::wit::types::{Outcome, Request, Status};

const BOTH_STREAMS: &str =
    r"printf 'out\377\n'; printf err >&2; printf 'made\000' >/work/output; exit 7";
const ECHO: &str = "cat";
const FLOOD: &str = "head -c 3000000 /dev/zero";
const HANG: &str = "printf half >/work/output; sleep 300";
const ONCE: &str = "printf x >>/work/count";

type Case = fn(&Subject) -> Result<()>;

const CASES: [(&str, Case); 9] = [
    ("files are exact", files_are_exact),
    (
        "a missing file is not a missing sprite",
        missing_things_are_told_apart,
    ),
    (
        "a name is taken until its sprite is destroyed",
        names_are_unique,
    ),
    (
        "a restore is exact, by id and by comment",
        restores_are_exact,
    ),
    (
        "streams, exit code and artifact are exact",
        outcomes_are_exact,
    ),
    (
        "a large input and output are whole",
        large_streams_are_whole,
    ),
    ("a command runs once", commands_run_once),
    (
        "a deadline kills, and keeps the partial work",
        deadlines_kill,
    ),
    ("a turn is rolled back from its result", turns_roll_back),
];

/// Runs every case in a sprite of its own, which it destroys. Returns a line for each that failed.
pub fn run(backend: Arc<dyn Backend>) -> Vec<String> {
    let run_case = |case: Case| {
        let subject = Subject {
            backend: backend.clone(),
            component: Component::embedded()?,
            sprite: format!("conformance-{}", id::random_name()),
        };
        backend.create(&subject.sprite, None).context("create")?;
        case(&subject).and(backend.destroy(&subject.sprite).context("destroy"))
    };
    CASES
        .into_iter()
        .filter_map(|(name, case)| {
            run_case(case)
                .err()
                .map(|error| format!("{name}: {error:#}"))
        })
        .collect()
}

/// A fake that knows what the suite's commands do.
pub fn scripted_fake() -> Fake {
    Fake::scripted(|command| {
        let writes = |path: &str, bytes: &[u8]| [(path.to_owned(), bytes.to_vec())].into();
        let nothing = Behaviour::default();
        match command.argv.last().map_or_default(String::as_str) {
            BOTH_STREAMS => Behaviour {
                stdout: b"out\xff\n".into(),
                stderr: b"err".into(),
                exit_code: 7,
                writes: writes("/work/output", b"made\0"),
                ..nothing
            },
            ECHO => Behaviour {
                echoes: true,
                ..nothing
            },
            FLOOD => Behaviour {
                stdout: vec![0; 3_000_000],
                ..nothing
            },
            HANG => Behaviour {
                hangs: true,
                writes: writes("/work/output", b"half"),
                ..nothing
            },
            ONCE => Behaviour {
                writes: writes("/work/count", b"x"),
                ..nothing
            },
            _ => Behaviour {
                exit_code: 127,
                ..nothing
            },
        }
    })
}

struct Subject {
    backend: Arc<dyn Backend>,
    component: Component,
    sprite: String,
}

impl Subject {
    fn write(&self, files: &[File]) -> Result<()> {
        self.backend
            .write_files(&self.sprite, files)
            .context("write")
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, BackendError> {
        let mut bytes = Vec::new();
        self.backend
            .read_file(&self.sprite, path)?
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn expect_file(&self, path: &str, expected: Result<&[u8], BackendError>) -> Result<()> {
        let found = self.read(path);
        ensure!(
            found == expected.clone().map(Into::into),
            "{path} gave {:?}, not {:?}",
            found.map(Id::of),
            expected.map(Id::of)
        );
        Ok(())
    }

    /// The outcome, and its transcript.
    fn turn(&self, command: &str, prompt: &str, timeout_ms: u64) -> Result<(Outcome, Value)> {
        let capabilities = self.backend.capabilities();
        let settings = Settings {
            lossy: capabilities.lossy,
            timeout_ms,
            ..self
                .component
                .default_settings("conformance", &capabilities.builder_id)?
        };
        let request = Request {
            sprite_name: Some(self.sprite.clone()),
            ..Request::new(command, prompt)
        };
        let outcome = self
            .component
            .run(self.backend.clone(), &request, &settings)?;
        let transcript = serde_json::from_str(&outcome.transcript)?;
        Ok((outcome, transcript))
    }

    fn expect_stdout(&self, command: &str, prompt: &str, stdout: &[u8]) -> Result<()> {
        let (outcome, transcript) = self.turn(command, prompt, PATIENCE_MS)?;
        ensure!(
            outcome.result.turn.status == Status::Completed
                && transcript["stdoutDigest"] == Id::of(stdout).digest(),
            "`{command}` gave {transcript}"
        );
        Ok(())
    }
}

const PATIENCE_MS: u64 = 120_000;

fn files_are_exact(subject: &Subject) -> Result<()> {
    let every_byte: Vec<u8> = (0..=255).cycle().take(700_001).collect();
    let odd = "/work/new folder/a+b&c=d;e%20é?#.bin";
    subject.write(&[
        File::new(odd, &*every_byte),
        File::new("/work/empty", ""),
        File::new("/work/twice", "a long first text"),
    ])?;
    subject.write(&[File::new("/work/twice", "short")])?;
    subject.expect_file(odd, Ok(&every_byte))?;
    subject.expect_file("/work/empty", Ok(b""))?;
    subject.expect_file("/work/twice", Ok(b"short"))?;
    subject.expect_file("/work/new folder", Err(BackendError::NotAFile))?;
    subject.write(&[
        File::absent("/work/new folder"),
        File::absent("/work/never/there"),
    ])?;
    subject.expect_file(odd, Err(BackendError::NoSuchFile))
}

fn missing_things_are_told_apart(subject: &Subject) -> Result<()> {
    subject.expect_file("/work/nothing", Err(BackendError::NoSuchFile))?;
    let (backend, absent) = (&subject.backend, format!("{}-absent", subject.sprite));
    let errors = [
        backend.read_file(&absent, "/work/nothing").err(),
        backend.checkpoint(&absent, "c").err(),
        backend.restore(&absent, &Checkpoint::Id("v1".into())).err(),
    ];
    ensure!(
        errors
            .iter()
            .all(|error| *error == Some(BackendError::NoSuchSprite)),
        "a missing sprite gave {errors:?}"
    );
    backend
        .destroy(&absent)
        .context("destroying a missing sprite")
}

fn names_are_unique(subject: &Subject) -> Result<()> {
    let (backend, name) = (&subject.backend, format!("{}-named", subject.sprite));
    // Whether a lost reply's sprite is ours cannot be known from a name that anybody could choose.
    ensure!(
        matches!(
            backend.create(&name, None),
            Ok(()) | Err(BackendError::NameTaken)
        ),
        "create failed"
    );
    backend.write_files(&name, &[File::new("/work/kept", "yes")])?;
    let again = backend.create(&name, None);
    let kept = backend.read_file(&name, "/work/kept").is_ok();
    backend.destroy(&name)?;
    ensure!(
        again == Err(BackendError::NameTaken) && kept,
        "a second create gave {again:?}"
    );
    ensure!(
        backend.read_file(&name, "/work/kept").err() == Some(BackendError::NoSuchSprite),
        "the sprite outlived its destroy"
    );
    Ok(())
}

fn restores_are_exact(subject: &Subject) -> Result<()> {
    let (backend, sprite) = (&subject.backend, &subject.sprite);
    subject.write(&[File::new("/work/a", "one"), File::new("/work/gone", "here")])?;
    let first = backend.checkpoint(sprite, "same")?;
    subject.write(&[
        File::new("/work/a", "two"),
        File::absent("/work/gone"),
        File::new("/work/d/new", "new"),
    ])?;
    let second = backend.checkpoint(sprite, "same")?;
    ensure!(first != second, "two checkpoints are both {first}");

    ensure!(
        backend.restore(sprite, &Checkpoint::Id(first.clone()))? == first,
        "another checkpoint was restored"
    );
    subject.expect_file("/work/a", Ok(b"one"))?;
    subject.expect_file("/work/gone", Ok(b"here"))?;
    subject.expect_file("/work/d/new", Err(BackendError::NoSuchFile))?;
    backend.restore(sprite, &Checkpoint::Comment("same".into()))?;
    subject.expect_file("/work/a", Ok(b"two"))?;
    for unknown in [
        Checkpoint::Id("v999".into()),
        Checkpoint::Comment("never".into()),
    ] {
        let restored = backend.restore(sprite, &unknown);
        ensure!(
            restored == Err(BackendError::NoSuchCheckpoint),
            "{unknown:?} gave {restored:?}"
        );
    }
    subject.expect_file("/work/a", Ok(b"two"))
}

fn outcomes_are_exact(subject: &Subject) -> Result<()> {
    let (outcome, transcript) = subject.turn(BOTH_STREAMS, "", PATIENCE_MS)?;
    let digests = [
        &transcript["stdoutDigest"],
        &transcript["stderrDigest"],
        &transcript["artifacts"][0]["digest"],
    ];
    let expected = [&b"out\xff\n"[..], b"err", b"made\0"].map(|bytes| Id::of(bytes).digest());
    ensure!(
        outcome.result.turn.exit_code == Some(7)
            && digests
                .iter()
                .zip(&expected)
                .all(|(found, expected)| *found == expected),
        "it gave {transcript}"
    );
    let (next, _) = subject.turn(ECHO, "", PATIENCE_MS)?;
    ensure!(
        next.result.files.is_empty(),
        "the next turn took this one's artifact for its own"
    );
    Ok(())
}

fn large_streams_are_whole(subject: &Subject) -> Result<()> {
    let prompt = "-é\r\n".repeat(60_000);
    subject.expect_stdout(ECHO, &prompt, prompt.as_bytes())?;
    subject.expect_stdout(FLOOD, "", &vec![0; 3_000_000])
}

fn commands_run_once(subject: &Subject) -> Result<()> {
    subject.expect_stdout(ONCE, "", b"")?;
    subject.expect_file("/work/count", Ok(b"x"))
}

fn deadlines_kill(subject: &Subject) -> Result<()> {
    let (outcome, transcript) = subject.turn(HANG, "", 2000)?;
    let turn = &outcome.result.turn;
    ensure!(
        (turn.status, turn.exit_code) == (Status::Interrupted, None)
            && transcript["artifacts"][0]["digest"] == Id::of("half").digest(),
        "it gave {transcript}"
    );
    Ok(())
}

fn turns_roll_back(subject: &Subject) -> Result<()> {
    subject.write(&[File::new("/work/output", "earlier")])?;
    let (outcome, _) = subject.turn(BOTH_STREAMS, "p", PATIENCE_MS)?;
    subject.component.rollback(
        subject.backend.clone(),
        &RollbackRequest {
            saved: Some(outcome.result),
            sprite_name: None,
            checkpoint_comment: None,
        },
    )?;
    subject.expect_file("/work/output", Ok(b"earlier"))?;
    subject.expect_file("/work/prompt", Err(BackendError::NoSuchFile))
}
