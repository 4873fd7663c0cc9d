//! A running turn on stderr. Nobody may be reading that, and the turn must not wait for them.

use std::io::{self, BufRead, IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use run_agent::{Consent, Observer, Progress};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::terminal::{self, Style, count, one_line, paint, say};

const CONSENT_PATIENCE: Duration = Duration::from_secs(120);
/// Lines that come while this many are waiting are only counted.
const MOST_WAITING: usize = 4096;

enum Item {
    Line(String),
    /// Asks to be told when all before it has been written.
    Mark(mpsc::Sender<()>),
}

#[derive(Default)]
struct Counts {
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

/// Shows a turn, and asks for consent if a person is there.
pub struct Live {
    queue: mpsc::Sender<Item>,
    counts: Arc<Counts>,
}

fn dim(text: &str) -> String {
    paint(&io::stderr(), Style::Dim, text)
}

impl Live {
    pub fn start() -> Self {
        let (queue, items) = mpsc::channel();
        let live = Self { queue, counts: Arc::default() };
        let counts = live.counts.clone();
        std::thread::spawn(move || {
            for item in items {
                match item {
                    Item::Mark(reached) => drop(reached.send(())),
                    Item::Line(line) => {
                        say(line);
                        if counts.waiting.fetch_sub(1, Ordering::Relaxed) == 1
                            && let dropped @ 1.. = counts.dropped.swap(0, Ordering::Relaxed)
                        {
                            say(dim(&format!("[{} not shown]", count(dropped, "line"))));
                        }
                    }
                }
            }
        });
        live
    }

    /// Waits until all progress so far has been written, for at most `patience`.
    pub fn catch_up(&self, patience: Duration) {
        let (mark, reached) = mpsc::channel();
        let _ = self.queue.send(Item::Mark(mark)).map(|()| reached.recv_timeout(patience));
    }
}

impl Observer for Live {
    fn progress(&self, step: &Progress) {
        let line = match step {
            Progress::AgentStarted { turn, sprite } => dim(&format!("Turn {turn} started in {sprite}")),
            Progress::Message(text) => format!("{} {}", dim("│"), one_line(text, 200)),
            Progress::Tool(text) => dim(&format!("│ → {}", one_line(text, 160))),
            Progress::Warning(text) => {
                format!("{} {}", dim("│"), paint(&io::stderr(), Style::Yellow, one_line(text, 200)))
            }
            Progress::Output(line) => format!("{} {}", dim("│"), terminal::plain(line)),
            Progress::CheckStarted => dim("Running the check"),
            _ => return,
        };
        if self.counts.waiting.load(Ordering::Relaxed) >= MOST_WAITING {
            self.counts.dropped.fetch_add(1, Ordering::Relaxed);
        } else {
            self.counts.waiting.fetch_add(1, Ordering::Relaxed);
            let _ = self.queue.send(Item::Line(line));
        }
    }

    fn approve(&self, consent: &Consent) -> Option<bool> {
        static ASKING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = ASKING.lock().ok()?;
        let stdin = Some(io::stdin()).filter(|stdin| stdin.is_terminal() && io::stderr().is_terminal())?;
        self.catch_up(Duration::MAX);
        let what =
            consent.name.as_ref().map_or("the list of artifacts".into(), |name| format!("the artifact `{name}`"));
        let (component, project) = (one_line(&consent.component, 80), one_line(&consent.project, 200));
        let _ = write!(
            io::stderr(),
            "The agent wants to read {what} of the component `{component}` in `{project}`. Allow it? [y/N] "
        );
        let asked_at = Instant::now();
        while poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&Timespec { tv_sec: 0, tv_nsec: 200_000_000 }))
            != Ok(1)
        {
            if consent.is_withdrawn() || asked_at.elapsed() > CONSENT_PATIENCE {
                return None;
            }
        }
        Some(
            stdin
                .lock()
                .lines()
                .next()?
                .is_ok_and(|answer| ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())),
        )
    }
}
