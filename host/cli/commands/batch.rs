//! `batch`.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use run_agent::backend::BackendError;
use run_agent::{Control, Error, Id, Options, Request, Runner, Stop, Turn};
use serde_json::{Value, json};

use crate::config::{TurnFlags, read_text};
use crate::exit::Exit;
use crate::{report, terminal};

const MAX_BATCH_BYTES: u64 = 512 << 20;
const MAX_REQUESTS: usize = 100_000;
const MAX_JOBS: usize = 1000;
const MOST_ERRORS_SHOWN: usize = 20;
const TIDY_EVERY: usize = 200;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines, with one of chant's requests a line; `-` is stdin
    file: PathBuf,
    /// How many turns run at once. Requests for one sprite run in order
    #[arg(short, long, value_name = "N", default_value = "4")]
    jobs: NonZeroUsize,
    /// Give each turn a copy of this project
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Run with no project, which is the default
    #[arg(long, conflicts_with = "dir", hide = true)]
    no_dir: bool,
    /// Accepted for likeness with `run`; the results are always JSON
    #[arg(long, hide = true)]
    json: bool,
    /// Go on from the last run of this file, and print its finished turns without running them
    /// again
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    flags: TurnFlags,
}

struct Job {
    line: usize,
    request: Request,
    /// The same for the same request, wherever in the file it has moved.
    key: String,
}

struct Tally {
    total: usize,
    running: usize,
    done: usize,
    unsuccessful: usize,
    exit: Exit,
}

struct Batch {
    runner: Runner,
    options: Options,
    control: Control,
    tally: Mutex<Tally>,
    /// Why a result could not be written to stdout.
    unprinted: OnceLock<String>,
}

pub fn batch(args: Args) -> Result<Exit> {
    if args.jobs.get() > MAX_JOBS {
        return Err(Error::invalid("jobs", format!("it must be at most {MAX_JOBS}")).into());
    }
    let flags = args.flags.with_defaults(args.dir.as_deref())?;
    let runner = flags.define_in(super::open(flags.backend)?)?;
    let options = flags.into_options(args.dir)?;
    let Some(mut jobs) = read_jobs(&runner, &options, &args.file)? else {
        return Ok(Exit::Usage);
    };
    let run = run_name(&runner, &options, &args.file, args.resume)?;
    jobs.iter_mut()
        .for_each(|job| job.key = format!("{run} {}", job.key));

    for turn in runner.unfinished()?.iter().filter(|turn| {
        turn.fresh
            && turn
                .resume_key
                .as_ref()
                .is_some_and(|key| key.starts_with(&run))
    }) {
        // Its request is run again, but what it had done is not thrown away.
        if let Err(error) = runner.collect_unfinished(turn) {
            terminal::warning(&format!(
                "The work of turn {} stays in its sprite. {error}",
                turn.id
            ));
        }
    }

    super::allow_many_turns();
    let tally = Mutex::new(Tally {
        total: jobs.len(),
        running: 0,
        done: 0,
        unsuccessful: 0,
        exit: Exit::Done,
    });
    let batch = Batch {
        runner,
        options,
        control: crate::signals::cancel_on_signals()?,
        tally,
        unprinted: OnceLock::new(),
    };
    let queues = by_sprite(jobs);
    let workers = args.jobs.get().min(queues.len());
    let queues = Mutex::new(queues.into_iter());
    let next = || queues.lock().ok()?.next();
    std::thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                std::iter::from_fn(next)
                    .flatten()
                    .take_while(|_| !batch.control.is_cancelled())
                    .for_each(|job| batch.perform(&job))
            });
        }
    });

    super::tidy(&batch.runner);
    let Tally {
        total,
        done,
        unsuccessful,
        exit,
        ..
    } = *batch.tally();
    terminal::say(format_args!(
        "{}{done} of {total} done, {unsuccessful} without success",
        clear_status()
    ));
    if batch.control.is_cancelled() {
        let exit = match batch.unprinted.get() {
            Some(problem) => {
                let message = format!("Cannot write the results to stdout: {problem}");
                terminal::labelled(terminal::Style::Red, "error:", &message);
                Exit::Machine
            }
            None => Exit::Signal,
        };
        terminal::hint("Add --resume to the same command to go on");
        return Ok(exit);
    }
    Ok(exit)
}

