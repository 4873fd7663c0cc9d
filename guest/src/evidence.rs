//! The evidence that a turn adds to its statement. It holds digests and names: never a prompt, an
//! output or a variable's value. `docs/receipts.md` describes each field.

use serde_json::{Map, Value, json};

use crate::agents::events::Reading;
use crate::agents::setup;
use crate::statement::{Evidence, Resource};
use crate::transcript::Record;
use crate::wit::artifact_types::Version;
use crate::wit::observer::Observations;
use crate::wit::projects::{Findings, TreeNames};
use crate::wit::turns::{Platform, Settings};
use crate::wit::types::{Changes, CheckResult, Request, StopReason, TurnResult};
use crate::{digest, names};

pub const PATCH: &str = "changes.patch";
pub const MANIFEST: &str = "tree.json";
pub const RESULT_TREE: &str = "result-tree";
pub const LEFT_OUT: &str = "left-out";
pub const BASE_TREE: &str = "base-tree";
pub const BASE_COMMIT: &str = "base-commit";
pub const CHECK: &str = "check";
pub const GIT_TREE: &str = "gitTree";
/// The annotation with a tree's `tree-id`.
pub const TREE_ID: &str = "treeId";

/// All that is known once the agent and the check have ended.
pub struct Facts<'a> {
    pub request: &'a Request,
    pub settings: &'a Settings,
    pub record: &'a Record,
    pub result: &'a TurnResult,
    pub stopped: Option<StopReason>,
    pub reading: &'a Reading,
    pub project: Option<(&'a Changes, &'a Findings)>,
    pub base_commit: Option<&'a str>,
    pub check: Option<&'a CheckResult>,
    pub artifacts_read: &'a [Version],
    pub observations: Option<&'a Observations>,
}

/// An artifact's name as a subject, and as a file in the receipt.
pub fn receipt_name(artifact_path: &str) -> &str {
    if artifact_path == names::OUTPUT {
        "output"
    } else {
        artifact_path
    }
}

pub fn gather(facts: &Facts) -> Evidence {
    Evidence {
        subjects: subjects(facts),
        parameters: parameters(facts),
        dependencies: dependencies(facts),
        builder_version: facts
            .settings
            .component_digest
            .iter()
            .map(|digest| ("component".into(), digest.clone()))
            .collect(),
        started_on: Some(facts.result.turn.started_at.clone()),
        byproducts: byproducts(facts),
    }
}

/// Each has a SHA-256 alone, since in-toto's and Sigstore's libraries refuse other digests here.
fn subjects(facts: &Facts) -> Vec<Resource> {
    let project = facts.project.into_iter().flat_map(|(changes, findings)| {
        [
            Resource::named(PATCH, "sha256", &changes.patch),
            Resource::named(MANIFEST, "sha256", &findings.result.manifest),
        ]
    });
    let artifacts = facts
        .result
        .files
        .iter()
        .map(|file| Resource::named(receipt_name(&file.path), "sha256", &file.digest));
    project.chain(artifacts).collect()
}

fn parameters(facts: &Facts) -> Map<String, Value> {
    let Facts {
        settings,
        record,
        request,
        ..
    } = facts;
    let fountain = settings.fountain_agent.as_ref().map(|agent| {
        json!({
            "id": agent.id,
            "name": agent.name,
            "runtime": agent.runtime,
            "model": agent.model,
            "systemPromptDigest": agent.system_prompt.as_ref().map(digest::of),
            "networking": if agent.limited { "limited" } else { "unrestricted" },
            "allowedHosts": agent.allowed_hosts,
        })
    });
    let limits = present([
        ("timeoutMs", json!(settings.timeout_ms)),
        ("maxRequests", json!(settings.limits.max_requests)),
        ("maxTokens", json!(settings.limits.max_tokens)),
        ("allowHosts", json!(settings.limits.allow_hosts)),
        (
            "allowProviderTools",
            json!(settings.limits.allow_provider_tools.then_some(true)),
        ),
    ]);
    let service = settings
        .model_access
        .as_ref()
        .and_then(|access| access.service.as_ref());
    let provider = service.filter(|service| service.platform != Platform::Direct);
    let agent_args: Vec<String> = settings
        .agent_args
        .iter()
        .map(|word| attested_argument(word))
        .collect();
    present([
        (
            "agentCommand",
            json!(settings.acp_agent.as_ref().map(|agent| &agent.command)),
        ),
        (
            "agentArgs",
            json!((!agent_args.is_empty()).then_some(agent_args)),
        ),
        ("provider", json!(provider.map(|service| &service.name))),
        ("promptDigest", json!(record.prompt_digest)),
        ("images", json!(record.images)),
        (
            "model",
            json!(request.model.as_ref().or(settings.model.as_ref())),
        ),
        (
            "systemPromptDigest",
            json!(settings.system_prompt.as_ref().map(digest::of)),
        ),
        ("baseImage", json!(request.base_image)),
        (
            "env",
            (settings.acp_agent.iter().flat_map(|agent| &agent.env))
                .chain(&settings.env)
                .map(|variable| variable.name.as_str())
                .collect(),
        ),
        ("check", json!(settings.check)),
        ("limits", limits.into()),
        ("fountain", json!(fountain)),
    ])
}

fn present<const N: usize>(fields: [(&str, Value); N]) -> Map<String, Value> {
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.into(), value))
        .collect()
}

