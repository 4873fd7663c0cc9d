//! The filesystem routes. Links are followed, as on the service, but never out of the sprite.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::TryStreamExt;
use run_agent_base::{files, id};
use rustix::fs::{self, AtFlags, FileType, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{Emulator, Misbehaviour, Refusal, Reply, Shared, blocking, timestamp_of};

const MAX_DEPTH: usize = 64;

/// The fields of every route, from a query or a JSON body.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Asked {
    #[serde(alias = "source")]
    path: String,
    dest: String,
    working_dir: String,
    mode: Option<String>,
    recursive: bool,
}

impl Asked {
    fn absolute(&self, path: &str) -> String {
        std::path::Path::new("/")
            .join(&self.working_dir)
            .join(path)
            .to_string_lossy()
            .into()
    }

    fn permissions(&self) -> u32 {
        self.mode
            .as_ref()
            .and_then(|mode| u32::from_str_radix(mode, 8).ok())
            .unwrap_or(0o644)
            & 0o777
    }

    fn from_body(body: &[u8]) -> Reply<Self> {
        serde_json::from_slice(body).map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, error))
    }
}

pub fn open(root: &OwnedFd, path: &str, flags: OFlags, permissions: u32) -> Result<OwnedFd, Errno> {
    files::open_in_root(root, path, flags, permissions, ResolveFlags::empty())
}

fn open_file(root: &OwnedFd, path: &str, flags: OFlags, permissions: u32) -> io::Result<File> {
    let file = File::from(open(root, path, flags | OFlags::NONBLOCK, permissions)?);
    match file.metadata()? {
        metadata if metadata.is_file() => Ok(file),
        metadata => Err(if metadata.is_dir() {
            Errno::ISDIR
        } else {
            Errno::INVAL
        }
        .into()),
    }
}

/// A path's folder, and its last name.
fn parent<'a>(root: &OwnedFd, path: &'a str) -> io::Result<(OwnedFd, &'a str)> {
    let (folder, name) = path
        .trim_end_matches('/')
        .rsplit_once('/')
        .filter(|(_, name)| !["", ".", ".."].contains(name))
        .ok_or(Errno::INVAL)?;
    Ok((
        open(root, &format!("{folder}/"), OFlags::DIRECTORY, 0)?,
        name,
    ))
}

fn make_folder(root: &OwnedFd, path: &str) -> io::Result<()> {
    for end in path
        .match_indices('/')
        .map(|(index, _)| index)
        .chain([path.len()])
        .filter(|end| *end > 0)
    {
        if let Err(Errno::NOENT) = open(root, &path[..end], OFlags::PATH, 0) {
            let (folder, name) = parent(root, &path[..end])?;
            fs::mkdirat(folder, name, files::mode(0o755)).or_else(|errno| {
                if errno == Errno::EXIST {
                    Ok(())
                } else {
                    Err(errno)
                }
            })?;
        }
    }
    Ok(())
}

fn create(root: &OwnedFd, path: &str, permissions: u32) -> io::Result<File> {
    make_folder(root, path.rsplit_once('/').map_or("", |(folder, _)| folder))?;
    let file = open_file(
        root,
        path,
        OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC,
        permissions,
    )?;
    fs::fchmod(&file, files::mode(permissions))?;
    Ok(file)
}

/// A path and all below it, folders first, with no link followed.
fn descend(
    root: &OwnedFd,
    path: &str,
    depth: usize,
    visit: &mut impl FnMut(&str, &Stat) -> io::Result<()>,
) -> io::Result<()> {
    let folder = open(root, path, OFlags::DIRECTORY, 0)?;
    let mut names = files::list(folder.as_fd())?;
    names.sort();
    for name in names {
        let stat = fs::statat(&folder, &name[..], AtFlags::SYMLINK_NOFOLLOW)?;
        let child = format!(
            "{}/{}",
            path.trim_end_matches('/'),
            String::from_utf8_lossy(&name)
        );
        visit(&child, &stat)?;
        if FileType::from_raw_mode(stat.st_mode).is_dir() && depth > 1 {
            descend(root, &child, depth - 1, visit)?;
        }
    }
    Ok(())
}

