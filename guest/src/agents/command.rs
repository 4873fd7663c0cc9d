//! Any other agent: a shell command, which finds its inputs on stdin and in its environment.

use super::{Launch, Task};
use crate::names::shell_command;

pub fn launch(command: &str, task: &Task) -> Launch {
    let mut launch = Launch::new(&["sh", "-c", "--", command], task);
    if !task.args.is_empty() {
        launch.args(&["sh"]);
        launch.argv.extend_from_slice(task.args);
    }
    launch.stdin = task.prompt.into();
    let images = launch.stage_images(task.images);
    let system_prompt = task
        .system_prompt
        .map(|text| launch.stage("system.md", text));
    for (name, value) in [
        (
            "RUN_AGENT_IMAGES",
            (!images.is_empty()).then(|| images.join(" ")),
        ),
        ("RUN_AGENT_MODEL", task.model.map(Into::into)),
        ("RUN_AGENT_SYSTEM_PROMPT_FILE", system_prompt),
        ("RUN_AGENT_ARTIFACT_TOOL", task.tool.map(shell_command)),
    ] {
        if let Some(value) = value {
            launch.set(name, &value);
        }
    }
    launch
}
