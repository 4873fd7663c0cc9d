//! A turn as one self-contained page. It has no script, and its policy lets it load nothing.

use std::fmt::Write;
use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use anyhow::Result;
use run_agent::receipt::{Verdict, Verification};
use run_agent::{Runner, Turn};
use serde_json::Value;

use crate::report;
use crate::terminal::plain;

const MAX_DIFF_BYTES: usize = 4 << 20;
const STYLE: &str = include_str!("page.css");

fn escape(text: &str) -> String {
    plain(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

/// `camelCase` or `kebab-case`, in words.
fn label(name: &str) -> String {
    name.chars()
        .flat_map(|c| {
            c.is_uppercase()
                .then_some(' ')
                .into_iter()
                .chain([if c == '-' {
                    ' '
                } else {
                    c.to_ascii_lowercase()
                }])
        })
        .collect()
}

fn words(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(words).collect::<Vec<_>>().join(", "),
        Value::Object(_) => fields(value)
            .map(|(name, value)| format!("{name}: {value}"))
            .collect::<Vec<_>>()
            .join("\n"),
        other => other.to_string(),
    }
}

/// An object's fields in words, with times and sizes in their usual units.
fn fields(object: &Value) -> impl Iterator<Item = (String, String)> {
    object
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| {
            match (
                name.strip_suffix("Ms"),
                name.strip_suffix("Bytes"),
                value.as_u64(),
            ) {
                (Some(name), _, Some(time)) => (
                    label(name),
                    humantime::format_duration(Duration::from_millis(time)).to_string(),
                ),
                (_, Some(name), Some(size)) => (label(name), format!("{} MiB", size >> 20)),
                _ if value.is_object() => (
                    label(name),
                    words(value).replace('\n', ", ").replace(':', ""),
                ),
                _ => (label(name), words(value)),
            }
        })
}

fn table(rows: impl IntoIterator<Item = (String, String)>) -> String {
    let rows: String = rows
        .into_iter()
        .map(|(name, value)| {
            format!(
                "<tr><th>{}</th><td>{}</td></tr>",
                escape(&name),
                escape(&value)
            )
        })
        .collect();
    format!("<table>{rows}</table>")
}

fn diff(patch: impl Read) -> Result<String> {
    let (mut html, mut in_hunk, mut in_binary) = (String::new(), false, false);
    let mut lines = BufReader::new(patch).split(b'\n');
    while let Some(bytes) = (html.len() < MAX_DIFF_BYTES)
        .then(|| lines.next())
        .flatten()
        .transpose()?
    {
        let line = &*String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_DIFF_BYTES)]);
        if !in_hunk
            && ["index ", "--- ", "+++ "]
                .iter()
                .any(|start| line.starts_with(start))
        {
            continue;
        }
        let class = match line.as_bytes().first() {
            _ if line.starts_with("diff --git ") => {
                (in_hunk, in_binary) = (false, false);
                "file"
            }
            _ if in_binary => continue,
            Some(b'@') => {
                in_hunk = true;
                "hunk"
            }
            Some(b'+') if in_hunk => "added",
            Some(b'-') if in_hunk => "removed",
            _ if in_hunk => "",
            _ => {
                in_binary = line == "GIT binary patch";
                "meta"
            }
        };
        write!(html, "<span class=\"{class}\">{}</span>", escape(line))?;
    }
    Ok(format!(
        "<pre class=\"diff\">{html}</pre>{}",
        if lines.next().is_some() {
            "<p>The patch goes on; <code>run-agent diff</code> prints all of it.</p>"
        } else {
            ""
        }
    ))
}

pub fn page(runner: &Runner, turn: &Turn, verification: &Verification) -> Result<String> {
    let statement: Value = serde_json::from_str(&turn.statement()?)?;
    let (definition, details) = (
        &statement["predicate"]["buildDefinition"],
        &statement["predicate"]["runDetails"],
    );
    let mut body = String::new();
    let mut section = |title: &str, html: String| write!(body, "<h2>{}</h2>{html}", escape(title));
    let text = |text: &str| format!("<pre>{}</pre>", escape(text));

    let project = turn
        .project
        .as_ref()
        .and_then(|path| path.file_name())
        .map(|name| ("project".into(), name.to_string_lossy().into()));
    let check = turn
        .check
        .as_ref()
        .map(|check| ("check".into(), check.command.clone()));
    let times = (
        "ran".into(),
        format!("{} to {}", turn.started_at(), turn.ended_at()),
    );
    section(
        "Turn",
        table(project.into_iter().chain([times]).chain(check)),
    )?;
    if !turn.notices.is_empty() {
        section(
            "Notices",
            table(
                turn.notices
                    .iter()
                    .map(|notice| (notice.code.clone(), notice.message.clone())),
            ),
        )?;
    }
    section(
        "Agent and prompt",
        text(format!("{}\n\n{}", turn.agent, turn.prompt).trim_end()),
    )?;
    for (title, said) in [
        ("Answer, in the agent's words", &turn.answer),
        ("Failure, in the agent's words", &turn.failure),
    ] {
        said.iter()
            .try_for_each(|said| section(title, text(said)))?;
    }
    match &turn.changes {
        Some(_) if !turn.leaks.is_empty() => section(
            "Changes",
            "<p>Left out, since the turn wrote down a secret.</p>".into(),
        )?,
        Some(changes) if changes.files.is_empty() => section("No files changed", String::new())?,
        Some(changes) => section(
            &report::change_summary(changes),
            diff(runner.readable_patch(turn)?)?,
        )?,
        None => {}
    }
    section(
        "Limits asked for",
        table(fields(&definition["externalParameters"]["limits"])),
    )?;
    let observed = details["byproducts"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|byproduct| {
            let mut seen = byproduct["annotations"].clone();
            // The history's copy has secrets masked.
            if let Some(check) = turn.check.as_ref().filter(|_| byproduct["name"] == "check") {
                seen["command"] = check.command.as_str().into();
            }
            (label(&words(&byproduct["name"])), words(&seen))
        });
    section("What the host observed", table(observed))?;
    let resources = [&statement["subject"], &definition["resolvedDependencies"]]
        .into_iter()
        .flat_map(|list| list.as_array().into_iter().flatten().skip(1));
    let resources = resources.map(|resource| {
        (
            words(&resource["name"]),
            resource.get("digest").map_or("not measured".into(), words),
        )
    });
    let facts = [
        ("attestation", turn.attestation_ref().into()),
        ("builder", words(&details["builder"])),
    ];
    section(
        "Receipt",
        table(
            facts
                .map(|(name, value)| (name.into(), value))
                .into_iter()
                .chain(resources),
        ),
    )?;

    let authentic = verification.verdict != Verdict::Forged;
    let signature = if authentic {
        "Its receipt verified when this page was made; the page itself proves nothing."
    } else {
        "Its receipt did NOT verify when this page was made."
    };
    let (id, verdict, class) = (
        &turn.id,
        escape(&report::verdict(turn)),
        if turn.succeeded() && authentic {
            "good"
        } else {
            "bad"
        },
    );
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" \
         content=\"width=device-width\"><meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'\"><title>Turn \
         {id}</title><style>{STYLE}</style><header class=\"{class}\"><h1>Turn {id} \
         {verdict}</h1><p>On the {} backend. {signature}</p></header>{body}</html>\n",
        escape(&turn.backend)
    ))
}
