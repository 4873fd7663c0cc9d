//! Making, listing and destroying sprites, and their network policy.

use std::collections::HashMap;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use bytes::Bytes;
use run_agent_base::id::Id;
use run_agent_base::lock;
use run_agent_gate::egress;
use run_agent_gate::egress::{Policy, Ports, Rule};
use run_agent_gate::gate::Gate;
use run_agent_runner::history::{Purpose, SpriteRecord};
use run_agent_sprite::{Backend, BackendError, NetworkRule};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Emulator, Misbehaviour, Refusal, Reply, Shared, blocking, timestamp_of};

const SCOPE: &str = "emulator";
const LONGEST_NAME: usize = 63;
const LARGEST_PAGE: usize = 50;

impl Emulator {
    pub(super) fn record(&self, name: &str) -> Reply<SpriteRecord> {
        Ok(self
            .history()
            .sprite(SCOPE, name)?
            .ok_or(BackendError::NoSuchSprite)?)
    }

    pub(super) fn gate(&self, name: &str) -> Reply<Gate> {
        let rules = self.record(name)?.own_policy.unwrap_or_default();
        Ok(lock(&self.gates)
            .entry(name.into())
            .or_insert_with(|| Gate::new(policy_of(&rules).unwrap_or_default()))
            .clone())
    }

    /// For the two routes on which the service has answered 500.
    fn record_or(&self, name: &str, recorded_error: &str) -> Reply<SpriteRecord> {
        self.record(name).map_err(|refusal| {
            if self.misbehaviours.has(Misbehaviour::F12) {
                Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, recorded_error)
            } else {
                refusal
            }
        })
    }
}

fn describe(sprite: &SpriteRecord) -> Value {
    let time = timestamp_of(sprite.used);
    json!({
        "id": format!("sprite-{}", Id::of(&sprite.name).short()),
        "name": sprite.name,
        "status": "warm",
        "url": format!("https://{}.sprites.invalid", sprite.name),
        "url_settings": { "auth": "sprite" },
        "organization": "emulator",
        "created_at": time,
        "updated_at": time,
        "version": null,
        "environment_version": null,
    })
}

pub async fn create(State(emulator): Shared, body: Bytes) -> Reply<(StatusCode, Json<Value>)> {
    let name = super::text_field(&body, "name");
    if name.len() > LONGEST_NAME
        || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    {
        return Err(Refusal(
            StatusCode::BAD_REQUEST,
            json!({ "errors": ["invalid sprite name format"] }),
        ));
    }
    blocking(&emulator, move |emulator| {
        // The lock makes a second create wait until the first has its record.
        let _lock = emulator.store.lock(&name)?;
        if emulator.record(&name).is_ok() {
            return Err(Refusal::new(
                StatusCode::CONFLICT,
                format!("A sprite named '{name}' already exists."),
            ));
        }
        emulator
            .local
            .destroy(&name)
            .and_then(|()| emulator.local.create(&name, None))?;
        let sprite = SpriteRecord::new(SCOPE, &name, Purpose::Named, None);
        emulator.history().save_sprite(&sprite)?;
        Ok((StatusCode::CREATED, Json(describe(&sprite))))
    })
    .await
}

pub async fn get(State(emulator): Shared, Path(name): Path<String>) -> Reply<Json<Value>> {
    Ok(Json(describe(
        &emulator.record_or(&name, "failed to retrieve sprite")?,
    )))
}

pub async fn list(
    State(emulator): Shared,
    Query(query): Query<HashMap<String, String>>,
) -> Reply<Json<Value>> {
    let text = |name: &str| query.get(name).map_or_default(String::as_str);
    let size = text("max_results")
        .parse()
        .unwrap_or(LARGEST_PAGE)
        .clamp(1, LARGEST_PAGE);
    let mut sprites = emulator.history().sprites()?;
    sprites.retain(|sprite| {
        sprite.name.starts_with(text("prefix")) && sprite.name.as_str() > text("continuation_token")
    });
    let token = (sprites.len() > size).then(|| sprites[size - 1].name.clone());
    let has_more = token.is_some() || emulator.misbehaviours.has(Misbehaviour::F9);
    Ok(Json(json!({
        "sprites": sprites.iter().take(size).map(describe).collect::<Value>(),
        "has_more": has_more,
        "next_continuation_token": token,
    })))
}

pub async fn destroy(State(emulator): Shared, Path(name): Path<String>) -> Reply<StatusCode> {
    blocking(&emulator, move |emulator| {
        let _lock = emulator.store.lock(&name)?;
        emulator.record_or(&name, "failed to delete sprite")?;
        emulator.history().forget_sprite(SCOPE, &name)?;
        lock(&emulator.gates).remove(&name);
        lock(&emulator.serving).remove(&name);
        emulator.local.destroy(&name)?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

pub async fn policy(State(emulator): Shared, Path(name): Path<String>) -> Reply<Json<Value>> {
    Ok(Json(
        json!({ "rules": emulator.record(&name)?.own_policy.unwrap_or_default() }),
    ))
}

pub async fn set_policy(
    State(emulator): Shared,
    Path(name): Path<String>,
    body: Bytes,
) -> Reply<StatusCode> {
    #[derive(Deserialize)]
    struct Asked {
        rules: Vec<NetworkRule>,
    }
    let invalid = || Refusal::new(StatusCode::BAD_REQUEST, "invalid network policy");
    let Asked { rules } = serde_json::from_slice(&body).map_err(|_| invalid())?;
    emulator
        .gate(&name)?
        .set_policy(policy_of(&rules).ok_or_else(invalid)?);
    emulator.history().save_sprite(&SpriteRecord {
        own_policy: Some(rules),
        ..emulator.record(&name)?
    })?;
    Ok(StatusCode::NO_CONTENT)
}

/// Unlike the service, an address that a rule names is let through, so that mocks can be reached.
fn policy_of(rules: &[NetworkRule]) -> Option<Policy> {
    let everything = Rule {
        host: "*".into(),
        ports: Ports::Any,
    };
    let mut policy = Policy {
        allowed: rules.is_empty().then_some(everything).into_iter().collect(),
        denied: Vec::new(),
    };
    for rule in rules {
        let host = rule.domain.as_deref().and_then(|domain| {
            if domain.starts_with('*') {
                Some(domain.to_lowercase())
            } else {
                egress::normalize(domain)
            }
        });
        match (host, rule.action.as_deref(), rule.include.as_deref()) {
            (Some(host), Some("allow"), None) => policy.allowed.push(Rule {
                host,
                ports: Ports::Any,
            }),
            (Some(host), Some("deny"), None) => policy.denied.push(host),
            (None, None, Some("defaults")) => policy.allowed.extend(
                Policy::parse(&["github", "npm", "pypi", "crates"].map(String::from))
                    .ok()?
                    .allowed,
            ),
            _ => return None,
        }
    }
    Some(policy)
}
