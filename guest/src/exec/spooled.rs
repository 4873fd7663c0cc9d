//! A command on a backend whose streams can lose bytes or drop. `spool.sh` runs it once, however
//! often it is itself started; the stream gives progress, and the spool's record gives the truth.

use super::{End, ExecError, Execution, Finished, POLL_MS, Watch};
use crate::agents::events::{Events, Reply};
use crate::digest::Hasher;
use crate::host::{Host, SpriteResult, each_piece, file, services};
use crate::names::{shell_command, shell_word};
use crate::wit::observer::OutputStream;
use crate::wit::sprites::{Command, Content, Event, File, Purpose, SpriteError};
use crate::wit::types::{StopReason, StreamDigests};

/// Connections in a row that may end at once before the backend counts as broken.
const MAX_FRUITLESS_ATTACHES: u32 = 40;
const FRUITLESS_MS: u64 = 2000;
/// A silent conversation may have lost the line that it waits for, so it is read again.
const CONVERSATION_SILENCE_MS: u64 = 10_000;
/// The script's own deadline is only for when this side is gone.
const BACKSTOP_SECONDS: u64 = 30;

pub fn files(execution: &Execution<impl Host>, spool: &str) -> Vec<File> {
    let launch = &execution.launch;
    // It holds keys, so it removes itself before the agent can take a checkpoint. Its pipes go too,
    // since a search of their folder would read from them.
    let mut command = String::from("rm -f ./command ./input ./out ./err\necho $$ >pid\n");
    for variable in &launch.env {
        command += &format!("export {}={}\n", variable.name, shell_word(&variable.value));
    }
    command += &format!(
        "cd {} && exec {}\n",
        shell_word(execution.dir),
        shell_command(&launch.argv)
    );
    let mut files = vec![
        file(format!("{spool}/spool.sh"), include_str!("spool.sh")),
        file(format!("{spool}/command"), command),
    ];
    if launch.converses {
        files.extend([
            file(format!("{spool}/input.0"), &*launch.stdin),
            file(format!("{spool}/input.0.ready"), ""),
        ]);
    } else {
        files.push(file(format!("{spool}/input"), &*launch.stdin));
    }
    files
}

pub fn run(
    execution: &Execution<impl Host>,
    spool: &str,
    watch: Watch,
) -> Result<Finished, ExecError> {
    let Execution { host, sprite, .. } = *execution;
    let events = Events::new(execution.launch.interpreter.as_ref());
    let mut follower = Follower {
        execution,
        spool,
        watch,
        events,
        bytes_seen: 0,
        replies_sent: 0,
        steps_shown: 0,
        steps_read: 0,
    };
    let mut fruitless = 0;
    loop {
        let attached_at = host.monotonic_ms();
        let script_exit = follower.attach()?;
        let ended = script_exit == Some(0);
        match host.read_file(sprite, &format!("{spool}/record"), Purpose::Parse) {
            Ok(content) => {
                return read_record(execution, content, &follower.watch)
                    .map_err(|cause| ExecError { cause, ended: true });
            }
            Err(SpriteError::NoSuchFile) if ended => {
                return Err(failed(
                    "the command left no exit code, so its outcome is unknown: it died, or the \
                     server does not really run commands, as `run-agent emulate` does and chant's \
                     fake does not",
                )
                .into());
            }
            Err(SpriteError::NoSuchFile) => {}
            Err(cause) => return Err(ExecError { cause, ended }),
        }
        fruitless = if host.monotonic_ms() - attached_at < FRUITLESS_MS {
            fruitless + 1
        } else {
            0
        };
        if fruitless >= MAX_FRUITLESS_ATTACHES {
            let last = script_exit.map_or("the connection kept dropping".into(), |code| {
                format!("its supervisor exited with {code}")
            });
            return Err(failed(&format!("the command's outcome is unknown: {last}")).into());
        }
    }
}

fn failed(message: &str) -> SpriteError {
    SpriteError::Failed(message.into())
}

/// Follows the live stream over any number of connections.
struct Follower<'a, H> {
    execution: &'a Execution<'a, H>,
    spool: &'a str,
    watch: Watch,
    events: Events<'a>,
    bytes_seen: u64,
    // A conversation is read from its start on each connection. These keep that from repeating
    // a reply or a step of progress.
    replies_sent: usize,
    steps_shown: usize,
    steps_read: usize,
}

