//! Verification. The host reads and hashes the files; the component checks the signature, and
//! judges the rest.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_component::Component;
use run_agent_component::wit::receipts;
use run_agent_component::wit::receipts::{Claims, Policy, Receipt, ReceiptFile};
use run_agent_project::compare::{Attested, Comparison};
use run_agent_project::git::revision;
use run_agent_project::{Location, compare};
use run_agent_sprite::workspace::MAX_FILE_BYTES;
use run_agent_store::tree::{Node, patch};
use serde::Serialize;

use super::manifest::{self, MAX_MANIFEST_BYTES};
use super::{BUNDLE, MANIFEST, PATCH, PublicKey, TRANSCRIPT};
use crate::Context;
use crate::history::Turn;

const MAX_FILES: usize = 2000;
const MAX_BUNDLE_BYTES: u64 = 8 << 20;

/// What to demand of a receipt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// The keys to trust. For a stored turn, none means the user's own.
    pub keys: Vec<PublicKey>,
    /// A folder that must be exactly the attested result.
    pub tree: Option<PathBuf>,
    /// A git revision whose files the turn must have started from. It is looked up in `tree`'s
    /// repository, or else the current folder's.
    pub base: Option<String>,
    /// The command that must have been the check, and passed.
    pub require_check: Option<String>,
    /// Let a failed or interrupted turn, or a failed check that is not required, pass.
    pub allow_failed: bool,
    /// Let a turn on the fake backend pass.
    pub allow_fake: bool,
}

/// What a receipt comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// It is authentic, and meets every demand.
    Passed,
    /// It is authentic, but the turn failed or is not the one that was demanded.
    Rejected,
    /// No trusted key signed it, or its files are not the ones that were signed for.
    Forged,
}

/// One reason why a receipt does not pass.
#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    /// The file, path or field at fault.
    pub subject: String,
    /// What is wrong with it.
    pub message: String,
}

/// The outcome of verification.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Verification {
    /// What it comes to.
    pub verdict: Verdict,
    /// Empty if it passed.
    pub problems: Vec<Problem>,
    /// Untracked paths in the tree that were not compared, though no attested ignore file covers
    /// them, since the turn left them out too: secrets, and what the user's own rules ignore.
    pub overlooked: Vec<String>,
    /// Present if it is authentic.
    pub attestation_ref: Option<String>,
    #[serde(skip)]
    claims: Option<Claims>,
}

fn problem(subject: &str, message: impl ToString) -> Problem {
    Problem {
        subject: subject.into(),
        message: message.to_string(),
    }
}

impl Verification {
    fn forged(problems: Vec<Problem>) -> Self {
        Self {
            verdict: Verdict::Forged,
            problems,
            overlooked: Vec::new(),
            attestation_ref: None,
            claims: None,
        }
    }
}

/// A receipt's files, from a folder or from the store.
#[derive(Default)]
struct Contents {
    transcript: Option<Vec<u8>>,
    files: Vec<ReceiptFile>,
    tree: Option<Node>,
    /// What the history says that the turn started from.
    recorded_base: Option<Id>,
    /// See [`patch_headers`]. They are read only if a folder is to be compared.
    patch_headers: HashSet<Vec<u8>>,
}

/// Why a receipt could not be read.
enum Unread {
    /// The receipt is at fault.
    Forged(Problem),
    /// This machine is.
    Failed(Error),
}

impl From<Problem> for Unread {
    fn from(problem: Problem) -> Self {
        Self::Forged(problem)
    }
}

