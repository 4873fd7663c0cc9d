//! The mounted tool: its three actions, consent, and the record of each call.

use serde::Deserialize;
use serde_json::{Value, json};

use super::declaration::ACTIONS;
use super::fence::{self, Fence, Refusal};
use super::{Store, schema};
use crate::wit::artifact_store::{Appended, CallRecord, StoreError};
use crate::wit::artifact_tool::{
    Action, Declaration, Definition, Overlap, PermissionMode, Reply, Scope,
};
use crate::wit::artifact_types::{Blob, Caller, Ledger, Owner, Version};
use crate::{json, names};

const LONGEST_NAME: usize = 128;
/// Each publication is a subject, and cosign refuses a statement with more than 1,024.
const MAX_PER_TURN: usize = 500;
const MAX_LISTED: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Arguments {
    action: String,
    name: Option<String>,
    path: Option<String>,
    content: Option<String>,
    base_version: Option<u32>,
    version: Option<u32>,
    project: Option<String>,
    component: Option<String>,
}

/// Each message tells the model what to do instead.
#[derive(Debug, thiserror::Error)]
enum CallError {
    #[error("bad arguments: {0}")]
    Arguments(String),
    #[error(transparent)]
    Fence(#[from] Refusal),
    #[error("there is no such artifact or version; `list` shows what exists")]
    NotFound,
    #[error("another project's or component's artifacts need consent, and {0}")]
    NoConsent(&'static str),
    #[error("a turn can publish, and read, at most {MAX_PER_TURN} versions")]
    TooMany,
    #[error("there is no such file; check `path`")]
    NoSuchFile,
    #[error("`path` is not a regular file; archive a folder first")]
    NotAFile,
    #[error("the file is larger than the limit in this tool's schema")]
    TooLarge,
    #[error("it holds the secret {0}, and was not published; take that out")]
    HoldsSecret(String),
    #[error("the store failed: {0}")]
    Store(String),
}

impl From<StoreError> for CallError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NoSuchFile => Self::NoSuchFile,
            StoreError::NotAFile => Self::NotAFile,
            StoreError::TooLarge => Self::TooLarge,
            StoreError::HoldsSecret(name) => Self::HoldsSecret(name),
            StoreError::Failed(message) => Self::Store(message),
        }
    }
}

const CONFLICT: &str = "conflict";

struct Done {
    reply: Value,
    outcome: &'static str,
    version: Option<Version>,
}

pub struct Tool<S> {
    store: S,
    declaration: Declaration,
    caller: Caller,
    owner: Owner,
    fence: Fence,
    ledger: Ledger,
}

impl<S: Store> Tool<S> {
    pub fn mount(store: S, declaration: Declaration, scope: Scope) -> Result<Self, Overlap> {
        for root in scope
            .host_roots
            .iter()
            .chain(&scope.root)
            .chain(&scope.extra_roots)
        {
            fence::admit_root(&declaration.storage_dir, root)?;
        }
        store.mounted(&scope.caller.run);
        let fence = Fence::new(
            &declaration,
            &scope.owner.project,
            scope.root,
            scope.extra_roots,
        );
        let ledger = Ledger {
            published: Vec::new(),
            read: Vec::new(),
        };
        Ok(Self {
            store,
            declaration,
            caller: scope.caller,
            owner: scope.owner,
            fence,
            ledger,
        })
    }

    pub fn definition(&self) -> Definition {
        schema::definition(&self.declaration, self.fence.has_root())
    }

    pub fn grant_read_root(&mut self, root: String) -> Result<(), Overlap> {
        fence::admit_root(&self.declaration.storage_dir, &root)?;
        self.fence.add_root(root);
        Ok(())
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger.clone()
    }

