//! Writing a receipt out as a folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::{files, id};
use run_agent_component::Component;
use run_agent_store::{Intent, Store};
use serde::{Deserialize, Serialize};

use super::{
    BUNDLE, MANIFEST, PublicKey, TRANSCRIPT, Verdict, VerifyOptions, manifest, verify_folder,
};
use crate::history::{Notice, Turn};
use crate::receipt::verify::Receipts;

/// In the staging folder: the receipt while it is being written, and once it is whole.
const PARTIAL: &str = "partial";
const WHOLE: &str = "whole";

/// How to export.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Export a turn that wrote down a known secret.
    pub allow_secrets: bool,
    /// Have `cosign attest-blob` sign the statement instead, with these further arguments.
    pub cosign: Option<Vec<String>>,
    /// Write only the patch and the artifacts, which a turn with no receipt has too.
    pub unsigned: bool,
}

/// Its subject is the target's path.
#[derive(Serialize, Deserialize)]
struct Export {
    target: PathBuf,
    /// In the target if that exists, since it may be a mount point or a shell's own folder. Else
    /// beside it.
    stage: PathBuf,
}

impl Intent for Export {
    const KIND: &str = "export";
}

impl Export {
    /// Moves a whole receipt into place, and throws any other away. It can be repeated.
    fn settle(&self) -> Result<()> {
        let whole = self.stage.join(WHOLE);
        if whole.try_exists().at("read", &whole)? {
            self.move_in(&whole).at("write", &self.target)?;
        }
        files::remove_path(&self.stage).at("remove", &self.stage)
    }

    fn move_in(&self, whole: &Path) -> std::io::Result<()> {
        if !self.stage.starts_with(&self.target) {
            return match fs::rename(whole, &self.target) {
                // The user has put something else there since.
                Err(_) if self.target.exists() => Ok(()),
                renamed => renamed,
            };
        }
        let mut names = fs::read_dir(whole)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<std::io::Result<Vec<_>>>()?;
        names.sort_by_key(|name| name == BUNDLE);
        names.retain(|name| !self.target.join(name).exists());
        names
            .iter()
            .try_for_each(|name| fs::rename(whole.join(name), self.target.join(name)))
    }
}

/// The caller has the target's lock.
fn settle(store: &Store, target: &str) -> Result<()> {
    for record in store.intents::<Export>(Some(target))?.into_iter().flatten() {
        record.intent.settle()?;
        store.drop_intent(record.number)?;
    }
    Ok(())
}

/// Settles every export whose process is gone, and says which could not be.
pub(crate) fn settle_all(store: &Store) -> Result<Vec<Notice>> {
    let problem_with = |(target, _lock): (String, _)| {
        let error = settle(store, &target).err()?;
        Some(Notice::new(
            "export.unsettled",
            format!("The export to `{target}` was cut short. {error}"),
        ))
    };
    Ok(store
        .abandoned_subjects::<Export>()?
        .into_iter()
        .filter_map(problem_with)
        .collect())
}

