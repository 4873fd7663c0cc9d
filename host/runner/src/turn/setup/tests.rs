use std::process::Command;

use super::*;

/// The paths that are taken from a home that `script` fills, and those that are left out.
fn gathered_after(script: &str) -> Result<(Vec<String>, Vec<String>)> {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path().canonicalize().unwrap();
    let script = format!(
        "put() {{ mkdir -p $(dirname $1); echo \"${{2-text}}\" >$1; }}; mkdir -p .a/skills/s; {script}"
    );
    assert!(
        Command::new("sh")
            .args(["-ec", &script])
            .current_dir(&home)
            .status()
            .unwrap()
            .success()
    );
    let mut environment = Environment::default()
        .with("HOME", &home)
        .with("ANTHROPIC_API_KEY", "the-real-key");
    if home.join("moved").exists() {
        environment = environment.with("A_HOME", home.join("moved"));
    }
    let places = SetupPlaces {
        paths: vec![".a/A.md".into(), ".a/skills".into()],
        moved_by: Some(("A_HOME".into(), ".a".into())),
        variables: Vec::new(),
        redirects: None,
    };
    let (secrets, store) = (Secrets::new(&environment, &[]), home.join("store"));
    let found = gather(&environment, &places, &secrets, &mut |path| {
        !path.starts_with(&store)
    })?;
    let from_home =
        |(path, _): &(PathBuf, _)| path.strip_prefix(&home).unwrap().display().to_string();
    let taken = found
        .setup
        .files
        .into_iter()
        .map(|file| file.path)
        .collect();
    Ok((taken, found.left_out.iter().map(from_home).collect()))
}

#[test]
fn a_set_up_is_found_however_it_is_linked_or_moved() {
    for script in [
        "put .a/A.md; put .a/skills/s/run",
        "put d/A.md; put d/skills/s/run; rm -r .a; ln -s d .a",
        "put .a/A.md; put d/dot-a/skills/s/run; ln -s $PWD/d/dot-a/skills/s/run .a/skills/s",
        "put moved/A.md; put moved/skills/s/run; put .a/skills/other",
        "put .a/A.md; put .a/skills/s/run; put .a/skills/s/.git/config; ln -s absent .a/skills/broken",
    ] {
        let (taken, left_out) = gathered_after(script).unwrap();
        assert_eq!(taken, [".a/A.md", ".a/skills/s/run"], "{script}");
        assert!(left_out.is_empty(), "{script}");
    }
}

#[test]
fn a_linked_skill_comes_whole_and_another_linked_folder_gives_only_its_instructions() {
    let script = "put d/x.md; ln -s ../d/x.md .a/A.md; put d/t/SKILL.md; put d/t/run; ln -s ../../d/t .a/skills
        put g/u/SKILL.md; put g/u/run; put g/tax.csv; ln -s ../../g .a/skills";
    let (taken, left_out) = gathered_after(script).unwrap();
    let names = "A.md skills/g/u/SKILL.md skills/g/u/run skills/t/SKILL.md skills/t/run";
    assert_eq!(taken.join(" ").replace(".a/", ""), names);
    assert_eq!(left_out, [".a/skills/g/tax.csv"]);
}

#[test]
fn no_login_secret_or_stray_file_comes_with_it() {
    for script in [
        "put .a/login; ln -s ../login .a/skills/x.md",
        "put .a/login; ln .a/login .a/skills/s/x.md",
        "put .a/login; ln -s .. .a/skills/up",
        "put notes; ln -s ../.. .a/skills/home",
        "put notes; ln -s ../../../notes .a/skills/s/notes",
        "put private/x.md; ln -s ../../../private .a/skills/s/data",
        "put .a/projects/x.md; ln -s ../projects .a/skills/x",
        "put .history; ln -s ../../.history .a/skills/x.md",
        "put .b/config.toml; ln -s ../../.b .a/skills/x",
        "put diary.md; mkdir .a/skills/s/.git; ln -s ../../../diary.md .a/skills/s",
        "put private/x.md; mkdir .a/skills/.git; ln -s ../../private .a/skills",
        "put store/x.md; ln -s ../../store .a/skills/x",
        "put .a/skills/s/.env",
        "put .a/skills/s/auth.json",
        "put .a/skills/s/SKILL.md 'Use the-real-key'",
        "put .a/skills/s/node_modules/x",
        "mkfifo .a/skills/s/pipe",
        "truncate -s 9M .a/skills/s/large",
    ] {
        let (taken, left_out) = gathered_after(script).unwrap();
        assert_eq!(
            (taken.len(), left_out.len()),
            (0, 1),
            "{script}: {taken:?} {left_out:?}"
        );
    }
}

#[test]
fn imports_are_followed_within_the_home_and_never_to_a_login() {
    let script = r"put .a/A.md '@B.md#part @~/docs/c.txt @login @~/my\ notes @../../x.md @absent.md me@x.md'
        put .a/B.md '@./A.md @../d.md'; put docs/c.txt; put d.md; put .a/login; echo >'my notes'";
    let (taken, left_out) = gathered_after(script).unwrap();
    assert_eq!(
        taken,
        [".a/A.md", ".a/B.md", "d.md", "docs/c.txt", "my notes"]
    );
    assert_eq!(left_out, [".a/login"]);
}

#[test]
fn one_past_the_limit_is_refused_with_the_way_round() {
    let refused = gathered_after("for n in $(seq 10); do truncate -s 8M .a/skills/$n; done");
    assert!(refused.unwrap_err().to_string().contains("--bare"));
}
