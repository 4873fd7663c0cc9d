//! What the command prints for people, as snapshots. After a change that you meant, run the tests
//! with `INSTA_UPDATE=always`, and read the diff of `snapshots`.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

const EDIT: &str = "echo more >>a.txt; echo new >b.txt; echo done";
/// What differs from one run to the next.
const VARYING: [(&str, &str); 4] = [
    (r"sha256:[0-9a-f]{64}", "sha256:DIGEST"),
    (r"\b[0-9a-f]{12}\b", "ID"),
    (r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[0-9:.Z]*", "TIME"),
    (r"/\S*/project\b", "PROJECT"),
];

/// Runs each command in one new project, and compares all that they print with the snapshot.
fn assert_prints(snapshot: &str, commands: &[&[&str]]) {
    let home = tempfile::tempdir().unwrap();
    let project = home.path().join("project");
    std::fs::create_dir(&project).unwrap();
    std::fs::write(project.join("a.txt"), "hello\n").unwrap();
    assert!(
        in_project("git", &project)
            .args(["init", "-q"])
            .status()
            .unwrap()
            .success()
    );

    let mut text = String::new();
    for args in commands {
        let mut command = in_project(env!("CARGO_BIN_EXE_run-agent"), &project);
        let output = command.args(*args).output().unwrap();
        writeln!(text, "$ run-agent {args:?}").unwrap();
        for (stream, bytes) in [("out", output.stdout), ("err", output.stderr)] {
            for line in String::from_utf8(bytes).unwrap().lines() {
                writeln!(text, "{}", format!("{stream}| {line}").trim_end()).unwrap();
            }
        }
        writeln!(text, "{}\n", output.status).unwrap();
    }
    insta::with_settings!({filters => VARYING, omit_expression => true}, {
        insta::assert_snapshot!(snapshot, text);
    });
}

fn in_project(program: &str, project: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(project).env_clear();
    command.env("PATH", "/usr/local/bin:/usr/bin:/bin");
    command.env("HOME", project.with_file_name("home"));
    command
}

#[test]
fn a_turn_from_run_to_apply() {
    let run = ["run", EDIT, "--check", "test -f b.txt"];
    assert_prints(
        "completed",
        &[
            &run,
            &["list"],
            &["show"],
            &["diff"],
            &["verify"],
            &["apply"],
            &["apply"],
        ],
    );
}

#[test]
fn turns_that_fail() {
    let failing_check = ["run", EDIT, "--check", "echo wrong; false"];
    assert_prints(
        "failed",
        &[
            &["run", "exit 3"],
            &["verify"],
            &failing_check,
            &["apply"],
            &["list"],
        ],
    );
}

#[test]
fn mistakes() {
    assert_prints(
        "mistakes",
        &[
            &["diff"],
            &["show", "nope"],
            &["run", "claud", "Fix it"],
            &["run", "true", "--timeout", "x"],
            &["run", "true", "--backend", "fly"],
            &["rollback", "--sprite", "absent"],
        ],
    );
}

#[test]
fn help() {
    assert_prints("help", &[&["--help"], &["run", "-h"]]);
}