/// A tree by all of its names.
fn tree(name: &str, id: &str, names: &TreeNames) -> Resource {
    let mut resource = Resource::named(name, "sha256", &names.manifest);
    resource.digest.extend(
        names
            .git_tree
            .iter()
            .map(|id| (GIT_TREE.into(), id.clone())),
    );
    resource.annotations = present([
        (TREE_ID, json!(id)),
        ("noGitTree", json!(names.git_tree.as_ref().err())),
    ])
    .into();
    resource
}

fn dependencies(facts: &Facts) -> Vec<Resource> {
    let mut all = Vec::new();
    all.extend(
        facts
            .project
            .map(|(changes, findings)| tree(BASE_TREE, &changes.base_tree, &findings.base)),
    );
    all.extend(
        facts
            .base_commit
            .map(|commit| Resource::named(BASE_COMMIT, "gitCommit", commit)),
    );
    all.extend(facts.reading.version.as_ref().map(|version| Resource {
        name: "agent-cli".into(),
        uri: "urn:run-agent:agent-cli".into(),
        annotations: json!({ "version": version }),
        ..Resource::default()
    }));
    if let Some(setup) = &facts.settings.setup {
        let shadowed = Some(&facts.reading.shadowed).filter(|paths| !paths.is_empty());
        all.extend(setup::digest_of(setup).map(|digest| {
            Resource {
                annotations: present([
                    ("files", json!(setup.files.len())),
                    ("shadowed", json!(shadowed)),
                ])
                .into(),
                ..Resource::named("agent-setup", "sha256", &digest)
            }
        }));
    }
    if let Some(seen) = facts.observations {
        all.extend(
            seen.previous_turn
                .iter()
                .map(|digest| Resource::named("previous-turn", "sha256", digest)),
        );
        all.extend(seen.unmeasured_inputs.iter().map(|path| Resource {
            name: path.clone(),
            uri: "urn:run-agent:unmeasured-input".into(),
            ..Resource::default()
        }));
    }
    all.extend(facts.artifacts_read.iter().map(|version| Resource {
        annotations: json!({ "version": version.number, "component": version.owner.component }),
        ..Resource::named(
            &format!("artifacts/{}", version.name),
            "sha256",
            &version.blob.digest,
        )
    }));
    all
}

fn byproducts(facts: &Facts) -> Vec<Resource> {
    let mut all = Vec::new();
    all.extend(
        facts
            .project
            .map(|(changes, findings)| tree(RESULT_TREE, &changes.result_tree, &findings.result)),
    );
    let mut add = |name: &str, annotations: Value| {
        all.push(Resource {
            name: name.into(),
            uri: format!("urn:run-agent:observed:{name}"),
            annotations,
            ..Resource::default()
        });
    };
    if let Some((_, findings)) = facts
        .project
        .filter(|(_, findings)| !findings.left_out.is_empty())
    {
        add(LEFT_OUT, json!({ "pathDigests": findings.left_out }));
    }
    if let Some(reason) = facts.stopped {
        add("interruption", json!({ "reason": reason_name(reason) }));
    }
    if let Some(check) = facts.check {
        let annotations = json!({
            "command": check.command,
            "exitCode": check.exit_code,
            "stdoutDigest": check.output.as_ref().map(|output| &output.stdout),
            "stderrDigest": check.output.as_ref().map(|output| &output.stderr),
            "interrupted": check.stopped.map(reason_name),
        });
        add(CHECK, annotations);
    }
    if let Some(seen) = facts.observations {
        if let Some(usage) = &seen.usage {
            let annotations = json!({
                "models": usage.models,
                "requests": usage.requests,
                "inputTokens": usage.input_tokens,
                "outputTokens": usage.output_tokens,
                "uncountedReplies": usage.uncounted_replies,
                "providerTools": if seen.provider_tools_removed.is_some() { "closed" } else { "open" },
                "removed": seen.provider_tools_removed.as_deref().unwrap_or_default(),
            });
            add("model-calls", annotations);
        }
        if let (Some(allowed), Some(refused)) = (&seen.hosts_allowed, &seen.hosts_refused) {
            let hosts = present([
                ("allowed", json!(allowed)),
                ("refused", json!(refused)),
                ("incomplete", json!(seen.hosts_omitted.then_some(true))),
            ]);
            add("egress", hosts.into());
        }
        let limits: Map<String, Value> = seen
            .limits
            .iter()
            .map(|limit| (limit.name.clone(), limit.value.into()))
            .collect();
        let output = if facts.settings.lossy {
            "spooled-in-sprite"
        } else {
            "read-by-host"
        };
        let annotations = json!({
            "enforcedLimits": limits,
            "measuredLimits": seen.measured_limits,
            "modelKeyInSprite": seen.key_in_sprite,
            "output": output,
        });
        add("sandbox", annotations);
    }
    all
}

fn reason_name(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Deadline => "deadline",
        StopReason::Cancelled => "cancelled",
        StopReason::RequestBudget => "request-budget",
        StopReason::TokenBudget => "token-budget",
        StopReason::Disk => "disk",
        StopReason::Memory => "memory",
    }
}

/// A long value may be a prompt, or settings with a key in them, so its digest stands for it.
fn attested_argument(word: &str) -> String {
    const LONGEST_VALUE_BYTES: usize = 16;
    let is_flag = |name: &str| {
        name.starts_with('-') && name.chars().all(|c| c.is_ascii_lowercase() || c == '-')
    };
    let (flag, value) = match word.split_once('=') {
        Some((name, value)) if is_flag(name) => (&word[..=name.len()], value),
        _ => ("", word),
    };
    if is_flag(word) || value.len() <= LONGEST_VALUE_BYTES {
        return word.into();
    }
    format!("{flag}{}", digest::of(value))
}
