//! The exit codes.

use run_agent::{ErrorKind, Stop, Turn};

/// Ordered so that, of several turns, the greatest is the one to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    /// The turn or its check failed, a receipt is not valid, or an apply was refused.
    Failed = 1,
    /// Nothing was started.
    Usage = 2,
    Machine = 3,
    Limit = 124,
    Signal = 130,
}

impl Exit {
    pub fn of_turn(turn: &Turn) -> Self {
        match (
            turn.stopped
                .or(turn.check.as_ref().and_then(|check| check.stopped)),
            &turn.check,
        ) {
            (Some(Stop::Cancelled), _) => Self::Signal,
            (Some(_), _) => Self::Limit,
            (None, Some(check)) if check.exit_code.is_none() => Self::Machine,
            _ if turn.succeeded() => Self::Done,
            _ => Self::Failed,
        }
    }

    pub fn of_error(error: &anyhow::Error) -> Self {
        match kind_of(error) {
            ErrorKind::Usage => Self::Usage,
            ErrorKind::Refused => Self::Failed,
            ErrorKind::Machine => Self::Machine,
        }
    }
}

pub fn kind_of(error: &anyhow::Error) -> ErrorKind {
    error
        .downcast_ref()
        .map_or(ErrorKind::Machine, run_agent::Error::kind)
}
