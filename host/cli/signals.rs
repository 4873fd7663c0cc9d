//! What a signal does. The first cancels, so that the work is still collected. A second Ctrl-C does
//! not wait.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::Result;
use run_agent::Control;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::exit::Exit;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How long a cancelled command waits for somebody to read what it has to say.
const PATIENCE: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// Shared by the work that must not be cut short.
static WORKING: RwLock<()> = RwLock::new(());

pub fn cancel_on_signals() -> Result<Control> {
    let cancelled = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register_conditional_shutdown(
        SIGINT,
        Exit::Signal as i32,
        cancelled.clone(),
    )?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, cancelled.clone())?;
    }
    let control = Control::with_flag(cancelled);
    let watched = control.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(LOOK_EVERY);
            if watched.is_cancelled()
                && is_output_stalled()
                && let Ok(_idle) = WORKING.try_write()
            {
                signal_hook::low_level::exit(Exit::Signal as i32);
            }
        }
    });
    Ok(control)
}

/// A command whose output nobody reads is not ended during `work`.
pub fn uncut<T>(work: impl FnOnce() -> T) -> T {
    let _working = WORKING.read();
    work()
}

fn is_output_stalled() -> bool {
    let is_stalled = |stream| poll(&mut [stream], Some(&PATIENCE)) == Ok(0);
    let (stdout, stderr) = (io::stdout(), io::stderr());
    is_stalled(PollFd::new(&stdout, PollFlags::OUT))
        || is_stalled(PollFd::new(&stderr, PollFlags::OUT))
}
