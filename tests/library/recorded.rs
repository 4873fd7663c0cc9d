//! The Fly client against replies that were recorded from the service, so that the client and the
//! emulator cannot share a mistake.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use run_agent::backend::fly::Fly;
use run_agent::backend::{Backend, BackendError, Checkpoint, Command, File, Output};

use crate::support::fly;

const LIST: &str = r#"[{"id":"Current","create_time":"2026-01-20T10:00:00Z","is_auto":false},
{"id":"v2","create_time":"2026-01-17T09:00:00Z","comment":"pre-run","is_auto":false},
{"id":"v1","create_time":"2026-01-19T09:00:00Z","comment":"pre-run","is_auto":false},
{"id":"v0","create_time":"2026-01-19T09:00:00Z","is_auto":false}]"#;
const CREATED: &str = r#"{"type":"info","data":"Creating checkpoint...","time":"2026-01-20T10:00:00Z"}
{"type":"info","data":"Checkpoint created successfully","time":"2026-01-20T10:00:00Z"}
{"type":"info","data":"\nCheckpoint Details:","time":"2026-01-20T10:00:00Z"}
{"type":"info","data":"  ID: v1","time":"2026-01-20T10:00:00Z"}
{"type":"complete","data":"Checkpoint v1 created successfully","time":"2026-01-20T10:00:00Z"}
"#;
const RESTORED: &str = r#"{"type":"info","data":"Restoring from checkpoint v2..."}
{"type":"info","data":"Container components started successfully"}
{"type":"complete","data":"Restore from v2 complete"}
"#;
const NO_FILE: &str = r#"{"error":"open /work/x: no such file or directory","path":"/work/x"}"#;
const NO_SPRITES: &str = r#"{"sprites":[],"has_more":true,"next_continuation_token":null}"#;

/// Each route is the start of a request line, with a status and a body. Of several that match, each
/// but the last is used once. The body of a 101 is raw WebSocket frames.
fn server(routes: &[(&'static str, u16, &[u8])]) -> (Arc<Fly>, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (client, log) = (
        fly(&format!("http://{}", listener.local_addr().unwrap())),
        Arc::new(Mutex::new(Vec::new())),
    );
    let (mut routes, requests): (Vec<_>, _) = (
        routes
            .iter()
            .map(|&(route, status, body)| (route, status, body.to_vec()))
            .collect(),
        log.clone(),
    );
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<String> = (&mut reader)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: "))
                .map_or(0, |length| length.parse().unwrap());
            reader.read_exact(&mut vec![0; length]).unwrap();
            let line = head[0].replace("/v1/sprites", "");
            let matching: Vec<usize> = (0..routes.len())
                .filter(|&index| line.starts_with(routes[index].0))
                .collect();
            let (_, status, body) = if matching.len() > 1 {
                routes.remove(matching[0])
            } else {
                routes[*matching.first().expect(&line)].clone()
            };
            requests.lock().unwrap().push(line);
            let headers = if status == 101 {
                "connection: upgrade\r\nupgrade: websocket".into()
            } else {
                format!("connection: close\r\ncontent-length: {}", body.len())
            };
            stream
                .write_all(
                    &[
                        format!("HTTP/1.1 {status} X\r\n{headers}\r\n\r\n").as_bytes(),
                        &body,
                    ]
                    .concat(),
                )
                .unwrap();
        }
    });
    (client, log)
}

fn count(log: &Mutex<Vec<String>>, start: &str) -> usize {
    log.lock()
        .unwrap()
        .iter()
        .filter(|line| line.starts_with(start))
        .count()
}

#[test]
fn a_checkpoint_is_confirmed_by_its_id() {
    let (client, _) = server(&[
        ("POST /s/checkpoint", 200, CREATED.as_bytes()),
        ("GET /s/checkpoints", 200, LIST.as_bytes()),
    ]);
    assert_eq!(client.checkpoint("s", "pre-run").unwrap(), "v1");
    assert!(client.checkpoint("s", "another comment").is_err());
}

