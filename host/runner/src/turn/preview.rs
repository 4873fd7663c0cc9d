//! All that a turn would see and reach, without running it.

use std::path::Path;

use run_agent_base::error::{BackendError, Error, Result};
use run_agent_base::files::as_path;
use run_agent_component::wit::types::Request;
use run_agent_gate::egress;
use run_agent_gate::egress::Ports;
use run_agent_project::{Absent, Location, Project};
use run_agent_sprite::{Form, Network, Shared};

use super::confine::{self, Confinement};
use super::model::Way;
use super::plan::Plan;
use super::setup::Gathered;
use super::{Options, Variable};
use crate::known_secrets::Secrets;
use crate::turn::Turns;

const MOST_IGNORED_LISTED: usize = 50;

/// One line of `run --dry-run`.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Exposure {
    /// How the turn would have it.
    pub access: Access,
    /// A path, a variable's name or a host.
    pub what: String,
    /// Why, for people.
    pub reason: String,
}

/// How a turn would have something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Access {
    /// As a private copy, whose changes are the patch.
    Copy,
    /// Copy-on-write. Its changes are thrown away.
    Lent,
    /// As it is, and read-only.
    Read,
    /// As a copy without its secrets.
    Filtered,
    /// As an environment variable.
    Variable,
    /// Over the network.
    Network,
    /// Not at all, though it lies in something that the turn does have.
    Hidden,
}

#[derive(Default)]
struct Exposures(Vec<Exposure>);

impl Turns<'_> {
    pub fn preview(&self, request: &Request, options: &Options) -> Result<Vec<Exposure>> {
        let mut plan = Plan::new(self.context, request, options)?;
        let _hold = self.context.store.hold()?;
        let mut found = Exposures::default();
        let project = match (&request.sprite_name, &plan.location) {
            (Some(name), _) => {
                found.add(
                    Access::Copy,
                    format!("the sprite {name}"),
                    "its own files, with the project that it has",
                );
                if self.context.sprites().sprite_exists(name) == Some(false) {
                    return Err(Error::sprite("use", name)(BackendError::NoSuchSprite));
                }
                self.usable_sprite(name)?.project
            }
            (None, Some(location)) => {
                plan.guest
                    .admit_root(&confine::protected(self.context), &location.root)?;
                let can_lend = self.context.backend.shares_host().is_some();
                let (project, absent) = Project::look_at(location, &options.lend, can_lend)?;
                found.add_project(location, &project, &absent);
                Some(project)
            }
            (None, None) => None,
        };
        let confinement = Confinement::new(
            self.context,
            &mut plan.guest,
            options,
            &plan.programs,
            project.as_ref(),
        )?;
        confinement
            .share
            .view
            .lent
            .iter()
            .chain(&confinement.share.view.shared)
            .for_each(|shared| found.add_shared(shared));
        for (name, _) in &confinement.share.env {
            found.add(Access::Variable, name.clone(), "your toolchains need it");
        }
        options.env.iter().for_each(|variable| {
            found.add_variable(variable, variable.is_secret(&self.context.environment))
        });
        let secrets = Secrets::new(&self.context.environment, &plan.known_variables);
        if let Some(gathered) = plan.gather_setup(self.context, &secrets)? {
            found.add_setup(&gathered);
        }
        for variable in plan.settings.acp_agent.iter().flat_map(|agent| &agent.env) {
            found.add(
                Access::Variable,
                variable.name.clone(),
                "it is in the agent's definition",
            );
        }
        found.add_network(&plan, options, self.context.capabilities.network);
        if let Some(declaration) = &options.artifact_host {
            found.add(
                Access::Network,
                "the Artifact tool".into(),
                &format!("declared in {}", declaration.display()),
            );
        }
        found.0.sort_by_key(|exposure| exposure.access);
        Ok(found.0)
    }
}

impl Exposures {
    fn add(&mut self, access: Access, what: String, reason: &str) {
        self.0.push(Exposure {
            access,
            what,
            reason: reason.into(),
        });
    }

