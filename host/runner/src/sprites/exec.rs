//! A user's own command in a sprite.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_sprite::job::Job;
use run_agent_sprite::{BackendError, BackendResult, Command, Contents, Event, Resource};

use crate::sprites::named::NamedSprites;
use crate::turn::confine::Confinement;
use crate::turn::{Control, Options, confine};

const MAX_STDIN_BYTES: u64 = 64 << 20;

impl NamedSprites<'_> {
    pub fn exec(
        &self,
        sprite: &str,
        argv: &[String],
        stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
        control: &Control,
    ) -> Result<i32> {
        let _held = self.context.sprites().hold_named_sprite(sprite)?;
        let project = self.context.sprites().sprite_record(sprite)?.project;
        let confinement = Confinement::new(
            self.context,
            &mut self.context.component()?.pure()?,
            &Options::default(),
            &confine::installed_agents(&self.context.environment),
            project.as_ref(),
        )?;
        let mut command = Command::new(
            argv,
            &confinement.start_dir(project.as_ref().map(|project| &*project.start)),
        );
        confinement.apply(&mut command);
        let ran = if self.context.capabilities.lossy {
            self.exec_spooled(sprite, &command, stdin, output)
        } else {
            self.exec_live(sprite, &command, stdin, output, control)
        };
        ran.map_err(Error::sprite("run a command in", sprite))
    }

    fn exec_live(
        &self,
        sprite: &str,
        command: &Command,
        mut stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
        control: &Control,
    ) -> BackendResult<i32> {
        let mut process = self.context.backend.exec(sprite, command)?;
        let (sender, input) = mpsc::sync_channel(16);
        // It may wait on its input for ever, so it is never joined.
        std::thread::spawn(move || {
            let mut buffer = vec![0; 256 << 10];
            while let Ok(count @ 1..) = stdin.read(&mut buffer) {
                if sender.send(buffer[..count].to_vec()).is_err() {
                    break;
                }
            }
        });
        loop {
            if process.queued_input() < 1 << 20 {
                match input.try_recv() {
                    Ok(bytes) => process.write(&bytes),
                    Err(mpsc::TryRecvError::Disconnected) => process.close_stdin(),
                    Err(mpsc::TryRecvError::Empty) => {}
                }
            }
            let (stream, bytes) = match process.next(Duration::from_millis(10))? {
                Event::Stdout(bytes) => (0, bytes),
                Event::Stderr(bytes) => (1, bytes),
                Event::Exited(code) => {
                    return match process.exceeded() {
                        None => Ok(code),
                        Some(Resource::Disk) => Err(BackendError::failed(
                            "it was stopped, since it used up its disk space",
                        )),
                        Some(Resource::Memory) => Err(BackendError::failed(
                            "it was stopped, since it used up its memory",
                        )),
                    };
                }
                Event::Idle => (0, &[][..]),
            };
            let shown = output[stream]
                .write_all(bytes)
                .and_then(|()| output[stream].flush());
            if shown.is_err() || control.is_cancelled() {
                process.kill()?;
            }
        }
    }

    fn exec_spooled(
        &self,
        sprite: &str,
        command: &Command,
        stdin: Box<dyn Read + Send>,
        output: [&mut dyn Write; 2],
    ) -> BackendResult<i32> {
        const SCRIPT: &str = r#"
mkdir started || { echo "the command was cut short, and is not run twice" >&2; exit 1; }
xargs -0 -x -a argv sh -c 'job=$PWD; cd "$1"; shift; "$@" <"$job/stdin" >"$job/stdout" 2>"$job/stderr"; echo $?' sh"#;
        let argv: Vec<u8> = [&command.dir]
            .into_iter()
            .chain(&command.argv)
            .flat_map(|word| word.bytes().chain([0]))
            .collect();
        let input =
            files::read_at_most(stdin, MAX_STDIN_BYTES).doing("read the command's input")?;
        let job = Job::new(&*self.context.backend, sprite);
        let code = files::read_at_most(
            job.run(
                SCRIPT,
                vec![
                    ("argv", Contents::Bytes(argv)),
                    ("stdin", Contents::Bytes(input)),
                ],
            )?,
            16,
        )?;
        for (name, stream) in ["stdout", "stderr"].into_iter().zip(output) {
            std::io::copy(&mut job.read(name)?, stream)?;
        }
        String::from_utf8_lossy(&code)
            .trim()
            .parse()
            .map_err(|_| BackendError::failed("the command left no exit code"))
    }
}
