//! Writing for people. Whatever an agent or a sprite wrote stays text: it never controls the
//! terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use run_agent::Notice;

#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// Control characters, and those that reorder text.
pub fn is_unsafe(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn plain(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            safe.extend(c.escape_default())
        } else {
            safe.push(c)
        }
    }
    safe
}

/// As `plain`, on one line of at most `width` characters.
pub fn one_line(text: &str, width: usize) -> String {
    let start = &text[..text.floor_char_boundary(width.saturating_mul(8))];
    let line = plain(&start.trim().replace(['\n', '\t'], " "));
    if line.chars().count() <= width {
        line
    } else {
        line.chars().take(width - 1).chain(['…']).collect()
    }
}

pub fn paint(stream: &impl IsTerminal, style: Style, text: impl Display) -> String {
    let wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    if wanted && stream.is_terminal() {
        format!("\x1b[{}m{text}\x1b[0m", style as u8)
    } else {
        text.to_string()
    }
}

/// One line on stderr, which has been made plain. Nobody may be reading.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn labelled(style: Style, label: &str, message: &str) {
    say(format_args!(
        "{} {}",
        paint(&io::stderr(), style, label),
        plain(message)
    ));
}

pub fn warning(message: &str) {
    labelled(Style::Yellow, "warning:", message);
}

pub fn hint(message: &str) {
    labelled(Style::Cyan, "hint:", message);
}

pub fn notices(notices: &[Notice]) {
    for notice in notices {
        labelled(
            Style::Yellow,
            "note:",
            &format!("{} [{}]", one_line(&notice.message, 2000), notice.code),
        );
    }
}

/// An error's message, and its hint.
pub fn describe(error: &anyhow::Error) -> (String, Option<String>) {
    match error.downcast_ref::<run_agent::Error>() {
        Some(error) => (error.to_string(), error.hint()),
        None => (format!("{error:#}"), None),
    }
}

/// What `--json` prints under `error`.
pub fn error_json(error: &anyhow::Error) -> serde_json::Value {
    let (message, hint) = describe(error);
    serde_json::json!({ "kind": crate::exit::kind_of(error), "message": message, "hint": hint })
}

pub fn error(error: &anyhow::Error) {
    let (message, advice) = describe(error);
    labelled(Style::Red, "error:", &message);
    if let Some(advice) = advice {
        say("");
        hint(&advice);
    }
}

/// One line of JSON on stdout. JSON leaves some control characters as they are; these are escaped.
pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    let mut json = serde_json::to_string(value)?;
    if json.contains(is_unsafe) {
        json = json
            .chars()
            .map(|c| {
                if is_unsafe(c) {
                    format!("\\u{:04x}", c as u32)
                } else {
                    c.into()
                }
            })
            .collect();
    }
    json.push('\n');
    Ok(io::stdout().write_all(json.as_bytes())?)
}

/// Exact bytes for a pipe or a file, and plain text for a terminal.
pub struct Guarded<W> {
    stream: W,
    /// The start of a character that the next write will end.
    partial: Vec<u8>,
}

impl<W> Guarded<W> {
    pub fn new(stream: W) -> Self {
        Self {
            stream,
            partial: Vec::new(),
        }
    }
}

impl<W: Write + IsTerminal> Write for Guarded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.stream.is_terminal() {
            return self.stream.write(bytes);
        }
        self.partial.extend_from_slice(bytes);
        let unfinished = self
            .partial
            .utf8_chunks()
            .last()
            .map_or(0, |chunk| chunk.invalid().len());
        let whole: Vec<u8> = self
            .partial
            .drain(..self.partial.len() - unfinished)
            .collect();
        self.stream
            .write_all(plain(&String::from_utf8_lossy(&whole)).as_bytes())
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

pub fn print_bytes(reader: impl io::Read) -> io::Result<()> {
    let mut stdout = Guarded::new(io::stdout().lock());
    io::copy(
        &mut io::BufReader::with_capacity(256 << 10, reader),
        &mut stdout,
    )?;
    stdout.flush()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Columns on stdout, from cells that have been made plain. With no rows it prints nothing.
pub fn print_table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> io::Result<()> {
    let rows: Vec<[String; N]> = (!rows.is_empty())
        .then(|| header.map(String::from))
        .into_iter()
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let mut out = io::BufWriter::new(io::stdout().lock());
    for row in &rows {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    out.flush()
}