/// `None` if any line is bad, once all of those have been reported.
fn read_jobs(runner: &Runner, options: &Options, path: &Path) -> Result<Option<Vec<Job>>> {
    // What is wrong with the options is not any line's fault.
    runner.validate(
        &Request {
            sprite_name: Some("any".into()),
            ..Request::new("true", "")
        },
        options,
    )?;
    let text = read_text("FILE", path, MAX_BATCH_BYTES)?;
    if text.trim_start().starts_with('[') {
        return Err(Error::invalid(
            "FILE",
            "it is a JSON array; write one request on each line, as `jq -c '.[]'` does",
        )
        .into());
    }
    if text
        .lines()
        .filter(|json| !json.trim().is_empty())
        .nth(MAX_REQUESTS)
        .is_some()
    {
        return Err(Error::PastLimit {
            what: "The number of requests".into(),
            limit: MAX_REQUESTS.to_string(),
        }
        .into());
    }
    let component = runner.component()?;
    let sprites = std::cell::LazyCell::new(|| runner.backend().list());
    let (mut jobs, mut errors, mut repeats) = (Vec::new(), 0, HashMap::new());
    for (line, json) in (1..)
        .zip(text.lines())
        .filter(|(_, json)| !json.trim().is_empty())
    {
        let checked = component
            .parse_request(json.as_bytes())
            .and_then(|request| {
                runner.validate(&request, options)?;
                match request
                    .sprite_name
                    .as_ref()
                    .filter(|name| sprites.as_ref().is_ok_and(|names| !names.contains(name)))
                {
                    Some(name) => Err(Error::invalid(
                        "workspace.spriteName",
                        format!("`{name}`: {}", BackendError::NoSuchSprite),
                    )),
                    None => Ok(request),
                }
            });
        match checked {
            Ok(request) => {
                let id = Id::of(json.trim());
                jobs.push(Job {
                    line,
                    request,
                    key: format!(
                        "{id} {}",
                        repeats
                            .entry(id)
                            .and_modify(|count| *count += 1)
                            .or_insert(0)
                    ),
                });
            }
            Err(error) => {
                errors += 1;
                if errors <= MOST_ERRORS_SHOWN {
                    let advice = error
                        .hint()
                        .map(|hint| format!(". {hint}"))
                        .unwrap_or_default();
                    terminal::labelled(
                        terminal::Style::Red,
                        "error:",
                        &format!("line {line}: {error}{advice}"),
                    );
                }
            }
        }
    }
    if errors > 0 {
        terminal::say(format_args!(
            "Nothing was started: `{}` has {}",
            terminal::plain(&path.to_string_lossy()),
            terminal::count(errors, "bad line")
        ));
    }
    Ok((errors == 0).then_some(jobs))
}

/// Names this run of the file. A resumed run takes the last one's name, and so finds its turns.
fn run_name(runner: &Runner, options: &Options, file: &Path, resume: bool) -> Result<String> {
    let file = file.canonicalize().unwrap_or_else(|_| file.into());
    let what = json!([
        file.to_string_lossy(),
        runner.backend().capabilities().scope,
        options.fingerprint(runner.environment())
    ])
    .to_string();
    let folder = runner.home().join("batches");
    let path = folder.join(Id::of(&what).to_string());
    if let Some(name) = std::fs::read_to_string(&path)
        .ok()
        .filter(|name| resume && !name.is_empty())
    {
        return Ok(name);
    }
    if resume {
        terminal::warning(
            "This file has not been run with these options before, so every line runs",
        );
    }
    let name = Id::of(format!(
        "{what} {:?} {}",
        std::time::SystemTime::now(),
        std::process::id()
    ))
    .to_string();
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(&path, &name))
        .context("Cannot note the batch in the store")?;
    Ok(name)
}

