//! The service's recorded misbehaviours, which tests switch on. They strike by count, not by
//! chance.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use run_agent_base::lock;

use super::{Refusal, Reply};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Misbehaviour {
    /// The exit code comes only as one raw byte
    F1,
    /// Every second socket closes with no exit code
    F2,
    /// A socket stays open for 5 s after the exit
    F3,
    /// A restore reports success before it has happened
    F4,
    /// Every second restore fails with status 200; the others hang open, with the sprite down for a
    /// while
    F5,
    /// Output past 512 KB loses bytes
    F6,
    /// Every third command is killed as it starts, and any after 8 s
    F7,
    /// A missing file has no error code
    F8,
    /// A list always says that it has more
    F9,
    /// A sprite whose name is over 48 characters cannot be reached
    F10,
    /// Every third quick command closes with no frames
    F11,
    /// Bursts of 401 and 404 for live sprites, and 500 for a missing one
    F12,
    /// The start of the output and some later pieces are lost, and stderr arrives as stdout
    Lossy,
    /// A socket on which nothing happens for 30 s is dropped
    Idle,
}

pub struct Misbehaviours {
    /// How often each that is on has had the chance to strike.
    counts: Mutex<HashMap<Misbehaviour, u64>>,
    down_until: Mutex<Instant>,
}

impl Misbehaviours {
    pub fn new(on: &[Misbehaviour]) -> Self {
        Self {
            counts: Mutex::new(on.iter().map(|&misbehaviour| (misbehaviour, 0)).collect()),
            down_until: Mutex::new(Instant::now()),
        }
    }

    pub fn has(&self, misbehaviour: Misbehaviour) -> bool {
        lock(&self.counts).contains_key(&misbehaviour)
    }

    fn next_count(&self, misbehaviour: Misbehaviour) -> Option<u64> {
        let mut counts = lock(&self.counts);
        let count = counts.get_mut(&misbehaviour)?;
        Some(std::mem::replace(count, *count + 1))
    }

    /// True the first time, and then once in every `period`.
    pub fn strikes(&self, misbehaviour: Misbehaviour, period: u64) -> bool {
        self.next_count(misbehaviour)
            .is_some_and(|count| count % period == 0)
    }

    pub fn go_down(&self, time: Duration) {
        *lock(&self.down_until) = Instant::now() + time;
    }

    pub(super) fn admit(&self, path: &str) -> Reply<()> {
        let mut parts = path.split('/').skip(3);
        let (sprite, reaches_inside) = (parts.next().unwrap_or_default(), parts.next().is_some());
        let refusal = match self.next_count(Misbehaviour::F12).map(|count| count % 13) {
            Some(3) => (StatusCode::UNAUTHORIZED, "authentication failed"),
            Some(4 | 5) if !sprite.is_empty() => (StatusCode::NOT_FOUND, "sprite not found"),
            _ if reaches_inside && sprite.len() > 48 && self.has(Misbehaviour::F10) => {
                (StatusCode::BAD_GATEWAY, "bad gateway")
            }
            _ if reaches_inside && Instant::now() < *lock(&self.down_until) => {
                (StatusCode::SERVICE_UNAVAILABLE, "sprite is restarting")
            }
            _ => return Ok(()),
        };
        Err(Refusal::new(refusal.0, refusal.1))
    }
}
