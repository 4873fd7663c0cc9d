//! A running turn's events. Nobody may be reading them, and the turn must not wait for them.

use std::io::{self, BufRead, IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use run_agent::{Consent, Observer, Progress};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{QueueSelector, tcflush};

use crate::events::Event;
use crate::terminal::one_line;

const CONSENT_PATIENCE: Duration = Duration::from_secs(120);
/// Events that come while this many are waiting are only counted.
const MOST_WAITING: usize = 4096;

enum Item {
    Event(Event),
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

impl Live {
    /// `write` is called for each event, on a thread of its own.
    pub fn start(write: fn(&Event)) -> Self {
        let (queue, items) = mpsc::channel();
        let live = Self {
            queue,
            counts: Arc::default(),
        };
        let counts = live.counts.clone();
        std::thread::spawn(move || {
            for item in items {
                match item {
                    Item::Mark(reached) => drop(reached.send(())),
                    Item::Event(event) => {
                        write(&event);
                        if counts.waiting.fetch_sub(1, Ordering::Relaxed) == 1
                            && let dropped @ 1.. = counts.dropped.swap(0, Ordering::Relaxed)
                        {
                            write(&Event::Dropped(dropped));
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
        let _ = self
            .queue
            .send(Item::Mark(mark))
            .map(|()| reached.recv_timeout(patience));
    }
}

impl Observer for Live {
    fn progress(&self, step: &Progress) {
        if self.counts.waiting.load(Ordering::Relaxed) >= MOST_WAITING {
            self.counts.dropped.fetch_add(1, Ordering::Relaxed);
        } else {
            self.counts.waiting.fetch_add(1, Ordering::Relaxed);
            let _ = self.queue.send(Item::Event(Event::Progress(step.clone())));
        }
    }

    fn approve(&self, consent: &Consent) -> Option<bool> {
        static ASKING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = ASKING.lock().ok()?;
        let stdin =
            Some(io::stdin()).filter(|stdin| stdin.is_terminal() && io::stderr().is_terminal())?;
        self.catch_up(Duration::MAX);
        // What was typed before this question, such as a late answer to the last, is no answer.
        tcflush(&stdin, QueueSelector::IFlush).ok()?;
        let what = consent
            .name
            .as_ref()
            .map_or("the list of artifacts".into(), |name| {
                format!("the artifact `{name}`")
            });
        let (component, project) = (
            one_line(&consent.component, 80),
            one_line(&consent.project, 200),
        );
        let _ = write!(
            io::stderr(),
            "The agent wants to read {what} of the component `{component}` in `{project}`. Allow \
             it? [y/N] "
        );
        let asked_at = Instant::now();
        while poll(
            &mut [PollFd::new(&stdin, PollFlags::IN)],
            Some(&Timespec {
                tv_sec: 0,
                tv_nsec: 200_000_000,
            }),
        ) != Ok(1)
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