    fn add_path(&mut self, access: Access, path: &Path, reason: &str) {
        self.add(access, path.to_string_lossy().into(), reason);
    }

    fn add_project(&mut self, location: &Location, project: &Project, absent: &Absent) {
        let (root, history) = (
            &location.root,
            if location.is_git {
                ", and its git history"
            } else {
                ""
            },
        );
        self.add_path(
            Access::Copy,
            root,
            &format!("the project's files that are not ignored{history}"),
        );
        for path in &absent.secrets {
            self.add_path(
                Access::Hidden,
                &root.join(as_path(path)),
                "it is untracked, and looks like a secret",
            );
        }
        let is_lent = |path: &&Path| project.lent.paths().any(|lent| path.starts_with(lent));
        let mut ignored = absent
            .ignored
            .iter()
            .map(|path| as_path(path))
            .filter(|path| !is_lent(path));
        for path in ignored.by_ref().take(MOST_IGNORED_LISTED) {
            self.add_path(Access::Hidden, &root.join(path), "it is ignored");
        }
        if let more @ 1.. = ignored.count() {
            self.add(
                Access::Hidden,
                format!("{more} more paths"),
                "they are ignored",
            );
        }
    }

    fn add_shared(&mut self, shared: &Shared) {
        let (access, path) = match shared.form {
            Form::CopyOnWrite => (Access::Lent, &shared.source),
            // This is the store's copy of a part of `/etc`, which the links into it name.
            Form::ReadOnly if shared.target.is_absolute() && shared.target != shared.source => {
                return;
            }
            Form::Link(_) if shared.target.starts_with("/etc") => {
                (Access::Filtered, &shared.target)
            }
            Form::System | Form::ReadOnly => (Access::Read, &shared.source),
            Form::Text(_) => (Access::Filtered, &shared.source),
            // These show nothing that another line does not.
            Form::Link(_) | Form::Empty => return,
        };
        self.add_path(access, path, &shared.reason);
        for hidden in &shared.hidden {
            let access = if hidden
                .stand_in
                .as_ref()
                .is_some_and(|text| !text.is_empty())
            {
                Access::Filtered
            } else {
                Access::Hidden
            };
            self.add_path(
                access,
                &shared.source.join(&hidden.path),
                "it can hold a login",
            );
        }
    }

    fn add_setup(&mut self, gathered: &Gathered) {
        const REASON: &str = "your own set-up for the agent; --bare leaves it out";
        for source in &gathered.sources {
            self.add_path(Access::Filtered, source, REASON);
        }
        for variable in &gathered.setup.variables {
            self.add(Access::Variable, variable.name.clone(), REASON);
        }
        for (path, reason) in &gathered.left_out {
            self.add_path(Access::Hidden, path, reason);
        }
    }

    fn add_variable(&mut self, variable: &Variable, is_secret: bool) {
        let reason = if is_secret {
            "named by --env, and treated as a secret"
        } else {
            "named by --env"
        };
        self.add(Access::Variable, variable.name.clone(), reason);
    }

    fn add_network(&mut self, plan: &Plan, options: &Options, network: Network) {
        if let Some(upstream) = &plan.upstream {
            let reason = match plan.way {
                Way::Direct => {
                    "the model, with the real key, and whatever its provider's tools reach"
                }
                _ if options.allow_provider_tools => {
                    "the model, and whatever its provider's tools reach"
                }
                _ => "the model, through the gateway, without its provider's own tools",
            };
            self.add(
                Access::Network,
                upstream.base.origin().ascii_serialization(),
                reason,
            );
        }
        for rule in &plan.egress.allowed {
            let what = match rule.ports {
                Ports::Web => rule.host.clone(),
                Ports::One(port) => egress::endpoint(&rule.host, port),
                Ports::Any => format!("{}:*", rule.host),
            };
            self.add(
                Access::Network,
                what,
                "named by --allow-host, or by the fountain agent",
            );
        }
        if network == Network::Unmanaged {
            self.add(
                Access::Network,
                "*".into(),
                "this backend does not control its network",
            );
        }
    }
}