impl From<Error> for Unread {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Unread {
    fn into_verification(self) -> Result<Verification> {
        match self {
            Self::Forged(problem) => Ok(Verification::forged(vec![problem])),
            Self::Failed(error) => Err(error),
        }
    }
}

/// Verifies an exported receipt. It needs no store and no network.
pub fn verify_folder(dir: &Path, options: &VerifyOptions) -> Result<Verification> {
    let folder = files::open_root(dir)
        .map_err(|error| Error::invalid("DIR", format!("`{}`: {error}", dir.display())))?;
    let component = Component::embedded()?;
    match gather(&component, &folder, options) {
        Ok((statement, contents)) => judge(&component, statement, contents, options, Some(dir)),
        Err(failure) => failure.into_verification(),
    }
}

/// The statement, and what lies beside it. Nothing else is read until the signature holds.
fn gather(
    component: &Component,
    folder: &OwnedFd,
    options: &VerifyOptions,
) -> Result<(Vec<u8>, Contents), Unread> {
    let whole = |name, limit| read(folder, name, limit, |file| files::read_at_most(file, limit));
    let bundle =
        whole(BUNDLE, MAX_BUNDLE_BYTES)?.ok_or_else(|| problem(BUNDLE, "it is missing"))?;
    let statement = statement_of(component, &bundle, &options.keys)?;
    let said = String::from_utf8_lossy(&statement);
    let mut contents = Contents {
        transcript: whole(TRANSCRIPT, MAX_BUNDLE_BYTES)?,
        ..Contents::default()
    };

    // The first receipts attest the id of the tree that the manifest lists, and not its digest.
    let needs_tree = options.tree.is_some() || !said.contains(&format!("\"{MANIFEST}\""));
    let digest = if needs_tree && let Some(text) = whole(MANIFEST, MAX_MANIFEST_BYTES)? {
        contents.tree = Some(
            manifest::decode(component, &text)?.map_err(|message| problem(MANIFEST, message))?,
        );
        Some(Id::of(text))
    } else {
        read(folder, MANIFEST, MAX_MANIFEST_BYTES, Id::of_reader)?
    };
    contents.files.extend(digest.map(|id| ReceiptFile {
        name: MANIFEST.into(),
        digest: id.digest(),
    }));
    hash_files(folder, "", &said, &mut contents.files)?;
    if options.tree.is_some() {
        contents.patch_headers =
            read(folder, PATCH, MAX_FILE_BYTES, patch_headers)?.unwrap_or_default();
    }
    Ok((statement, contents))
}

/// The line that starts each path's part of a patch.
fn patch_headers(patch: impl Read) -> io::Result<HashSet<Vec<u8>>> {
    const LONGEST_BYTES: u64 = 1 << 20;
    let (mut patch, mut headers, mut line) = (BufReader::new(patch), HashSet::new(), Vec::new());
    while patch
        .by_ref()
        .take(LONGEST_BYTES)
        .read_until(b'\n', &mut line)?
        > 0
    {
        if line.starts_with(b"diff --git ") && headers.len() < run_agent_store::tree::MAX_ENTRIES {
            headers.insert(line.trim_suffix(b"\n").to_vec());
        }
        line.clear();
    }
    Ok(headers)
}

/// `None` if there is no such file.
fn read<T>(
    folder: &OwnedFd,
    name: &str,
    max_bytes: u64,
    reader: impl FnOnce(File) -> io::Result<T>,
) -> Result<Option<T>, Problem> {
    match files::open_regular(folder, name.as_bytes()) {
        Ok(Some((file, size))) if size <= max_bytes => {
            reader(file).map(Some).map_err(|error| problem(name, error))
        }
        Ok(Some(_)) => Err(problem(
            name,
            format!("it is larger than the limit of {} MiB", max_bytes >> 20),
        )),
        Ok(None) => Err(problem(name, "it is not a regular file")),
        Err(rustix::io::Errno::NOENT) => Ok(None),
        Err(errno) => Err(problem(name, errno)),
    }
}

fn statement_of(
    component: &Component,
    bundle: &[u8],
    keys: &[PublicKey],
) -> Result<Vec<u8>, Unread> {
    let keys: Vec<String> = keys.iter().map(PublicKey::to_pem).collect();
    Ok(component
        .open_bundle(bundle, &keys)?
        .map_err(|message| problem(BUNDLE, message))?)
}

fn hash_files(
    folder: &OwnedFd,
    prefix: &str,
    statement: &str,
    found: &mut Vec<ReceiptFile>,
) -> Result<(), Problem> {
    let names = files::list(folder.as_fd()).map_err(|errno| problem(prefix, errno))?;
    if names.len() > MAX_FILES {
        return Err(problem(
            &format!("{prefix}."),
            format!("it has more than {MAX_FILES} files"),
        ));
    }
    for name in names {
        let path = format!("{prefix}{}", String::from_utf8_lossy(&name));
        match path.as_str() {
            BUNDLE | TRANSCRIPT | MANIFEST => {}
            "artifacts" => hash_files(
                &files::open_dir(folder, &name)
                    .map_err(|_| problem(&path, "it is not a folder"))?,
                "artifacts/",
                statement,
                found,
            )?,
            _ => {
                let opened =
                    files::open_regular(folder, &name).map_err(|errno| problem(&path, errno))?;
                let (file, size) =
                    opened.ok_or_else(|| problem(&path, "it is not a regular file"))?;
                // One that cannot be attested is not worth reading: with no digest, it is refused.
                let digest = (size <= MAX_FILE_BYTES && statement.contains(&format!("\"{path}\"")))
                    .then(|| Id::of_reader(file));
                let digest = digest
                    .transpose()
                    .map_err(|error| problem(&path, error))?
                    .map(|id| id.digest());
                found.push(ReceiptFile {
                    digest: digest.unwrap_or_default(),
                    name: path,
                });
            }
        }
    }
    Ok(())
}

/// Verifies and exports stored turns' receipts.
pub struct Receipts<'a> {
    pub(crate) context: &'a Context,
}

