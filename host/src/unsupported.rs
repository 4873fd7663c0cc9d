//! What stands in for the local backend off Linux. The store can be read there, but nothing runs.

use std::io::Read;

use crate::Error;
use crate::backend::{
    Backend, BackendError, BackendResult, Capabilities, Checkpoint, Command, File, Network, Process,
};

pub struct Unsupported;

impl Unsupported {
    pub fn error() -> Error {
        let fix = "Use Fly Sprites: set SPRITES_API_TOKEN, and add `--backend fly`";
        Error::Sandbox {
            problem: "the local backend needs Linux".into(),
            fix: Some(fix.into()),
        }
    }
}

fn refuse<T>() -> BackendResult<T> {
    Err(BackendError::failed(
        "the local backend needs Linux; use `--backend fly`",
    ))
}

impl Backend for Unsupported {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("local", "urn:run-agent:builder:local");
        capabilities.network = Network::Absent;
        capabilities
    }

    fn create(&self, _: &str, _: Option<&str>) -> BackendResult<()> {
        refuse()
    }

    fn checkpoint(&self, _: &str, _: &str) -> BackendResult<String> {
        refuse()
    }

    fn exec(&self, _: &str, _: &Command) -> BackendResult<Box<dyn Process>> {
        refuse()
    }

    fn restore(&self, _: &str, _: &Checkpoint) -> BackendResult<String> {
        refuse()
    }

    /// No sprite can exist, so it is gone already.
    fn destroy(&self, _: &str) -> BackendResult<()> {
        Ok(())
    }

    fn write_files(&self, _: &str, _: &[File]) -> BackendResult<()> {
        refuse()
    }

    fn read_file(&self, _: &str, _: &str) -> BackendResult<Box<dyn Read + Send>> {
        refuse()
    }

    fn list(&self) -> BackendResult<Vec<String>> {
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{ErrorKind, Options, Request, Runner};

    #[test]
    fn a_turn_is_an_error_that_points_to_fly() {
        let home = tempfile::tempdir().unwrap();
        let runner = Runner::open(home.path())
            .unwrap()
            .with_backend(Arc::new(Unsupported));
        let error = runner
            .run(&Request::new("true", ""), &Options::default())
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Machine && error.to_string().contains("--backend fly"),
            "{error}"
        );
        assert!(runner.turns(None, 1).unwrap().is_empty());
        assert!(
            Unsupported::error()
                .hint()
                .unwrap()
                .contains("--backend fly")
        );
    }
}
