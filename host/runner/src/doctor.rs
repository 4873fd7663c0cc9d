//! Probing all that a turn depends on.

use std::io::Read;
use std::time::Duration;

use run_agent_base::error::{Error, Result};
use run_agent_base::{error, id};
use run_agent_component::wit::turns::AcpAgent;
use run_agent_component::wit::types::Request;
use run_agent_gate::provider::{Api, Key, Wanted};
use run_agent_sprite::job::Job;
use run_agent_sprite::{BackendError, Command, Network, Output};

use crate::Context;
use crate::apply::recovery::unsettled_projects;
use crate::audit::Audit;
use crate::history::{Purpose, SpriteRecord};
use crate::turn::Options;
use crate::turn::confine::{AGENTS, Confinement};
use crate::turn::relay::Relay;

const PROBE_LIMIT: Duration = Duration::from_secs(90);

/// How one thing is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// It works.
    Ok,
    /// It is not there, and only some turns need it.
    Absent,
    /// Turns that need it will fail.
    Broken,
}

/// The result of one probe.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was probed.
    pub subject: String,
    /// How it is.
    pub health: Health,
    /// What was found. It may quote a program's output.
    pub detail: String,
    /// What to do about it.
    pub fix: Option<String>,
}

impl Finding {
    /// A probe's outcome. What is merely missing is [`Health::Absent`]. `fix` is for an error
    /// that has no hint of its own.
    pub fn new(subject: &str, probed: Result<String>, fix: &str) -> Self {
        let advice = |error: &Error| error.hint().or_else(|| Some(fix.into()));
        let (health, detail, fix) = match probed {
            Ok(detail) => (Health::Ok, detail, None),
            Err(error @ (Error::MissingProgram { .. } | Error::MissingKey { .. })) => {
                (Health::Absent, error.to_string(), advice(&error))
            }
            Err(error) => (Health::Broken, error.to_string(), advice(&error)),
        };
        Self {
            subject: subject.into(),
            health,
            detail,
            fix,
        }
    }
}

/// Probes all that a turn depends on.
pub struct Doctor<'a> {
    pub(crate) context: &'a Context,
}

