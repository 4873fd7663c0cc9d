//! Checking a statement against a receipt's files, and then against a verifier's policy.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::evidence::{
    self, BASE_COMMIT, BASE_TREE, CHECK, GIT_TREE, LEFT_OUT, MANIFEST, PATCH, RESULT_TREE, TREE_ID,
};
use crate::statement::{BUILD_TYPE, PREDICATE_TYPE, Resource, STATEMENT_TYPE, Statement};
use crate::transcript::Record;
use crate::wit::receipts::{Claims, Policy, Problem, Receipt, Rejection, Verdict};
use crate::wit::types::Status;
use crate::{digest, result};

const FAKE_BUILDER: &str = "urn:run-agent:builder:fake";
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
const STATEMENT: &str = "statement";
const TRANSCRIPT: &str = "transcript.json";
/// The first receipts name the result by this subject, and both trees by a `tree-id` under
/// `gitTree`.
const FIRST_FORMAT_TREE: &str = "tree";

pub fn check(receipt: &Receipt, policy: &Policy) -> Verdict {
    let statement = match parse(&receipt.statement) {
        Ok(statement) => statement,
        Err(problem) => return Verdict::Forged(vec![problem]),
    };
    let mut problems = check_files(&statement, receipt);
    problems.extend(check_transcript(&statement, receipt.transcript.as_deref()).err());
    if !problems.is_empty() {
        return Verdict::Forged(problems);
    }
    let claims = claims(&statement);
    let problems = apply_policy(&statement, &claims, policy);
    if problems.is_empty() {
        Verdict::Passed(claims)
    } else {
        Verdict::Rejected(Rejection { claims, problems })
    }
}

fn problem(subject: &str, message: impl Into<String>) -> Problem {
    Problem {
        subject: subject.into(),
        message: message.into(),
    }
}

fn parse(bytes: &[u8]) -> Result<Statement, Problem> {
    if bytes.len() > MAX_DOCUMENT_BYTES {
        return Err(problem(STATEMENT, "it is larger than 4 MiB"));
    }
    let malformed = |error: serde_json::Error| {
        problem(STATEMENT, format!("it is not a turn's statement: {error}"))
    };
    // The types come first, so that another kind of attestation is refused as such.
    let document: Value = serde_json::from_slice(bytes).map_err(malformed)?;
    for (field, found, expected) in [
        ("_type", &document["_type"], STATEMENT_TYPE),
        ("predicateType", &document["predicateType"], PREDICATE_TYPE),
        (
            "buildType",
            &document["predicate"]["buildDefinition"]["buildType"],
            BUILD_TYPE,
        ),
    ] {
        if found != expected {
            return Err(problem(field, format!("it is {found}, not \"{expected}\"")));
        }
    }
    serde_json::from_slice(bytes).map_err(malformed)
}

fn find<'a>(resources: &'a [Resource], name: &str, algorithm: &str) -> Option<&'a String> {
    resources
        .iter()
        .find(|resource| resource.name == name)?
        .digest
        .get(algorithm)
}

/// Every subject but the transcript must be a file with that digest, and every file a subject.
fn check_files(statement: &Statement, receipt: &Receipt) -> Vec<Problem> {
    let mut found: BTreeMap<&str, &str> = receipt
        .files
        .iter()
        .map(|file| (&*file.name, digest::bare(&file.digest)))
        .collect();
    let mut problems: Vec<Problem> =
        check_manifest(statement, found.remove(MANIFEST), receipt.tree.as_deref())
            .into_iter()
            .collect();
    for subject in statement
        .subject
        .iter()
        .skip(1)
        .filter(|subject| !is_tree(subject))
    {
        let name = subject.name.as_str();
        match found.remove(name) {
            None => problems.push(problem(name, "it is attested, but missing")),
            Some(actual)
                if subject
                    .digest
                    .get("sha256")
                    .is_some_and(|attested| attested == actual) => {}
            Some(_) => problems.push(problem(name, "it is not what was attested")),
        }
    }
    problems.extend(
        found
            .keys()
            .map(|name| problem(name, "it is in the receipt, but not attested")),
    );
    problems
}

fn is_tree(subject: &Resource) -> bool {
    [MANIFEST, FIRST_FORMAT_TREE].contains(&subject.name.as_str())
}

/// A tree has one manifest, so its digest or the id of the tree that it lists will each do. A host
/// may give either, and whatever it gives must agree.
fn check_manifest(
    statement: &Statement,
    digest: Option<&str>,
    id: Option<&str>,
) -> Option<Problem> {
    let attested = [
        find(&statement.subject, MANIFEST, "sha256").cloned(),
        trees(statement)[1].id.clone(),
    ];
    let agreements = [digest, id]
        .into_iter()
        .zip(attested)
        .filter_map(|(found, attested)| Some(found? == attested?));
    let agreements: Vec<bool> = agreements.collect();
    let message = match (statement.subject.iter().skip(1).any(is_tree), digest.or(id)) {
        (false, None) => return None,
        (false, Some(_)) => "it is in the receipt, but not attested",
        (true, None) => "it is attested, but missing",
        (true, Some(_)) if agreements.is_empty() || agreements.contains(&false) => {
            "it is not what was attested"
        }
        (true, Some(_)) => return None,
    };
    Some(problem(MANIFEST, message))
}

#[derive(Default)]
struct Tree {
    id: Option<String>,
    git_id: Option<String>,
}

