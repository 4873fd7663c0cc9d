//! The one stream of a turn's events, as lines for people or as JSON for programs.

use std::io;

use run_agent::Progress;
use serde::Serialize;
use serde_json::Value;

use crate::terminal::{self, Style, count, one_line, paint};

/// It goes up when an event changes its meaning. New types and fields can come without that.
const VERSION: u32 = 1;

#[derive(Serialize)]
#[serde(tag = "type", content = "data", rename_all = "kebab-case")]
pub enum Event {
    /// This many events were not passed on, since nobody was reading.
    Dropped(usize),
    /// What `--json` prints for a turn. It is the last event.
    Result(Value),
    /// What `--json` prints for an error. It is the last event.
    Error(Value),
    #[serde(untagged)]
    Progress(Progress),
}

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    event: &'a Event,
}

fn dim(text: &str) -> String {
    paint(&io::stderr(), Style::Dim, text)
}

impl Event {
    /// Writes it to stdout, as one line of JSON.
    pub fn print(&self) -> anyhow::Result<()> {
        terminal::print_json(&Versioned {
            version: VERSION,
            event: self,
        })
    }

    /// Writes it to stderr. The end of a turn has a report of its own.
    pub fn show(&self) {
        let line = match self {
            Self::Dropped(lines) => dim(&format!("[{} not shown]", count(*lines, "line"))),
            Self::Progress(Progress::AgentStarted { turn, sprite }) => {
                dim(&format!("Turn {turn} started in {sprite}"))
            }
            Self::Progress(Progress::Message(text)) => {
                format!("{} {}", dim("│"), one_line(text, 200))
            }
            Self::Progress(Progress::Tool(text)) => dim(&format!("│ → {}", one_line(text, 160))),
            Self::Progress(Progress::Warning(text)) => {
                format!(
                    "{} {}",
                    dim("│"),
                    paint(&io::stderr(), Style::Yellow, one_line(text, 200))
                )
            }
            Self::Progress(Progress::Output(line)) => {
                format!("{} {}", dim("│"), terminal::plain(line))
            }
            Self::Progress(Progress::OutputSkipped(bytes)) => {
                dim(&format!("│ [{bytes} bytes not shown]"))
            }
            Self::Progress(Progress::CheckStarted) => dim("Running the check"),
            _ => return,
        };
        terminal::say(line);
    }
}