impl<H: Host> Follower<'_, H> {
    /// Starts the script, and returns its exit code if the connection lasts that long.
    fn attach(&mut self) -> SpriteResult<Option<i32>> {
        let Execution {
            host,
            sprite,
            launch,
            ..
        } = self.execution;
        if launch.converses {
            (self.events, self.bytes_seen, self.steps_read) =
                (Events::new(launch.interpreter.as_ref()), 0, 0);
        }
        self.stop_if_due()?;
        let process = host.exec(sprite, &self.command())?;
        let mut heard_at = host.monotonic_ms();
        loop {
            match process.next(POLL_MS) {
                Ok(Event::Stdout(bytes)) => {
                    heard_at = host.monotonic_ms();
                    self.read_live(&bytes)?;
                }
                Ok(Event::Idle)
                    if launch.converses
                        && host.monotonic_ms() - heard_at > CONVERSATION_SILENCE_MS =>
                {
                    return Ok(None);
                }
                Ok(Event::Idle | Event::Stderr(_)) => {}
                Ok(Event::Exited(exit)) => return Ok(Some(exit.code)),
                Err(_) => return Ok(None),
            }
            self.stop_if_due()?;
        }
    }

    fn command(&self) -> Command {
        // A command's output may be huge, and is fetched anyway. Only its start is shown live.
        let reads: u32 = if self.execution.launch.interpreter.is_some() {
            1 << 30
        } else {
            200
        };
        let seconds =
            (self.execution.settings.timeout_ms / 1000 + BACKSTOP_SECONDS).min(u32::MAX.into());
        let script = format!("{}/spool.sh", self.spool);
        let argv = vec![
            "sh".into(),
            script,
            self.bytes_seen.to_string(),
            reads.to_string(),
            seconds.to_string(),
        ];
        Command {
            argv,
            env: Vec::new(),
            dir: crate::names::WORK.into(),
            reads_stdout: self.execution.launch.interpreter.is_some(),
            repeatable: true,
        }
    }

    fn stop_if_due(&mut self) -> SpriteResult<()> {
        if self.watch.must_kill(self.execution, &self.events.reading)? {
            self.write("stop", b"")
        } else {
            Ok(())
        }
    }

    fn read_live(&mut self, bytes: &[u8]) -> SpriteResult<()> {
        self.bytes_seen += bytes.len() as u64;
        self.events.feed(bytes);
        let progress = &mut self.events.reading.progress;
        let repeated = self
            .steps_shown
            .saturating_sub(self.steps_read)
            .min(progress.len());
        self.steps_read += progress.len();
        self.steps_shown = self.steps_shown.max(self.steps_read);
        progress.drain(..repeated);
        self.execution.show(progress);

        while let Some(reply) = self.events.reading.replies.get(self.replies_sent) {
            self.replies_sent += 1;
            if let Reply::Line(line) = reply {
                self.write(&format!("input.{}", self.replies_sent), line)?;
            }
            self.write(&format!("input.{}.ready", self.replies_sent), b"")?;
        }
        Ok(())
    }

    fn write(&self, name: &str, contents: &[u8]) -> SpriteResult<()> {
        self.execution.host.write_files(
            self.execution.sprite,
            &[file(format!("{}/{name}", self.spool), contents)],
        )
    }
}

/// The record's first line. The two streams follow it.
struct Header {
    /// `None` if the script stopped the command.
    exit_code: Option<i32>,
    /// Bytes of stdout and of stderr that are still to come.
    remaining: [u64; 2],
    output_problem: Option<SpriteError>,
}

impl Header {
    const MAX_BYTES: usize = 128;

    fn parse(line: &[u8]) -> Option<Self> {
        let words: Vec<&str> = str::from_utf8(line).ok()?.split_whitespace().collect();
        let [code, stdout, stderr, output] = words[..] else {
            return None;
        };
        Some(Self {
            exit_code: if code == "stopped" {
                None
            } else {
                Some(code.parse().ok()?)
            },
            remaining: [stdout.parse().ok()?, stderr.parse().ok()?],
            output_problem: match output {
                "file" => None,
                "none" => Some(SpriteError::NoSuchFile),
                "other" => Some(SpriteError::NotAFile),
                _ => return None,
            },
        })
    }
}

fn read_record(
    execution: &Execution<impl Host>,
    content: Content,
    watch: &Watch,
) -> SpriteResult<Finished> {
    let damaged = || failed("the record of the command's output is damaged");
    let mut first_line = Vec::new();
    let mut header: Option<Header> = None;
    let mut hashers = [Hasher::default(), Hasher::default()];
    let mut events = Events::new(execution.launch.interpreter.as_ref());
    each_piece(content, |mut piece| {
        while header.is_none() {
            match piece.split_off_first() {
                None => return Ok(()),
                Some(b'\n') => header = Some(Header::parse(&first_line).ok_or_else(damaged)?),
                Some(&byte) if first_line.len() < Header::MAX_BYTES => first_line.push(byte),
                Some(_) => return Err(damaged()),
            }
        }
        let streams = [OutputStream::Stdout, OutputStream::Stderr]
            .into_iter()
            .zip(&mut hashers);
        for ((stream, hasher), remaining) in
            streams.zip(header.iter_mut().flat_map(|header| &mut header.remaining))
        {
            let bytes;
            (bytes, piece) = piece.split_at((*remaining).min(piece.len() as u64) as usize);
            *remaining -= bytes.len() as u64;
            hasher.update(bytes);
            if stream == OutputStream::Stdout {
                events.feed(bytes);
                events.reading.progress.clear();
                events.reading.replies.clear();
            }
            if execution.settings.observed && !bytes.is_empty() {
                services(execution.host).spooled(stream, bytes);
            }
        }
        if piece.is_empty() {
            Ok(())
        } else {
            Err(damaged())
        }
    })?;
    let header = header
        .filter(|header| header.remaining == [0, 0])
        .ok_or_else(damaged)?;
    let [stdout, stderr] = hashers.map(Hasher::finish);
    Ok(Finished {
        end: header.exit_code.map_or(
            watch.end().unwrap_or(End::Stopped(StopReason::Deadline)),
            End::Exited,
        ),
        digests: StreamDigests { stdout, stderr },
        reading: events.finish(),
        output_problem: header.output_problem,
    })
}
