//! How long to wait between two measurements of a command.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// Looking at a great many processes takes at most this share of one processor.
const SHARE_OF_TIME: u32 = 20;
/// More commands than this share the measurements that this many would get. Otherwise a hundred
/// idle ones take a whole processor, and each sandbox, being a fork, keeps its own copy of every
/// page that their meters write.
const MOST_AT_FULL_PACE: u32 = 16;

static MEASURED: AtomicU32 = AtomicU32::new(0);

/// Counts its command among those that this process measures, until it is dropped.
pub struct Pace(());

impl Pace {
    pub fn join() -> Self {
        MEASURED.fetch_add(1, Ordering::Relaxed);
        Self(())
    }

    pub fn pause_after(&self, last_cost: Duration) -> Duration {
        pause(last_cost, MEASURED.load(Ordering::Relaxed))
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        MEASURED.fetch_sub(1, Ordering::Relaxed);
    }
}

fn pause(last_cost: Duration, commands: u32) -> Duration {
    let shared = SHORTEST_PAUSE * commands / MOST_AT_FULL_PACE;
    SHORTEST_PAUSE.max(shared).max(last_cost * SHARE_OF_TIME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_grows_only_with_a_costly_measurement_or_many_commands() {
        for (cost, commands, expected) in [(0, 1, 25), (1, 16, 25), (10, 1, 200), (1, 160, 250)] {
            assert_eq!(
                pause(Duration::from_millis(cost), commands),
                Duration::from_millis(expected)
            );
        }
    }
}
