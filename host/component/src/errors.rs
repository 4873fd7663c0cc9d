//! The component's errors as the host's, and the other way round.

use run_agent_base::error::{Aftermath, BackendError, BrokenTurn, Error};

use super::wit::artifact_store::StoreError;
use super::wit::artifact_tool::Overlap;
use super::wit::sprites::SpriteError;
use super::wit::turns::{self, Step, TurnError};
use super::wit::types::Invalid;

macro_rules! convert {
    ($from:ident => $to:ident) => {
        impl From<$from> for $to {
            fn from(error: $from) -> Self {
                match error {
                    $from::NoSuchSprite => Self::NoSuchSprite,
                    $from::NoSuchCheckpoint => Self::NoSuchCheckpoint,
                    $from::NoSuchFile => Self::NoSuchFile,
                    $from::NotAFile => Self::NotAFile,
                    $from::NameTaken => Self::NameTaken,
                    $from::Busy => Self::Busy,
                    $from::Failed(message) => Self::Failed(message),
                }
            }
        }
    };
}

convert!(BackendError => SpriteError);
convert!(SpriteError => BackendError);

impl From<Error> for SpriteError {
    fn from(error: Error) -> Self {
        BackendError::from(error).into()
    }
}

impl From<Invalid> for Error {
    fn from(Invalid { field, problem }: Invalid) -> Self {
        Self::Invalid {
            field: if field.is_empty() {
                "input".into()
            } else {
                field
            },
            problem,
        }
    }
}

impl From<TurnError> for Error {
    fn from(error: TurnError) -> Self {
        let failure = match error {
            TurnError::Invalid(invalid) => return invalid.into(),
            TurnError::LookupFailed(problem) => {
                return Self::Service {
                    service: "fountain",
                    problem,
                };
            }
            TurnError::Failed(failure) => failure,
        };
        let step = match failure.step {
            Step::Create => "set up",
            Step::Checkpoint => "take a checkpoint",
            Step::Stage => "stage the turn",
            Step::Exec => "run the agent",
            Step::Collect => "collect the work",
            Step::Keep => "store the turn that ran",
        };
        let aftermath = match failure.aftermath {
            turns::Aftermath::Untouched => Aftermath::Untouched,
            turns::Aftermath::Destroyed => Aftermath::Destroyed,
            turns::Aftermath::Restored => Aftermath::Restored,
            turns::Aftermath::Kept => Aftermath::Kept,
            turns::Aftermath::UndoFailed(cause) => Aftermath::UndoFailed(cause.into()),
        };
        Self::Broken(Box::new(BrokenTurn {
            step,
            cause: failure.cause.into(),
            sprite: failure.sprite,
            checkpoint: failure.checkpoint,
            aftermath,
        }))
    }
}

/// Reports a trap, or any other failure of the runtime, as the component's.
pub trait OrTrap<T> {
    fn or_trap(self) -> Result<T, Error>;
}

impl<T> OrTrap<T> for wasmtime::Result<T> {
    fn or_trap(self) -> Result<T, Error> {
        self.map_err(|error| Error::Component(error.root_cause().to_string()))
    }
}

impl From<Overlap> for Error {
    fn from(overlap: Overlap) -> Self {
        Self::Overlap {
            protected: overlap.protected.into(),
            root: overlap.root.into(),
        }
    }
}

impl From<Error> for StoreError {
    /// The agent reads this, and must not learn the host's paths from it.
    fn from(error: Error) -> Self {
        Self::Failed(match error {
            Error::Io { source, .. } => source.kind().to_string(),
            error => error.to_string(),
        })
    }
}

impl From<BackendError> for StoreError {
    fn from(error: BackendError) -> Self {
        match error {
            BackendError::NoSuchFile => Self::NoSuchFile,
            BackendError::NotAFile => Self::NotAFile,
            error => Self::Failed(error.to_string()),
        }
    }
}