/// Runs an operation on a sprite's files, and words its failure as the service does.
async fn operate<T: Send + 'static>(
    emulator: &Arc<Emulator>,
    name: String,
    asked: Asked,
    work: impl FnOnce(&OwnedFd, &str, &Asked) -> io::Result<T> + Send + 'static,
) -> Reply<T> {
    blocking(emulator, move |emulator| {
        emulator.record(&name)?;
        let path = asked.absolute(&asked.path);
        let done = work(&emulator.local.root(&name)?, &path, &asked);
        // A checkpoint may have looked at the files meanwhile.
        emulator.local.root(&name)?;
        done.map_err(|error| {
            let (status, words, code) = match Errno::from_io_error(&error) {
                Some(Errno::NOENT | Errno::NOTDIR) => (
                    StatusCode::NOT_FOUND,
                    "no such file or directory".into(),
                    "ENOENT",
                ),
                Some(Errno::ISDIR) => (StatusCode::BAD_REQUEST, "is a directory".into(), "EISDIR"),
                Some(Errno::NOTEMPTY) => (
                    StatusCode::BAD_REQUEST,
                    "directory not empty".into(),
                    "ENOTEMPTY",
                ),
                Some(Errno::ACCESS) => {
                    (StatusCode::FORBIDDEN, "permission denied".into(), "EACCES")
                }
                _ => (StatusCode::BAD_REQUEST, error.to_string(), "EINVAL"),
            };
            let mut body = json!({ "error": format!("open {path}: {words}"), "path": path });
            if !(status == StatusCode::NOT_FOUND && emulator.misbehaviours.has(Misbehaviour::F8)) {
                body["code"] = code.into();
            }
            Refusal(status, body)
        })
    })
    .await
}

pub async fn read(
    State(emulator): Shared,
    Path(name): Path<String>,
    Query(asked): Query<Asked>,
) -> Reply {
    let file = operate(&emulator, name, asked, |root, path, _| {
        open_file(root, path, OFlags::RDONLY, 0)
    })
    .await?;
    let body = Body::from_stream(ReaderStream::with_capacity(
        tokio::fs::File::from(file),
        256 << 10,
    ));
    Ok(([("content-type", "application/octet-stream")], body).into_response())
}

pub async fn write(
    State(emulator): Shared,
    Path(name): Path<String>,
    Query(asked): Query<Asked>,
    body: Body,
) -> Reply<Json<Value>> {
    let mut body = SyncIoBridge::new(StreamReader::new(
        body.into_data_stream().map_err(io::Error::other),
    ));
    let folder = emulator.store.path("cache");
    operate(&emulator, name, asked, move |root, path, asked| {
        // An upload that was cut must not go on writing after its retry has ended.
        let mut whole = tempfile::tempfile_in(folder)?;
        let size = id::copy(&mut body, &mut whole)?;
        io::Seek::rewind(&mut whole)?;
        let mut file = create(root, path, asked.permissions())?;
        io::copy(&mut whole, &mut file)?;
        file.flush()?;
        Ok(Json(
            json!({ "path": path, "size": size, "mode": format!("{:04o}", asked.permissions()) }),
        ))
    })
    .await
}

pub async fn list(
    State(emulator): Shared,
    Path(name): Path<String>,
    Query(asked): Query<Asked>,
) -> Reply<Json<Value>> {
    operate(&emulator, name, asked, |root, path, asked| {
        let mut entries = Vec::new();
        let mut add = |path: &str, stat: &Stat| {
            let kind = FileType::from_raw_mode(stat.st_mode);
            entries.push(json!({
                "name": path.rsplit('/').next(),
                "path": path,
                "size": stat.st_size,
                "isDir": kind.is_dir(),
                "type": if kind.is_dir() { "directory" } else if kind.is_symlink() { "symlink" } else { "file" },
                "mode": format!("{:04o}", stat.st_mode & 0o777),
                "modTime": timestamp_of(stat.st_mtime),
            }));
            Ok(())
        };
        let stat = fs::fstat(open(root, path, OFlags::PATH, 0)?)?;
        if FileType::from_raw_mode(stat.st_mode).is_dir() {
            descend(root, path, if asked.recursive { MAX_DEPTH } else { 1 }, &mut add)
        } else {
            add(path, &stat)
        }?;
        Ok(Json(json!({ "path": path, "count": entries.len(), "entries": entries })))
    })
    .await
}