    pub fn call(&mut self, arguments: &str, current_dir: &str) -> Reply {
        let arguments = json::parse::<Arguments>(arguments.as_bytes());
        let done = match &arguments {
            Ok(arguments) => self.perform(arguments, current_dir),
            Err(invalid) => Err(CallError::Arguments(
                format!("{} {}", invalid.field, invalid.problem)
                    .trim()
                    .into(),
            )),
        };
        let arguments = arguments.ok();
        let loggable = |text: &String| names::is_plain(text, LONGEST_NAME);
        let record = CallRecord {
            caller: self.caller.clone(),
            owner: self.owner_in(arguments.as_ref()),
            action: arguments
                .as_ref()
                .map(|arguments| arguments.action.clone())
                .filter(loggable)
                .unwrap_or_default(),
            name: arguments
                .and_then(|arguments| arguments.name)
                .filter(loggable),
            outcome: done.as_ref().map_or("refused", |done| done.outcome).into(),
            version: done.as_ref().ok().and_then(|done| done.version.clone()),
        };
        match self.store.log(&record).map_err(CallError::from).and(done) {
            Ok(done) => Reply {
                text: done.reply.to_string(),
                is_error: done.outcome == CONFLICT,
            },
            Err(error) => Reply {
                text: error.to_string(),
                is_error: true,
            },
        }
    }

    fn owner_in(&self, arguments: Option<&Arguments>) -> Owner {
        let named = |field: fn(&Arguments) -> &Option<String>, own: &String| {
            arguments
                .and_then(|arguments| field(arguments).clone())
                .unwrap_or_else(|| own.clone())
        };
        Owner {
            project: named(|arguments| &arguments.project, &self.owner.project),
            component: named(|arguments| &arguments.component, &self.owner.component),
        }
    }

    fn perform(&mut self, arguments: &Arguments, current_dir: &str) -> Result<Done, CallError> {
        let offered = || {
            ACTIONS
                .iter()
                .filter(|(_, action)| self.declaration.actions.contains(action))
        };
        let Some(&(_, action)) = offered().find(|(name, _)| *name == arguments.action) else {
            let names: Vec<&str> = offered().map(|&(name, _)| name).collect();
            return Err(CallError::Arguments(format!(
                "`action` must be one of {}",
                names.join(", ")
            )));
        };
        let owner = self.owner_in(Some(arguments));
        let name = || {
            arguments
                .name
                .as_deref()
                .filter(|name| names::is_plain(name, LONGEST_NAME))
                .ok_or_else(|| {
                    CallError::Arguments(format!(
                        "`name` needs 1 to {LONGEST_NAME} letters, digits, `-`, `_` or `.`, a \
                         letter or digit first"
                    ))
                })
        };
        match action {
            Action::Publish if owner != self.owner => Err(CallError::Arguments(
                "`publish` takes no `project` or `component`".into(),
            )),
            Action::Publish => self.publish(name()?, arguments, current_dir),
            Action::Read => self.read(&owner, name()?, arguments.version),
            Action::List => self.list(&owner),
        }
    }

    fn publish(
        &mut self,
        name: &str,
        arguments: &Arguments,
        current_dir: &str,
    ) -> Result<Done, CallError> {
        if self.ledger.published.len() >= MAX_PER_TURN {
            return Err(CallError::TooMany);
        }
        let most_inline = self
            .declaration
            .max_inline_bytes
            .min(self.declaration.max_file_bytes);
        let blob = match (&arguments.path, &arguments.content) {
            (Some(path), None) => self.capture(path, current_dir)?,
            (None, Some(content)) if content.len() as u64 <= most_inline => {
                self.store.put(content.as_bytes())?
            }
            (None, Some(_)) => {
                return Err(CallError::Arguments(format!(
                    "`content` is over {most_inline} bytes; write a file and give its `path`"
                )));
            }
            _ => {
                return Err(CallError::Arguments(
                    "give exactly one of `path` and `content`".into(),
                ));
            }
        };
        match self
            .store
            .append(&self.owner, name, arguments.base_version, &blob)?
        {
            Appended::Stored(version) => {
                self.ledger.published.push(version.clone());
                Ok(Done {
                    reply: summary(&version),
                    outcome: "ok",
                    version: Some(version),
                })
            }
            Appended::Conflict(current) => {
                let snapshot = current
                    .as_ref()
                    .map(|version| self.snapshot(version))
                    .transpose()?;
                let newest = current.as_ref().map_or(0, |version| version.number);
                let message = format!(
                    "Nothing was stored. Merge with `current`, and publish again with baseVersion \
                     {newest}"
                );
                Ok(Done {
                    reply: json!({ "error": CONFLICT, "message": message, "current": snapshot }),
                    outcome: CONFLICT,
                    version: current,
                })
            }
        }
    }

