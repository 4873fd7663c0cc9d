//! chant's request: its JSON form, and what makes one valid.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::agents::Agent;
use crate::json::{self, invalid};
use crate::names;
use crate::wit::types::{Image, Invalid, Request};

pub const DEFAULT_COMMENT: &str = "pre-run";

const MIB: usize = 1 << 20;
const MAX_REQUEST_BYTES: usize = 64 * MIB;
const MAX_PROMPT_BYTES: usize = 8 * MIB;
const MAX_IMAGES: usize = 20;
const MAX_IMAGE_BYTES: usize = 10 * MIB;
const MAX_ALL_IMAGES_BYTES: usize = 32 * MIB;
/// Linux refuses one argument above 128 KiB.
pub const MAX_ARGUMENT_BYTES: usize = 100 << 10;
pub const MAX_LABEL_BYTES: usize = 1024;

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a request object"
)]
struct RequestJson {
    agent: String,
    task: TaskJson,
    workspace: Option<WorkspaceJson>,
    source_ref: Option<String>,
    model: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `prompt`")]
struct TaskJson {
    prompt: String,
    images: Option<Vec<ImageJson>>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with `data` and `media_type`"
)]
struct ImageJson {
    data: String,
    media_type: String,
}

#[derive(Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a workspace object"
)]
struct WorkspaceJson {
    sprite_name: Option<String>,
    image: Option<String>,
    checkpoint_comment: Option<String>,
}

pub fn parse(bytes: &[u8]) -> Result<Request, Invalid> {
    at_most("", bytes.len(), MAX_REQUEST_BYTES)?;
    let RequestJson {
        agent,
        task,
        workspace,
        source_ref,
        model,
    } = json::parse(bytes)?;
    let workspace = workspace.unwrap_or_default();
    let images = task.images.into_iter().flatten();
    let request = Request {
        agent,
        prompt: task.prompt,
        images: images
            .map(|image| Image {
                data: image.data,
                media_type: image.media_type,
            })
            .collect(),
        sprite_name: workspace.sprite_name,
        base_image: workspace.image,
        checkpoint_comment: workspace.checkpoint_comment,
        source_ref,
        model,
    };
    validate(&request, Agent::named(&request.agent))?;
    Ok(request)
}

/// `agent` is what the request's agent resolves to; `None` is a command.
pub fn validate(request: &Request, agent: Option<&Agent>) -> Result<(), Invalid> {
    check_command("agent", &request.agent)?;
    at_most("task.prompt", request.prompt.len(), MAX_PROMPT_BYTES)?;
    if let Some(agent) = agent
        && request
            .prompt
            .trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
            .is_empty()
    {
        return Err(invalid(
            "task.prompt",
            format!("`{}` needs a prompt, and this one is empty", agent.name),
        ));
    }
    check_images(&request.images, agent)?;
    request
        .sprite_name
        .as_deref()
        .map_or(Ok(()), names::check_sprite)?;
    for (field, text) in [
        ("workspace.image", &request.base_image),
        ("workspace.checkpointComment", &request.checkpoint_comment),
        ("sourceRef", &request.source_ref),
    ] {
        check_text(field, text.as_deref().unwrap_or_default(), MAX_LABEL_BYTES)?;
    }
    Ok(())
}

pub fn check_command(field: &str, command: &str) -> Result<(), Invalid> {
    if command.trim().is_empty() {
        return Err(invalid(field, "it is empty"));
    }
    check_text(field, command, MAX_ARGUMENT_BYTES)
}

/// For text that goes into an argument, a variable or a label.
pub fn check_text(field: &str, text: &str, max_bytes: usize) -> Result<(), Invalid> {
    if text.contains('\0') {
        return Err(invalid(field, "it holds a NUL character"));
    }
    at_most(field, text.len(), max_bytes)
}

fn at_most(field: &str, size: usize, max_bytes: usize) -> Result<(), Invalid> {
    if size > max_bytes {
        return Err(invalid(
            field,
            format!("it is larger than the limit of {} KiB", max_bytes >> 10),
        ));
    }
    Ok(())
}

fn check_images(images: &[Image], agent: Option<&Agent>) -> Result<(), Invalid> {
    if images.len() > MAX_IMAGES {
        return Err(invalid(
            "task.images",
            format!("there are more than {MAX_IMAGES}"),
        ));
    }
    let mut total = 0;
    for (index, image) in images.iter().enumerate() {
        let field = |name: &str| format!("task.images[{index}].{name}");
        let format = ImageFormat::of(image).ok_or_else(|| {
            invalid(
                field("media_type"),
                "it must be image/png, image/jpeg, image/gif or image/webp",
            )
        })?;
        let bytes = image_bytes(image)
            .map_err(|error| invalid(field("data"), format!("not standard base64: {error}")))?;
        at_most(&field("data"), bytes.len(), MAX_IMAGE_BYTES)?;
        total += bytes.len();
        at_most("task.images", total, MAX_ALL_IMAGES_BYTES)?;
        // An agent CLI drops an image that it cannot read, and still exits 0.
        if let Some(agent) = agent {
            if !bytes.starts_with(format.magic) {
                return Err(invalid(
                    field("media_type"),
                    format!("the data is not {}", format.media_type),
                ));
            }
            if agent.refused_images.contains(&format.media_type) {
                let problem = format!(
                    "`{}` cannot take {}; convert it to PNG",
                    agent.name, format.media_type
                );
                return Err(invalid(field("media_type"), problem));
            }
        }
    }
    Ok(())
}

pub fn image_bytes(image: &Image) -> Result<Vec<u8>, base64::DecodeError> {
    BASE64_STANDARD.decode(&image.data)
}

pub struct ImageFormat {
    media_type: &'static str,
    pub extension: &'static str,
    magic: &'static [u8],
}

impl ImageFormat {
    const ALL: [Self; 4] = [
        Self {
            media_type: "image/png",
            extension: "png",
            magic: b"\x89PNG\r\n\x1a\n",
        },
        Self {
            media_type: "image/jpeg",
            extension: "jpg",
            magic: b"\xff\xd8\xff",
        },
        Self {
            media_type: "image/gif",
            extension: "gif",
            magic: b"GIF8",
        },
        Self {
            media_type: "image/webp",
            extension: "webp",
            magic: b"RIFF",
        },
    ];

    pub fn of(image: &Image) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|format| format.media_type == image.media_type)
    }
}