pub async fn delete(
    State(emulator): Shared,
    Path(name): Path<String>,
    Query(asked): Query<Asked>,
    body: Bytes,
) -> Reply<Json<Value>> {
    let asked = if asked.path.is_empty() {
        Asked::from_body(&body)?
    } else {
        asked
    };
    operate(&emulator, name, asked, |root, path, asked| {
        let (folder, name) = parent(root, path)?;
        match fs::unlinkat(&folder, name, AtFlags::empty()) {
            Err(Errno::ISDIR) if asked.recursive => files::remove(folder.as_fd(), name.as_bytes()),
            Err(Errno::ISDIR) => fs::unlinkat(&folder, name, AtFlags::REMOVEDIR),
            removed => removed,
        }?;
        Ok(Json(json!({ "deleted": [path], "count": 1 })))
    })
    .await
}

pub async fn rename(
    State(emulator): Shared,
    Path(name): Path<String>,
    body: Bytes,
) -> Reply<Json<Value>> {
    operate(
        &emulator,
        name,
        Asked::from_body(&body)?,
        |root, source, asked| {
            let dest = asked.absolute(&asked.dest);
            let ((from, from_name), (to, to_name)) = (parent(root, source)?, parent(root, &dest)?);
            fs::renameat(from, from_name, to, to_name)?;
            Ok(Json(json!({ "source": source, "dest": dest })))
        },
    )
    .await
}

/// Calls `visit` on a path and, if asked, on all below it.
fn each(
    root: &OwnedFd,
    path: &str,
    recursive: bool,
    mut visit: impl FnMut(&str, &Stat) -> io::Result<()>,
) -> io::Result<()> {
    let stat = fs::fstat(open(root, path, OFlags::PATH, 0)?)?;
    let mut found = vec![(path.to_owned(), stat)];
    if recursive && FileType::from_raw_mode(stat.st_mode).is_dir() {
        descend(root, path, MAX_DEPTH, &mut |path, stat| {
            found.push((path.into(), *stat));
            Ok(())
        })?;
    }
    found.iter().try_for_each(|(path, stat)| visit(path, stat))
}

pub async fn copy(
    State(emulator): Shared,
    Path(name): Path<String>,
    body: Bytes,
) -> Reply<Json<Value>> {
    operate(
        &emulator,
        name,
        Asked::from_body(&body)?,
        |root, source, asked| {
            let (source, dest) = (source.trim_end_matches('/'), asked.absolute(&asked.dest));
            each(root, source, asked.recursive, |path, stat| {
                let target = format!("{dest}{}", &path[source.len()..]);
                if FileType::from_raw_mode(stat.st_mode).is_dir() && asked.recursive {
                    return make_folder(root, &target);
                }
                io::copy(
                    &mut open_file(root, path, OFlags::RDONLY, 0)?,
                    &mut create(root, &target, stat.st_mode & 0o777)?,
                )
                .map(drop)
            })?;
            Ok(Json(json!({ "source": source, "dest": dest })))
        },
    )
    .await
}

pub async fn chmod(
    State(emulator): Shared,
    Path(name): Path<String>,
    body: Bytes,
) -> Reply<Json<Value>> {
    operate(
        &emulator,
        name,
        Asked::from_body(&body)?,
        |root, path, asked| {
            each(root, path, asked.recursive, |path, _| {
                Ok(fs::chmod(
                    files::descriptor_path(&open(root, path, OFlags::PATH, 0)?),
                    files::mode(asked.permissions()),
                )?)
            })?;
            Ok(Json(json!({ "path": path, "mode": asked.mode })))
        },
    )
    .await
}
