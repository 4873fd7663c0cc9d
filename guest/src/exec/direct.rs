//! A command on a backend whose streams are exact.

use super::{End, Execution, Finished, POLL_MS, Watch};
use crate::agents::events::{Events, Reply};
use crate::digest::Hasher;
use crate::host::{Host, SpriteResult};
use crate::wit::sprites::{Command, Event};
use crate::wit::types::StreamDigests;

pub fn run(execution: &Execution<impl Host>, mut watch: Watch) -> SpriteResult<Finished> {
    let launch = &execution.launch;
    let command = Command {
        argv: launch.argv.clone(),
        env: launch.env.clone(),
        dir: execution.dir.into(),
        reads_stdout: launch.interpreter.is_some(),
        repeatable: false,
    };
    let process = execution.host.exec(execution.sprite, &command)?;
    process.write(&launch.stdin);
    if !launch.converses {
        process.close_stdin();
    }
    let mut events = Events::new(launch.interpreter.as_ref());
    let (mut stdout, mut stderr) = (Hasher::default(), Hasher::default());
    let exit = loop {
        match process.next(POLL_MS)? {
            Event::Stdout(bytes) => {
                stdout.update(&bytes);
                events.feed(&bytes);
            }
            Event::Stderr(bytes) => stderr.update(&bytes),
            Event::Idle => {}
            Event::Exited(exit) => break exit,
        }
        execution.show(&mut events.reading.progress);
        for reply in events.reading.replies.drain(..) {
            match reply {
                Reply::Line(line) => process.write(&line),
                Reply::End => process.close_stdin(),
            }
        }
        if watch.must_kill(execution, &events.reading)? {
            process.kill()?;
        }
    };
    Ok(Finished {
        end: watch
            .end()
            .filter(|end| end.stopped().is_some())
            .unwrap_or(End::Exited(exit.code)),
        digests: exit.digests.unwrap_or_else(|| StreamDigests {
            stdout: stdout.finish(),
            stderr: stderr.finish(),
        }),
        reading: events.finish(),
        output_problem: None,
    })
}
