//! Finished sprites' folders, kept so that a project's next turn rewrites only what differs.

use std::path::Path;

use run_agent_base::error::{IoContext, Result};
use run_agent_base::{files, id};
use run_agent_store::Store;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::sprite::Sprite;

const MOST_PER_PROJECT: usize = 4;

fn of_project(store: &Store, key: &[u8]) -> Vec<std::path::PathBuf> {
    let mut folders = files::entries(&store.path("idle"));
    folders.retain(|path| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(key))
    });
    folders
}

/// Moves one of a project's idle folders to `dir`. Returns whether there was one.
pub fn take(store: &Store, key: &str, dir: &Path) -> Result<bool, Errno> {
    for folder in of_project(store, key.as_bytes()) {
        match renameat_with(CWD, &folder, CWD, dir, RenameFlags::NOREPLACE) {
            // Another turn was quicker.
            Err(Errno::NOENT) => {}
            renamed => return renamed.map(|()| true),
        }
    }
    Ok(false)
}

/// Returns whether the sprite's folder was kept.
pub fn offer(store: &Store, sprite: &mut Sprite) -> Result<bool> {
    if sprite.project_key.is_empty()
        || of_project(store, &sprite.project_key).len() >= MOST_PER_PROJECT
    {
        return Ok(false);
    }
    sprite.retire()?;
    // This waits for each sandbox to be gone, and removes its scratch folder.
    sprite.sandboxes.clear();
    let kept = store.path("idle").join(format!(
        "{}-{}",
        String::from_utf8_lossy(&sprite.project_key),
        id::random_name()
    ));
    std::fs::rename(&sprite.dir, &kept).at("move", &sprite.dir)?;
    Ok(true)
}