#[test]
fn a_restore_goes_by_number_and_waits_for_the_restored_files() {
    let (client, log) = server(&[
        ("GET /s/checkpoints", 200, LIST.as_bytes()),
        ("PUT /s/fs/write", 200, b"{}"),
        ("POST /s/checkpoints/v2/restore", 200, RESTORED.as_bytes()),
        ("GET /s/fs/read", 200, b""),
        ("GET /s/fs/read", 404, br#"{"error":"sprite not found"}"#),
        ("GET /s/fs/read", 404, NO_FILE.as_bytes()),
    ]);
    assert_eq!(
        client
            .restore("s", &Checkpoint::Comment("pre-run".into()))
            .unwrap(),
        "v2"
    );
    assert_eq!(count(&log, "GET /s/fs/read"), 3);
    assert_eq!(
        client.restore("s", &Checkpoint::Id("Current".into())),
        Err(BackendError::NoSuchCheckpoint)
    );
}

#[test]
fn a_restore_that_fails_with_status_200_fails() {
    for (why, is_unknown) in [
        ("checkpoint not found", true),
        ("failed to start overlay service tree", false),
    ] {
        let stream = format!(
            "{}\n{{\"type\":\"error\",\"error\":\"Failed to restore checkpoint: {why}\"}}\n",
            RESTORED.lines().next().unwrap()
        );
        let (client, _) = server(&[
            ("GET /s/checkpoints", 200, LIST.as_bytes()),
            ("PUT", 200, b"{}"),
            ("DELETE", 200, b"{}"),
            ("POST", 200, stream.as_bytes()),
        ]);
        let error = client
            .restore("s", &Checkpoint::Id("v2".into()))
            .unwrap_err();
        assert!(if is_unknown {
            error == BackendError::NoSuchCheckpoint
        } else {
            error.to_string().contains(why)
        });
    }
}

#[test]
fn a_missing_file_is_told_from_a_missing_sprite() {
    let (client, _) = server(&[
        ("GET /s/fs/read", 404, NO_FILE.as_bytes()),
        ("GET /gone/fs/read", 404, br#"{"error":"sprite not found"}"#),
        (
            "DELETE /gone",
            500,
            br#"{"error":"failed to delete sprite"}"#,
        ),
        ("DELETE /s/fs/delete", 404, NO_FILE.as_bytes()),
        ("GET ?", 200, NO_SPRITES.as_bytes()),
    ]);
    assert_eq!(client.write_files("s", &[File::absent("/work/x")]), Ok(()));
    assert_eq!(
        client.read_file("s", "/work/x").err(),
        Some(BackendError::NoSuchFile)
    );
    assert_eq!(
        client.read_file("gone", "/work/x").err(),
        Some(BackendError::NoSuchSprite)
    );
    assert_eq!(client.destroy("gone"), Ok(()));
}

#[test]
fn a_removal_in_a_missing_sprite_is_no_success() {
    let (client, _) = server(&[
        (
            "DELETE /gone/fs/delete",
            404,
            br#"{"error":"sprite not found"}"#,
        ),
        ("GET ?", 200, NO_SPRITES.as_bytes()),
    ]);
    assert_eq!(
        client.write_files("gone", &[File::absent("/work/x")]),
        Err(BackendError::NoSuchSprite)
    );
}

#[test]
fn paging_ends_on_a_null_or_repeated_token() {
    let (client, log) = server(&[(
        "GET ?",
        200,
        br#"{"sprites":[{"name":"a"}],"has_more":true,"next_continuation_token":"same"}"#,
    )]);
    assert_eq!(
        (client.list().unwrap(), count(&log, "GET")),
        (vec!["a".into()], 2)
    );
    assert!(
        server(&[("GET ?", 200, NO_SPRITES.as_bytes())])
            .0
            .list()
            .unwrap()
            .is_empty()
    );
}

#[test]
fn a_conflict_is_our_own_sprite_only_after_a_lost_reply_with_a_random_name() {
    let taken: &[u8] = br#"{"error":"A sprite named 'x' already exists. Choose another name."}"#;
    let random = "run-agent-demo-0123456789ab";
    assert_eq!(
        server(&[("POST", 409, taken)]).0.create(random, None),
        Err(BackendError::NameTaken)
    );
    assert_eq!(
        server(&[("POST", 502, b"Bad Gateway"), ("POST", 409, taken)])
            .0
            .create(random, None),
        Ok(())
    );
    assert_eq!(
        server(&[("POST", 502, b"Bad Gateway"), ("POST", 409, taken)])
            .0
            .create("dev", None),
        Err(BackendError::NameTaken)
    );
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_too_long() {
    let limited = |seconds: u32| {
        format!(
            r#"{{"error":"sprite_creation_rate_limited","message":"slow down","retry_after_seconds":{seconds}}}"#
        )
    };
    assert_eq!(
        server(&[("POST", 429, limited(0).as_bytes()), ("POST", 201, b"{}")])
            .0
            .create("s", None),
        Ok(())
    );
    let (client, log) = server(&[("POST", 429, limited(3600).as_bytes())]);
    assert!(
        client
            .create("s", None)
            .unwrap_err()
            .to_string()
            .contains("rate_limited")
    );
    assert_eq!(count(&log, "POST"), 1);
}

#[test]
fn a_bad_token_says_which_variable_to_check() {
    let (client, _) = server(&[("GET", 401, br#"{"error":"authentication failed"}"#)]);
    assert!(
        client
            .list()
            .unwrap_err()
            .to_string()
            .contains("SPRITES_API_TOKEN")
    );
}

#[test]
fn an_exit_code_is_one_raw_byte_or_json_and_is_never_assumed() {
    let binary = |payload: &[u8]| [&[0x82, payload.len() as u8], payload].concat();
    let text = |payload: &str| [&[0x81, payload.len() as u8], payload.as_bytes()].concat();
    let close = vec![0x88, 2, 0x03, 0xe8];
    for (ending, code) in [
        (binary(b"\x03\x31"), Some(49)),
        (text(r#"{"type":"exit","exit_code":3}"#), Some(3)),
        (binary(b"\x03"), None),
        (vec![], None),
    ] {
        let frames = [
            text(r#"{"type":"session_info","session_id":1847}"#),
            binary(b"\x01out"),
            ending,
            close.clone(),
        ]
        .concat();
        let (client, log) = server(&[("GET /s/exec", 101, &frames)]);
        let mut process = client
            .exec("s", &Command::new(["echo", "a b+;", ""], "/work"))
            .unwrap();
        assert_eq!(
            Output::of(&mut *process, Duration::from_secs(30))
                .ok()
                .map(|output| output.code),
            code
        );
        assert_eq!(
            count(
                &log,
                "GET /s/exec?cmd=echo&cmd=a+b%2B%3B&cmd=&path=echo&dir=%2Fwork"
            ),
            1
        );
    }
}

#[test]
fn a_command_that_may_have_started_is_not_started_again() {
    let (client, log) = server(&[("GET /s/exec", 502, b"Bad Gateway")]);
    assert!(
        client
            .exec("s", &Command::new(["deploy"], "/work"))
            .is_err()
    );
    assert_eq!(count(&log, "GET /s/exec"), 1);
}