impl Receipts<'_> {
    pub fn verify(&self, turn: &Turn, options: &VerifyOptions) -> Result<Verification> {
        turn.refuse_without_receipt()?;
        let keys = if options.keys.is_empty() {
            PublicKey::own_in(self.context.home(), &self.context.environment)?
        } else {
            options.keys.clone()
        };
        let statement =
            match statement_of(&self.context.component()?, turn.bundle.as_bytes(), &keys) {
                Ok(statement) => statement,
                Err(failure) => return failure.into_verification(),
            };
        let _hold = self.context.store.hold()?;
        let objects = self.context.store.objects();
        let tree = if options.tree.is_some() {
            turn.result_tree(&objects)?
        } else {
            turn.changes
                .as_ref()
                .map(|changes| Node::stored_folder(b"", changes.result_tree))
        };
        let recorded_base = turn.changes.as_ref().map(|changes| changes.base_tree);
        let mut contents = Contents {
            transcript: Some(turn.transcript.clone().into()),
            tree,
            recorded_base,
            ..Contents::default()
        };
        for (name, id) in turn.receipt_files() {
            // Reading an object checks it against its id.
            if let Err(error) = objects.open(id).and_then(|mut object| {
                run_agent_base::id::copy(&mut object, &mut io::sink()).doing("read it")
            }) {
                return Ok(Verification::forged(vec![problem(name, error)]));
            }
            contents.files.push(ReceiptFile {
                name: name.into(),
                digest: id.digest(),
            });
        }
        if let Some(changes) = turn.changes.as_ref().filter(|_| options.tree.is_some()) {
            contents.patch_headers =
                patch_headers(objects.open(changes.patch)?).doing("read the patch")?;
        }
        judge(
            &self.context.component()?,
            statement,
            contents,
            options,
            None,
        )
    }

    /// Whether a turn that names one of `keys` as its signer fails to verify. Another signer's
    /// cannot be judged.
    pub(crate) fn has_damaged_receipt(&self, turn: &Turn, keys: &[PublicKey]) -> Result<bool> {
        let (component, mut names_ours) = (self.context.component()?, false);
        for key in keys {
            names_ours |= component.bundle_names_key(turn.bundle.as_bytes(), &key.to_pem())?;
        }
        let options = VerifyOptions {
            keys: keys.into(),
            ..VerifyOptions::default()
        };
        Ok(names_ours && self.verify(turn, &options)?.verdict == Verdict::Forged)
    }

    /// Returns what the receipt says.
    pub(crate) fn refuse_unless_authentic(
        &self,
        turn: &Turn,
        keys: Vec<PublicKey>,
        action: &str,
    ) -> Result<Claims> {
        let damage = self.context.store.damage.count();
        let verification = self.verify(
            turn,
            &VerifyOptions {
                keys,
                allow_failed: true,
                allow_fake: true,
                ..VerifyOptions::default()
            },
        )?;
        let Some(Problem { subject, message }) = verification.problems.first() else {
            return Ok(verification
                .claims
                .expect("a receipt with no problem is authentic"));
        };
        if self.context.store.damage.count() > damage {
            return Err(Error::Damaged(format!(
                "`{subject}` of turn `{}` cannot be read",
                turn.id
            )));
        }
        Err(Error::Refused {
            action: format!("{action} turn `{}`", turn.id),
            problem: format!("its receipt does not verify ({subject}: {message})"),
            hint: "Nothing was written. If another key signed the turn, set RUN_AGENT_SIGNING_KEY \
                   or give --key"
                .into(),
        })
    }
}