impl Receipts<'_> {
    pub fn export(&self, turn: &Turn, dir: &Path, options: &ExportOptions) -> Result<()> {
        if !options.unsigned {
            turn.refuse_without_receipt()?;
        }
        if !options.allow_secrets {
            turn.refuse_leaks("export")?;
        }
        let target = files::resolve(dir).at("resolve", dir)?;
        let subject = target
            .to_str()
            .ok_or_else(|| Error::invalid("DIR", "its path is not UTF-8"))?
            .to_owned();
        // An export is the way out of a store whose disk is full, so it goes on with no lock or
        // record there.
        let lock = self.context.store.lock(&Export::lock_name(&subject)).ok();
        if lock.is_some() {
            settle(&self.context.store, &subject)?;
        }
        let existed = target.try_exists().at("read", dir)?;
        if existed
            && !target
                .read_dir()
                .is_ok_and(|mut entries| entries.next().is_none())
        {
            let is_done = options.cosign.is_none() && self.is_receipt_of(turn, &target)?;
            let problem = format!("`{}` exists and is not an empty folder", dir.display());
            return is_done.ok_or_else(|| Error::invalid("DIR", problem));
        }
        let parent = target.parent().filter(|_| !existed).unwrap_or(&target);
        let export = Export {
            stage: parent.join(format!(".receipt-{}", id::random_name())),
            target: target.clone(),
        };
        let record = lock
            .as_ref()
            .and_then(|_| self.context.store.intend(&subject, &export).ok());
        let written = self
            .context
            .repairs()
            .mending_turn(turn, || self.stage_receipt(turn, &export.stage, options));
        let settled = export.settle();
        if let (Some(record), Ok(())) = (record, &settled) {
            // The next command finds nothing left to do.
            let _ = self.context.store.drop_intent(record);
        }
        written.and(settled)
    }

    fn is_receipt_of(&self, turn: &Turn, dir: &Path) -> Result<bool> {
        let is_same = |file| {
            files::read_at_most(file, turn.bundle.len() as u64)
                .is_ok_and(|read| read == turn.bundle.as_bytes())
        };
        let options = VerifyOptions {
            keys: PublicKey::own_in(self.context.home(), &self.context.environment)?,
            ..VerifyOptions::default()
        };
        Ok(File::open(dir.join(BUNDLE)).is_ok_and(is_same)
            && verify_folder(dir, &options)?.verdict != Verdict::Forged)
    }

    fn stage_receipt(&self, turn: &Turn, stage: &Path, options: &ExportOptions) -> Result<()> {
        let receipt = stage.join(PARTIAL);
        fs::create_dir_all(&receipt).at("write in", stage.parent().unwrap_or(stage))?;
        let create = |name: &str| {
            let path = receipt.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&receipt)).and_then(|()| File::create(&path))
        };
        let write = |name: &str, bytes: &[u8]| {
            create(name)
                .and_then(|mut file| file.write_all(bytes))
                .at("write", name)
        };

        let _hold = self.context.store.hold()?;
        let objects = self.context.store.objects();
        for (name, id) in turn.receipt_files() {
            let mut object = objects.open(id)?;
            create(name)
                .and_then(|mut file| id::copy(&mut object, &mut file))
                .at("write", name)?;
        }
        if !options.unsigned {
            write(TRANSCRIPT, turn.transcript.as_bytes())?;
            if let Some(tree) = turn.result_tree(&objects)? {
                write(
                    MANIFEST,
                    &manifest::encode(&self.context.component()?, &tree)?,
                )?;
            }
            match &options.cosign {
                None => write(BUNDLE, turn.bundle.as_bytes())?,
                Some(arguments) => {
                    // Another key vouches only for what ours did.
                    self.refuse_unless_authentic(turn, Vec::new(), "sign")?;
                    cosign(
                        &self.context.environment,
                        &turn.statement()?,
                        arguments,
                        &stage.join("statement.json"),
                        &receipt.join(BUNDLE),
                    )?;
                }
            }
        }
        fs::rename(&receipt, stage.join(WHOLE)).at("write in", stage)
    }
}

fn cosign(
    environment: &Environment,
    statement: &str,
    arguments: &[String],
    statement_path: &Path,
    bundle: &Path,
) -> Result<()> {
    let failed = |problem: String| Error::Service {
        service: "cosign",
        problem,
    };
    let program = environment
        .find_program("cosign")
        .ok_or_else(|| Error::MissingProgram {
            program: "cosign".into(),
            install: "conda install -c conda-forge cosign".into(),
        })?;
    fs::write(statement_path, statement).at("write", statement_path)?;
    let mut command = Command::new(program);
    command
        .args(["attest-blob", "--yes", "--statement"])
        .arg(statement_path)
        .arg("--bundle")
        .arg(bundle)
        .args(arguments);
    let status = command
        .stdout(std::io::stderr())
        .status()
        .doing("run cosign")?;
    if !status.success() {
        return Err(failed(format!("it ended with {status}")));
    }
    let payload = Component::embedded()?.peek_in_bundle(&fs::read(bundle).at("read", bundle)?)?;
    if payload.map_err(|problem| failed(format!("of its bundle: {problem}")))?
        != statement.as_bytes()
    {
        return Err(failed("it signed another statement".into()));
    }
    Ok(())
}
