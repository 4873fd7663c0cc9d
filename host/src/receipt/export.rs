//! Writing a receipt out as a folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use super::bundle::Bundle;
use super::{BUNDLE, MANIFEST, TRANSCRIPT};
use crate::error::{Doing, Error, Result};
use crate::history::Turn;
use crate::runner::Runner;
use crate::tree::manifest;
use crate::{files, id};

/// How to export.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Export a turn that wrote down a known secret.
    pub allow_secrets: bool,
    /// Have `cosign attest-blob` sign the statement instead, with these further arguments.
    pub cosign: Option<Vec<String>>,
}

impl Runner {
    /// Writes a turn's receipt to `dir`, which must be absent or empty. Its bundle appears last.
    pub fn export(&self, turn: &Turn, dir: &Path, options: &ExportOptions) -> Result<()> {
        if !options.allow_secrets {
            turn.refuse_leaks("export")?;
        }
        let target = files::resolve(dir).at("resolve", dir)?;
        if target.exists() && !target.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            return Err(Error::invalid("DIR", format!("`{}` exists and is not an empty folder", dir.display())));
        }
        // A folder that exists is kept: it may be a mount point, or the shell's own.
        let existed = target.exists();
        let parent = target.parent().filter(|_| !existed).unwrap_or(&target);
        let staged = fs::create_dir_all(parent)
            .and_then(|()| tempfile::Builder::new().prefix(".receipt-").tempdir_in(parent))
            .at("write in", parent)?;
        let receipt = staged.path().join("receipt");
        let create = |name: &str| {
            let path = receipt.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&receipt)).and_then(|()| File::create(&path))
        };
        let write = |name: &str, bytes: &[u8]| {
            create(name).and_then(|mut file| file.write_all(bytes)).at("write", dir.join(name))
        };

        let _hold = self.store.hold()?;
        let objects = self.store.objects();
        write(TRANSCRIPT, turn.transcript.as_bytes())?;
        if let Some(tree) = turn.result_tree(&objects)? {
            write(MANIFEST, &manifest::encode(&tree))?;
        }
        for (name, id) in turn.receipt_files() {
            let mut object = objects.open(id)?;
            create(name).and_then(|mut file| id::copy(&mut object, &mut file)).at("write", dir.join(name))?;
        }
        match &options.cosign {
            None => write(BUNDLE, turn.bundle.as_bytes())?,
            Some(arguments) => {
                // Another key vouches only for what ours did.
                self.refuse_unless_authentic(turn, Vec::new(), "sign")?;
                cosign(&turn.statement()?, arguments, &staged.path().join("statement.json"), &receipt.join(BUNDLE))?;
            }
        }
        if !existed {
            return fs::rename(&receipt, &target).at("write", dir);
        }
        let mut paths = files::entries(&receipt);
        paths.sort_by_key(|path| path.ends_with(BUNDLE));
        paths
            .iter()
            .try_for_each(|path| fs::rename(path, target.join(path.file_name().unwrap_or_default())))
            .at("write", dir)
    }
}

fn cosign(statement: &str, arguments: &[String], statement_path: &Path, bundle: &Path) -> Result<()> {
    let failed = |problem: String| Error::Service { service: "cosign", problem };
    let program = files::find_program("cosign").ok_or_else(|| Error::MissingProgram {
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
    let status = command.stdout(std::io::stderr()).status().doing("run cosign")?;
    if !status.success() {
        return Err(failed(format!("it ended with {status}")));
    }
    let payload = Bundle::parse(&fs::read(bundle).at("read", bundle)?).and_then(|bundle| bundle.payload());
    if payload.map_err(|problem| failed(format!("of its bundle: {problem}")))? != statement.as_bytes() {
        return Err(failed("it signed another statement".into()));
    }
    Ok(())
}