/// The base and the result.
fn trees(statement: &Statement) -> [Tree; 2] {
    let dependencies = &statement.predicate.build_definition.resolved_dependencies;
    if let Some(result) = find(&statement.subject, FIRST_FORMAT_TREE, GIT_TREE) {
        return [find(dependencies, BASE_TREE, GIT_TREE), Some(result)].map(|id| Tree {
            id: id.cloned(),
            git_id: None,
        });
    }
    [
        (dependencies, BASE_TREE),
        (&statement.predicate.run_details.byproducts, RESULT_TREE),
    ]
    .map(|(resources, name)| {
        resources
            .iter()
            .find(|resource| resource.name == name)
            .map_or_default(|tree| Tree {
                id: tree.annotations[TREE_ID].as_str().map(Into::into),
                git_id: tree.digest.get(GIT_TREE).cloned(),
            })
    })
}

fn check_transcript(statement: &Statement, bytes: Option<&[u8]>) -> Result<(), Problem> {
    let bytes = bytes.ok_or_else(|| problem(TRANSCRIPT, "it is missing"))?;
    let actual = digest::of(bytes);
    let subject = statement
        .subject
        .first()
        .ok_or_else(|| problem(STATEMENT, "it has no subject"))?;
    if subject.digest.get("sha256").map(String::as_str) != Some(digest::bare(&actual)) {
        return Err(problem(TRANSCRIPT, "it is not what was attested"));
    }
    let record: Record = serde_json::from_slice(bytes).map_err(|error| {
        problem(
            TRANSCRIPT,
            format!("it is not a transcript record: {error}"),
        )
    })?;

    let definition = &statement.predicate.build_definition;
    let (external, internal) = (
        &definition.external_parameters,
        &definition.internal_parameters,
    );
    let attested =
        |name: &str| find(&statement.subject, name, "sha256").map(|hex| digest::from_hex(hex));
    let attested_artifacts = statement.subject[1..]
        .iter()
        .filter(|subject| subject.name != PATCH && !is_tree(subject));
    let artifacts_agree = attested_artifacts.count() == record.artifacts.len()
        && record.artifacts.iter().all(|file| {
            attested(evidence::receipt_name(&file.path)).as_ref() == Some(&file.digest)
        });
    let agreements = [
        (
            "the subject's name",
            digest::extract(&subject.name) == Some(&actual),
        ),
        (
            "sourceRef",
            digest::extract(&external.source_ref) == Some(&actual),
        ),
        ("the agent", external.agent == record.agent),
        (
            "the prompt",
            external
                .evidence
                .get("promptDigest")
                .is_none_or(|prompt| *prompt == record.prompt_digest),
        ),
        ("the status", internal.turn_status == record.status),
        ("the exit code", internal.turn_exit_code == record.exit_code),
        (
            "the patch",
            attested(PATCH).unwrap_or_else(|| digest::of("")) == record.diff_digest,
        ),
        ("the artifacts", artifacts_agree),
    ];
    match agreements.iter().find(|(_, agrees)| !agrees) {
        Some((what, _)) => Err(problem(
            TRANSCRIPT,
            format!("it disagrees with the statement on {what}"),
        )),
        None => Ok(()),
    }
}

fn observed<'a>(statement: &'a Statement, name: &str) -> Option<&'a Value> {
    let byproducts = &statement.predicate.run_details.byproducts;
    byproducts
        .iter()
        .find(|byproduct| byproduct.name == name)
        .map(|byproduct| &byproduct.annotations)
}

fn claims(statement: &Statement) -> Claims {
    let definition = &statement.predicate.build_definition;
    let [base, result] = trees(statement);
    let left_out = observed(statement, LEFT_OUT).and_then(|paths| paths["pathDigests"].as_array());
    Claims {
        attestation_ref: statement.subject[0].name.clone(),
        agent: definition.external_parameters.agent.clone(),
        status: definition.internal_parameters.turn_status,
        builder_id: statement.predicate.run_details.builder.id.clone(),
        base_tree: base.id,
        base_git_tree: base.git_id,
        base_commit: find(&definition.resolved_dependencies, BASE_COMMIT, "gitCommit").cloned(),
        result_tree: result.id,
        result_git_tree: result.git_id,
        left_out: left_out
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .map(Into::into)
            .collect(),
        check: observed(statement, CHECK)
            .and_then(|check| check["command"].as_str())
            .map(Into::into),
    }
}

fn apply_policy(statement: &Statement, claims: &Claims, policy: &Policy) -> Vec<Problem> {
    let mut problems = Vec::new();
    if claims.status != Status::Completed && !policy.allow_failed {
        problems.push(problem(
            "turn",
            format!("its status is {}", result::status_name(claims.status)),
        ));
    }
    if claims.builder_id == FAKE_BUILDER && !policy.allow_fake {
        problems.push(problem(
            "builder",
            "the turn was on the fake backend, which runs nothing",
        ));
    }
    if let Some(check) = observed(statement, CHECK)
        && (!policy.allow_failed || policy.required_check.is_some())
    {
        match check["exitCode"].as_i64() {
            Some(0) => {}
            Some(code) => problems.push(problem(CHECK, format!("it failed with exit code {code}"))),
            None => problems.push(problem(CHECK, "it did not finish")),
        }
    }
    if let Some(required) = &policy.required_check {
        match &claims.check {
            Some(command) if command == required => {}
            Some(command) => problems.push(problem(
                CHECK,
                format!("it was `{command}`, not `{required}`"),
            )),
            None => problems.push(problem(
                CHECK,
                format!("the turn ran none, and `{required}` is required"),
            )),
        }
    }
    if policy.base_tree.is_some()
        && ![&claims.base_tree, &claims.base_git_tree].contains(&&policy.base_tree)
    {
        problems.push(problem(
            "base",
            "the turn did not start from exactly that revision's files",
        ));
    }
    problems
}