/// `receipt_dir` may lie in the tree that is checked, and is then no part of it.
fn judge(
    component: &Component,
    statement: Vec<u8>,
    contents: Contents,
    options: &VerifyOptions,
    receipt_dir: Option<&Path>,
) -> Result<Verification> {
    let tree_dir = options.tree.as_deref();
    if let Some(dir) = tree_dir.filter(|dir| !dir.is_dir()) {
        return Err(Error::invalid(
            "tree",
            format!("`{}` is not a folder", dir.display()),
        ));
    }
    let mut policy = Policy {
        base_tree: None,
        required_check: options.require_check.clone(),
        allow_failed: options.allow_failed,
        allow_fake: options.allow_fake,
    };
    let tree = contents
        .tree
        .as_ref()
        .and_then(|tree| tree.id)
        .map(|id| id.to_string());
    let receipt = Receipt {
        statement,
        tree,
        transcript: contents.transcript,
        files: contents.files,
    };
    let mut verdict = component.check_receipt(&receipt, &policy)?;
    // Which of the revision's names to demand depends on which the receipt has.
    if let Some(base) = &options.base
        && let receipts::Verdict::Passed(claims)
        | receipts::Verdict::Rejected(receipts::Rejection { claims, .. }) = &verdict
    {
        policy.base_tree = Some(name_of_base(base, tree_dir, claims)?);
        verdict = component.check_receipt(&receipt, &policy)?;
    }
    let ours = |problems: Vec<receipts::Problem>| {
        problems
            .into_iter()
            .map(|found| Problem {
                subject: found.subject,
                message: found.message,
            })
            .collect()
    };
    let (claims, mut problems): (_, Vec<Problem>) = match verdict {
        receipts::Verdict::Forged(problems) => return Ok(Verification::forged(ours(problems))),
        receipts::Verdict::Rejected(rejection) => (rejection.claims, ours(rejection.problems)),
        receipts::Verdict::Passed(claims) => (claims, Vec::new()),
    };
    if contents
        .recorded_base
        .is_some_and(|recorded| Some(recorded.to_string()) != claims.base_tree)
    {
        return Ok(Verification::forged(vec![problem(
            "base",
            "the history and the statement disagree on it",
        )]));
    }
    let comparison = match (tree_dir, &contents.tree) {
        (Some(dir), Some(tree)) => {
            let attested = Attested {
                tree,
                git_tree: claims.result_git_tree.as_deref(),
                base_git_tree: claims.base_git_tree.as_deref(),
                base_commit: options.base.as_deref().or(claims.base_commit.as_deref()),
                left_out: &claims.left_out,
                is_in_patch: &|path| {
                    contents
                        .patch_headers
                        .contains(patch::header(path).as_bytes())
                },
            };
            compare::compare(dir, &attested, receipt_dir)?
        }
        (Some(_), None) => Comparison {
            problems: vec![(b"tree".into(), "the turn had no project".into())],
            ..Comparison::default()
        },
        (None, _) => Comparison::default(),
    };
    problems.extend(
        comparison
            .problems
            .iter()
            .map(|(path, message)| problem(&String::from_utf8_lossy(path), message)),
    );
    Ok(Verification {
        verdict: if problems.is_empty() {
            Verdict::Passed
        } else {
            Verdict::Rejected
        },
        problems,
        overlooked: comparison
            .overlooked
            .into_iter()
            .map(String::from_utf8_lossy_owned)
            .collect(),
        attestation_ref: Some(claims.attestation_ref.clone()),
        claims: Some(claims),
    })
}

/// git's id for the revision's tree if the receipt has one to compare it with, and otherwise ours
/// for its stored bytes.
fn name_of_base(base: &str, tree_dir: Option<&Path>, claims: &Claims) -> Result<String> {
    let beside_tree = tree_dir
        .map(Location::find)
        .transpose()?
        .filter(|location| location.is_git);
    let root = beside_tree
        .map_or_else(|| Location::find(Path::new(".")), Ok)?
        .root;
    let git_tree = revision::git_tree(&root, base)?;
    match &claims.base_git_tree {
        Some(attested) if attested.len() == git_tree.len() => Ok(git_tree),
        _ => Ok(revision::tree_id(&root, base)?.to_string()),
    }
}