/// The jobs as queues, each of which runs in order.
fn by_sprite(jobs: Vec<Job>) -> Vec<Vec<Job>> {
    let (mut queues, mut places): (Vec<Vec<Job>>, HashMap<String, usize>) = Default::default();
    for job in jobs {
        match job
            .request
            .sprite_name
            .clone()
            .map(|name| *places.entry(name).or_insert(queues.len()))
            .and_then(|place| queues.get_mut(place))
        {
            Some(queue) => queue.push(job),
            None => queues.push(vec![job]),
        }
    }
    queues
}

fn clear_status() -> &'static str {
    if io::stderr().is_terminal() {
        "\r\x1b[K"
    } else {
        ""
    }
}

impl Batch {
    fn tally(&self) -> std::sync::MutexGuard<'_, Tally> {
        self.tally
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn turn(&self, job: &Job) -> Result<(Turn, Value)> {
        let was_cancelled = |turn: &Turn| {
            [
                turn.stopped,
                turn.check.as_ref().and_then(|check| check.stopped),
            ]
            .contains(&Some(Stop::Cancelled))
        };
        let earlier = self
            .runner
            .resumable(&job.key)?
            .filter(|turn| turn.has_receipt() && !was_cancelled(turn));
        let resumed = earlier.is_some();
        let turn = match earlier {
            Some(turn) => turn,
            None => {
                // The agent must not meet its own half-done work.
                if let Some(sprite) = &job.request.sprite_name {
                    self.runner.undo_for_resume(sprite, &job.key)?;
                }
                let mut options = self.options.clone();
                options.resume_key = Some(job.key.clone());
                self.runner
                    .run_with(&job.request, &options, Arc::new(()), &self.control)?
            }
        };
        let mut result = json!({ "line": job.line, "resumed": resumed });
        result
            .as_object_mut()
            .into_iter()
            .zip(self.runner.result_json(&turn)?.as_object_mut())
            .for_each(|(result, rest)| result.append(rest));
        Ok((turn, result))
    }

    fn perform(&self, job: &Job) {
        self.update(None, |tally| tally.running += 1);
        let (exit, words, result) = match crate::signals::uncut(|| self.turn(job)) {
            Ok((turn, result)) => {
                let when = if result["resumed"] == true {
                    ", in an earlier run"
                } else {
                    ""
                };
                (
                    Exit::of_turn(&turn),
                    format!("turn {} {}{when}", turn.id, report::verdict(&turn)),
                    result,
                )
            }
            Err(error) => {
                let (message, _) = terminal::describe(&error);
                // Exit code 2 would say that nothing was started.
                (
                    Exit::Machine,
                    message,
                    json!({ "line": job.line, "error": terminal::error_json(&error) }),
                )
            }
        };
        if let Err(error) = terminal::print_json(&result) {
            // Nobody would see the results of more turns.
            self.unprinted.get_or_init(|| terminal::describe(&error).0);
            self.control.cancel();
        }
        let done = self.update(
            Some(format!(
                "line {}: {}",
                job.line,
                terminal::one_line(&words, 300)
            )),
            |tally| {
                (tally.running, tally.done, tally.exit) =
                    (tally.running - 1, tally.done + 1, tally.exit.max(exit));
                tally.unsuccessful += usize::from(exit != Exit::Done);
            },
        );
        if done.is_multiple_of(TIDY_EVERY) {
            super::tidy(&self.runner);
        }
    }

    /// Shows a finished line, and on a terminal the totals below it. Returns how many are done.
    fn update(&self, finished: Option<String>, change: impl FnOnce(&mut Tally)) -> usize {
        let mut tally = self.tally();
        change(&mut tally);
        let Tally {
            total,
            running,
            done,
            unsuccessful,
            ..
        } = *tally;
        let mut text = clear_status().to_owned()
            + &finished
                .map(|line| format!("[{done}/{total}] {line}\n"))
                .unwrap_or_default();
        if io::stderr().is_terminal() && !io::stdout().is_terminal() {
            text += &format!(
                "{done} of {total} done, {running} running, {unsuccessful} without success"
            );
        }
        let _ = io::stderr().write_all(text.as_bytes());
        done
    }
}
