//! Counting what goes through a gateway, against its budget.

use std::collections::BTreeSet;
use std::sync::Mutex;

use run_agent_base::lock;

use super::usage::{Tokens, UsageScanner};

/// The most names of models, and of what was taken out of requests, that are recorded.
const MAX_NAMES: usize = 32;

#[derive(Clone, Copy, Default)]
pub struct Budget {
    pub requests: Option<u64>,
    pub tokens: Option<u64>,
}

/// The part of a [`Budget`] for which a request was refused.
#[derive(Clone, Copy)]
pub enum Exhausted {
    Requests,
    Tokens,
}

/// What has gone through a gateway.
pub struct Usage {
    pub models: Vec<String>,
    pub requests: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub uncounted_replies: u64,
}

#[derive(Default)]
pub struct Tally {
    models: BTreeSet<String>,
    /// What was taken out of requests.
    pub removed: BTreeSet<String>,
    requests: u64,
    tokens: Tokens,
    /// Requests that may have cost tokens, and have not given a final count.
    uncounted: u64,
    /// What those are charged against the budget: a token for every four bytes.
    estimated: u64,
    pub exhausted: Option<Exhausted>,
}

impl Tally {
    pub fn usage(&self) -> Usage {
        Usage {
            models: self.models.iter().cloned().collect(),
            requests: self.requests,
            input_tokens: self.tokens.input,
            output_tokens: self.tokens.output,
            uncounted_replies: self.uncounted,
        }
    }

    /// Whether the budget has room for a request, which is then counted if it `infers`.
    pub fn admit(&mut self, budget: Budget, infers: bool, model: Option<String>) -> bool {
        let spent = self
            .tokens
            .input
            .saturating_add(self.tokens.output)
            .saturating_add(self.estimated);
        if infers && budget.requests.is_some_and(|most| self.requests >= most) {
            self.exhausted.get_or_insert(Exhausted::Requests);
        } else if infers && budget.tokens.is_some_and(|most| spent >= most) {
            self.exhausted.get_or_insert(Exhausted::Tokens);
        }
        if infers && self.exhausted.is_none() {
            self.requests += 1;
            self.uncounted += 1;
            if let Some(model) = model {
                record(&mut self.models, model);
            }
        }
        self.exhausted.is_none()
    }
}

/// The name is the agent's own text, and is attested, so only a short and plain one is kept.
pub fn record(names: &mut BTreeSet<String>, name: String) {
    let is_plain = name.len() <= 128
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._:/@[]".contains(c));
    if is_plain && names.len() < MAX_NAMES {
        names.insert(name);
    }
}

/// One request's share of the tally. It is uncounted from its admission until its last totals.
pub struct Meter<'a> {
    /// `None` for a request that is free.
    tally: Option<&'a Mutex<Tally>>,
    /// Of the request and the reply.
    bytes: usize,
    scanner: UsageScanner,
    counted: bool,
}

impl<'a> Meter<'a> {
    pub fn new(tally: Option<&'a Mutex<Tally>>, request_bytes: usize) -> Self {
        Self {
            tally,
            bytes: request_bytes,
            scanner: UsageScanner::default(),
            counted: false,
        }
    }

    /// Takes the next piece of the reply's JSON.
    pub fn feed(&mut self, piece: &[u8]) {
        let Some(tally) = self.tally else { return };
        let before = self.scanner.tokens;
        self.bytes += piece.len();
        self.scanner.feed(piece);
        let after = self.scanner.tokens;
        {
            let total = &mut lock(tally).tokens;
            total.input = total.input.saturating_add(after.input - before.input);
            total.output = total.output.saturating_add(after.output - before.output);
        }
        self.set_counted(self.scanner.settled);
    }

    pub fn set_counted(&mut self, counted: bool) {
        if let Some(tally) = self.tally.filter(|_| counted != self.counted) {
            let uncounted = &mut lock(tally).uncounted;
            *uncounted = if counted {
                *uncounted - 1
            } else {
                *uncounted + 1
            };
        }
        self.counted = counted;
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if let Some(tally) = self.tally.filter(|_| !self.counted) {
            lock(tally).estimated += self.bytes as u64 / 4;
        }
    }
}