    fn capture(&self, path: &str, current_dir: &str) -> Result<Blob, CallError> {
        if !self.fence.has_root() {
            return Err(Refusal::NoRoot.into());
        }
        let spelled = if path.starts_with('/') {
            path.to_owned()
        } else {
            format!("{current_dir}/{path}")
        };
        if path.is_empty() || spelled.contains('\0') || !spelled.starts_with('/') {
            return Err(CallError::NoSuchFile);
        }
        let resolved = self.store.resolve(&spelled)?;
        self.fence.admit(&spelled, &resolved)?;
        // This follows no link, so a swap after the check makes it fail.
        Ok(self
            .store
            .capture(&resolved, self.declaration.max_file_bytes)?)
    }

    fn read(&mut self, owner: &Owner, name: &str, number: Option<u32>) -> Result<Done, CallError> {
        let outcome = self.consent(owner, Some(name))?;
        let version = self
            .store
            .find(owner, name, number)?
            .ok_or(CallError::NotFound)?;
        Ok(Done {
            reply: self.snapshot(&version)?,
            outcome,
            version: Some(version),
        })
    }

    fn list(&self, owner: &Owner) -> Result<Done, CallError> {
        let outcome = self.consent(owner, None)?;
        let versions = self.store.newest(owner)?;
        let artifacts: Value = versions.iter().take(MAX_LISTED).map(summary).collect();
        Ok(Done {
            reply: json!({ "artifacts": artifacts, "total": versions.len() }),
            outcome,
            version: None,
        })
    }

    /// Asked before the store is, so that a refusal does not tell what exists.
    fn consent(&self, owner: &Owner, name: Option<&str>) -> Result<&'static str, CallError> {
        if *owner == self.owner {
            return Ok("ok");
        }
        match self.declaration.permission_mode {
            PermissionMode::Allow => Ok("released"),
            PermissionMode::Deny => Err(CallError::NoConsent("this host never gives it")),
            PermissionMode::Ask => match self.store.approve(&self.caller, owner, name) {
                Some(true) => Ok("released"),
                Some(false) => Err(CallError::NoConsent("it was refused")),
                None => Err(CallError::NoConsent("there is nobody to ask")),
            },
        }
    }

    /// Gives a version's content to the agent, which makes it one of the turn's dependencies.
    fn snapshot(&mut self, version: &Version) -> Result<Value, CallError> {
        let is_new = !self.ledger.read.contains(version);
        if is_new && self.ledger.read.len() >= MAX_PER_TURN {
            return Err(CallError::TooMany);
        }
        let small = (version.blob.size <= self.declaration.max_inline_bytes)
            .then(|| self.store.load(&version.blob))
            .transpose()?;
        let mut snapshot = summary(version);
        match small.and_then(|bytes| String::from_utf8(bytes).ok()) {
            Some(text) => snapshot["content"] = text.into(),
            None => snapshot["path"] = self.store.hand_over(version)?.into(),
        }
        self.ledger.read.extend(is_new.then(|| version.clone()));
        Ok(snapshot)
    }
}

fn summary(version: &Version) -> Value {
    json!({
        "name": version.name,
        "version": version.number,
        "digest": version.blob.digest,
        "size": version.blob.size,
    })
}
