use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use run_agent::backend::fly::Fly;
use run_agent::{Request, Runner};
use tempfile::TempDir;

pub const TOKEN: &str = "dummy/token";

pub fn runner() -> (Runner, TempDir) {
    let home = tempfile::tempdir().unwrap();
    (Runner::open(home.path()).unwrap(), home)
}

pub fn on_sprite(sprite: &str, agent: &str) -> Request {
    Request {
        sprite_name: Some(sprite.into()),
        ..Request::new(agent, "p")
    }
}

pub fn fly(url: &str) -> Arc<Fly> {
    Arc::new(Fly::new(url, TOKEN).unwrap())
}

pub struct Emulator {
    pub url: String,
    process: Child,
    _home: TempDir,
}

impl Emulator {
    pub fn start(args: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_run-agent"));
        command
            .args(["emulate", "--listen", "0"])
            .args(args)
            .env_clear()
            .stdout(Stdio::piped());
        let mut process = command
            .env("RUN_AGENT_HOME", home.path())
            .env("SPRITES_API_TOKEN", TOKEN)
            .spawn()
            .unwrap();
        let url = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        Self {
            url,
            process,
            _home: home,
        }
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