impl Doctor<'_> {
    pub fn doctor(&self) -> Vec<Finding> {
        let git =
            self.context
                .environment
                .find_program("git")
                .ok_or_else(|| Error::MissingProgram {
                    program: "git".into(),
                    install: "apt install git".into(),
                });
        let mut findings = vec![
            self.probe_store(),
            Finding::new(
                "signing key",
                self.context
                    .public_key()
                    .map(|_| "P-256; `run-agent key` prints its public half".into()),
                "Set RUN_AGENT_SIGNING_KEY to a P-256 key in PEM, or unset it",
            ),
            Finding::new(
                "git",
                git.map(|path| path.display().to_string()),
                "Install git",
            ),
        ];
        findings.extend(self.probe_recovery());
        let name = format!("run-agent-doctor-{}", id::random_name());
        let backend = format!("{} backend", self.context.capabilities.name);
        match self
            .context
            .sprites()
            .hold_sprite(&name)
            .and_then(|held| Ok((held, self.probe_backend(&name)?)))
        {
            Ok((_held, detail)) => {
                findings.push(Finding::new(&backend, Ok(detail), ""));
                findings.extend(AGENTS.map(|agent| {
                    Finding::new(agent, self.probe_agent(&name, agent), "Install it again")
                }));
                findings.extend(self.context.agents.iter().map(|(agent, definition)| {
                    Finding::new(
                        agent,
                        self.probe_defined_agent(&name, agent, definition),
                        "Install it, or correct the config file",
                    )
                }));
                if self.context.capabilities.connects {
                    let probed = Relay::probe(self.context.backend.clone(), &name);
                    let probed = probed.map(|()| "it runs, so model keys stay outside".into());
                    findings.push(Finding::new(
                        "relay",
                        probed.map_err(Error::sprite("use", &name)),
                        "Use a sprite with python3, or --key-in-sprite",
                    ));
                }
            }
            Err(error) => findings.push(Finding::new(
                &backend,
                Err(error),
                "Put right what the message names, or choose another --backend",
            )),
        }
        // `gc` knows of it, if this fails.
        let _ = self.context.sprites().remove_leftover(&name);
        let providers = &self.context.providers;
        for api in Api::ALL {
            findings.push(self.probe_provider(&format!("{api:?} key"), api.name()));
        }
        let own = providers
            .defined_names()
            .filter(|name| Api::named(name).is_none());
        findings.extend(own.map(|name| self.probe_provider(&format!("{name} key"), name)));
        findings
    }

    /// This runs the provider's key command, and sends the provider nothing.
    fn probe_provider(&self, subject: &str, name: &str) -> Finding {
        let wanted = Wanted {
            environment: &self.context.environment,
            apis: &Api::ALL,
            reads: &[],
        };
        let probed = self
            .context
            .providers
            .named(name, &wanted)
            .and_then(|upstream| {
                let key = upstream.key.as_ref().map(Key::current).transpose()?;
                let origin = upstream.base.origin().ascii_serialization();
                Ok(format!(
                    "{}, for {origin}",
                    if key.is_some() { "set" } else { "none is sent" }
                ))
            });
        Finding::new(
            subject,
            probed,
            "Set that variable to a key from the provider",
        )
    }

    fn probe_store(&self) -> Finding {
        const FIX: &str = "Set RUN_AGENT_HOME to a folder that you can write to";
        let broken = |detail: String, fix: &str| Finding {
            subject: "store".into(),
            health: Health::Broken,
            detail,
            fix: Some(fix.into()),
        };
        let checked = self
            .context
            .store
            .database()
            .query_row("PRAGMA quick_check", [], |row| row.get::<_, String>(0));
        match checked.map_err(Error::from) {
            Ok(verdict) if verdict == "ok" => {}
            Ok(verdict) => {
                return broken(
                    format!("Its database is damaged: {verdict}"),
                    error::DATABASE_FIX,
                );
            }
            Err(error) => return Finding::new("store", Err(error), FIX),
        }
        match self
            .context
            .auditor()
            .audit()
            .and_then(|audit| Ok((audit, self.context.queries().unfinished()?.len())))
        {
            Ok((Audit { damaged, losses }, unfinished)) if losses.is_empty() => {
                let mut detail = format!(
                    "{}, with {unfinished} unfinished turns",
                    self.context.home().display()
                );
                if damaged > 0 {
                    detail += &format!(
                        ". {damaged} stored objects were damaged; the store is repaired, and \
                         nothing is lost"
                    );
                }
                Finding::new("store", Ok(detail), FIX)
            }
            Ok((audit, _)) => broken(
                format!("It is damaged, and has lost {}", audit.losses.join("; ")),
                "All else works, and `run-agent diff` may still give such a turn's patch. \
                 `run-agent gc --turns-older-than TIME` forgets turns and checkpoints, and \
                 `run-agent sprite destroy` sprites",
            ),
            Err(error) => Finding::new("store", Err(error), FIX),
        }
    }

    /// Nothing, if no change has been cut short.
    fn probe_recovery(&self) -> Vec<Finding> {
        let finding = |health, detail| Finding {
            subject: "recovery".into(),
            health,
            detail,
            fix: None,
        };
        let (notices, projects) = match self
            .context
            .repairs()
            .recover()
            .and_then(|notices| Ok((notices, unsettled_projects(&self.context.store)?)))
        {
            Ok(found) => found,
            Err(error) => {
                return vec![Finding::new(
                    "recovery",
                    Err(error),
                    "Put right what the message names",
                )];
            }
        };
        let is_news = |project: &String| {
            !notices
                .iter()
                .any(|notice| notice.message.contains(project))
        };
        let waiting = projects.into_iter().filter(is_news).map(|project| {
            let fix = "If it has moved, run `run-agent run true` in its new place".into();
            let detail = format!("An apply was cut short in `{project}`, which is no longer there");
            Finding {
                fix: Some(fix),
                ..finding(Health::Absent, detail)
            }
        });
        let health = |code: &str| {
            if code.ends_with(".unsettled") {
                Health::Broken
            } else {
                Health::Ok
            }
        };
        notices
            .iter()
            .map(|notice| finding(health(&notice.code), notice.message.clone()))
            .chain(waiting)
            .collect()
    }

    fn probe_backend(&self, name: &str) -> Result<String> {
        self.context.history().save_sprite(&SpriteRecord::new(
            &self.context.capabilities.scope,
            name,
            Purpose::Turn,
            None,
        ))?;
        self.context
            .backend
            .create(name, None)
            .map_err(Error::sprite("create", name))?;
        let (_, limits) = self.probe(name, &[], "true")?;
        let limits: Vec<String> = limits
            .into_iter()
            .map(|(name, value)| format!(", {name} {value}"))
            .collect();
        if self.context.capabilities.network == Network::Policy {
            self.probe_service(name)
                .map_err(Error::sprite("run a turn in", name))?;
        }
        Ok(format!("a command ran{}", limits.concat()))
    }

    /// A fake can answer every command with success, so this asks for a result, and for the other
    /// calls that a turn makes.
    fn probe_service(&self, name: &str) -> Result<(), BackendError> {
        const MISSING_TOOLS: &str = "for tool in find gzip setsid tar timeout; do command -v \
                                     $tool >/dev/null || echo $tool; done";
        let backend = &*self.context.backend;
        backend.list()?;
        let missing = std::io::read_to_string(
            Job::new(backend, name)
                .run(MISSING_TOOLS, Vec::new())?
                .take(200),
        )?;
        if !missing.is_empty() {
            return Err(BackendError::failed(format!(
                "it lacks {}",
                missing.trim().replace('\n', ", ")
            )));
        }
        backend.network_policy(name)?;
        backend.checkpoint(name, "doctor").map(drop)
    }

    /// Such a program need not take `--version`, so it is only looked for.
    fn probe_defined_agent(
        &self,
        sprite: &str,
        agent: &str,
        definition: &AcpAgent,
    ) -> Result<String> {
        let options = Options {
            model: Some("any".into()),
            ..Options::default()
        };
        match self
            .context
            .turns()
            .validate(&Request::new(agent, "probe"), &options)
        {
            Ok(()) | Err(Error::MissingKey { .. }) => {}
            Err(error) => return Err(error),
        }
        let program = &definition.command[0];
        let programs = self.context.environment.find_program(program);
        let line = format!("command -v '{}'", program.replace('\'', r"'\''"));
        match self.probe(sprite, programs.as_slice(), &line)?.0 {
            Output {
                code: 0, stdout, ..
            } => Ok(String::from_utf8_lossy(&stdout).trim().into()),
            _ => Err(Error::MissingProgram {
                program: program.clone(),
                install: String::new(),
            }),
        }
    }

    fn probe_agent(&self, sprite: &str, agent: &str) -> Result<String> {
        let missing = match self
            .context
            .turns()
            .validate(&Request::new(agent, "probe"), &Options::default())
        {
            Err(error @ Error::MissingProgram { .. }) => return Err(error),
            _ => Error::MissingProgram {
                program: agent.into(),
                install: "npm, in a named sprite".into(),
            },
        };
        let (output, _) = self.probe(
            sprite,
            self.context.environment.find_program(agent).as_slice(),
            &format!("{agent} --version"),
        )?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned();
        match output.code {
            0 => Ok(said),
            127 if self.context.backend.shares_host().is_none() => Err(missing),
            code => Err(Error::Sandbox {
                problem: format!("`{agent} --version` exits with {code} in it: {said}"),
                fix: Some(
                    "If it needs a folder that is hidden there, add that with --read-root".into(),
                ),
            }),
        }
    }

    fn probe(
        &self,
        sprite: &str,
        programs: &[std::path::PathBuf],
        line: &str,
    ) -> Result<(Output, Vec<(String, u64)>)> {
        // The pause lets a lossy stream attach first.
        let line = if self.context.capabilities.lossy {
            format!("sleep 0.5; {line}")
        } else {
            line.into()
        };
        let mut command = Command::new(["sh", "-c", &line], "/").repeatable();
        Confinement::new(
            self.context,
            &mut self.context.component()?.pure()?,
            &Options::default(),
            programs,
            None,
        )?
        .apply(&mut command);

        let mut process = self
            .context
            .backend
            .exec(sprite, &command)
            .map_err(Error::sprite("run a command in", sprite))?;
        Ok((
            Output::of(&mut *process, PROBE_LIMIT)
                .map_err(Error::sprite("run a command in", sprite))?,
            process.enforced_limits(),
        ))
    }
}
