//! Turning an agent's stdout, which is JSON lines, into progress, an answer and an outcome.

use std::collections::{BTreeSet, VecDeque};

use serde_json::Value;

use crate::wit::observer::Progress;

/// Longer lines are tool results that carry whole files. They are hashed, but not read.
const MAX_LINE_BYTES: usize = 4 << 20;
const MAX_ANSWER_BYTES: usize = 1 << 20;
const MAX_PROGRESS_BYTES: usize = 2000;
const MAX_VERSION_BYTES: usize = 64;

/// Reads one event.
pub type Interpreter = Box<dyn Fn(&Value, &mut Reading)>;

/// What goes back to an agent that converses.
#[derive(Debug, PartialEq)]
pub enum Reply {
    Line(Vec<u8>),
    End,
}

/// What the events so far come to.
#[derive(Debug, Default)]
pub struct Reading {
    pub answer: Option<String>,
    pub failure: Option<String>,
    /// Whether the last event that matters was a success.
    pub succeeded: bool,
    /// Not yet shown.
    pub progress: Vec<Progress>,
    /// Not yet sent.
    pub replies: Vec<Reply>,
    /// Whether it has failed for good, and would only go on trying.
    pub is_hopeless: bool,
    /// The CLI's own.
    pub version: Option<String>,
    /// The set-up's paths at which the sprite's home has something else.
    pub shadowed: BTreeSet<String>,
    /// Calls to an agent that converses, each of which waits for the answer to the one before.
    pub unsent_calls: VecDeque<Value>,
    /// Whether `answer` is a message whose pieces are still arriving.
    mid_message: bool,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn clipped(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].to_owned()
}

impl Reading {
    pub fn message(&mut self, message: &str) {
        self.message_piece(message);
        self.end_message();
    }

    pub fn message_piece(&mut self, piece: &str) {
        self.succeeded = false;
        let answer = self.answer.get_or_insert_default();
        if !std::mem::replace(&mut self.mid_message, true) {
            answer.clear();
        }
        answer.push_str(&clipped(piece, MAX_ANSWER_BYTES - answer.len()));
    }

    /// Whether nothing but a warning has come since the last piece of a message.
    pub fn ends_in_message(&self) -> bool {
        self.mid_message
    }

    fn end_message(&mut self) {
        if std::mem::take(&mut self.mid_message) {
            self.progress.push(Progress::Message(clipped(
                self.answer.as_deref().unwrap_or_default(),
                MAX_PROGRESS_BYTES,
            )));
        }
    }

    /// Shows a tool call by its name and its most telling argument.
    pub fn tool(&mut self, name: &str, input: &Value) {
        self.end_message();
        self.succeeded = false;
        let keys = [
            "command",
            "file_path",
            "filePath",
            "path",
            "pattern",
            "name",
            "url",
        ];
        let detail = keys
            .iter()
            .find_map(|key| input[key].as_str())
            .unwrap_or_default();
        self.progress.push(Progress::Tool(clipped(
            format!("{name} {detail}").trim(),
            MAX_PROGRESS_BYTES,
        )));
    }

    pub fn warning(&mut self, message: &str) {
        self.progress
            .push(Progress::Warning(clipped(message, MAX_PROGRESS_BYTES)));
    }

    pub fn succeed(&mut self, answer: Option<&str>) {
        self.end_message();
        if let Some(answer) = answer {
            self.answer = Some(clipped(answer, MAX_ANSWER_BYTES));
        }
        self.succeeded = true;
        self.failure = None;
    }

    pub fn fail(&mut self, message: &str) {
        self.end_message();
        self.succeeded = false;
        self.failure = Some(clipped(message, MAX_PROGRESS_BYTES));
    }

    /// It is attested, so only the first counts, and only a short and plain one.
    pub fn note_version(&mut self, version: &str) {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".+-".contains(c);
        if self.version.is_none()
            && (1..=MAX_VERSION_BYTES).contains(&version.len())
            && version.chars().all(is_plain)
        {
            self.version = Some(version.into());
        }
    }

    pub fn send(&mut self, message: &Value) {
        self.replies.push(Reply::Line(json_line(message)));
    }
}

pub fn json_line(message: &Value) -> Vec<u8> {
    format!("{message}\n").into_bytes()
}

/// Splits a stream into lines for an interpreter, in bounded memory.
pub struct Events<'a> {
    interpreter: Option<&'a Interpreter>,
    line: Vec<u8>,
    overlong: bool,
    pub reading: Reading,
}

impl<'a> Events<'a> {
    pub fn new(interpreter: Option<&'a Interpreter>) -> Self {
        Self {
            interpreter,
            line: Vec::new(),
            overlong: false,
            reading: Reading::default(),
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if self.interpreter.is_none() {
            return;
        }
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.overlong |= self.line.len() + piece.len() > MAX_LINE_BYTES;
            if !self.overlong {
                self.line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        if let Some(interpret) = self.interpreter
            && !self.overlong
            && let Ok(event) = serde_json::from_slice::<Value>(&self.line)
        {
            interpret(&event, &mut self.reading);
        }
        self.line.clear();
        self.overlong = false;
    }

    pub fn finish(mut self) -> Reading {
        self.end_line();
        self.reading
    }
}
