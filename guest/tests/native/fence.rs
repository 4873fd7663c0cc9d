use std::assert_matches;

use run_agent_guest::artifact::declaration;
use run_agent_guest::artifact::fence::{Fence, Refusal, admit_root};

fn fence(face: &str, root: Option<&str>) -> Fence {
    let json =
        format!(r#"{{"storageDir":"/srv/store","readFace":"{face}","deny":["private/*.txt"]}}"#);
    Fence::new(
        &declaration::parse(json.as_bytes()).unwrap(),
        "/src/app",
        root.map(Into::into),
        vec!["/data".into()],
    )
}

#[test]
fn overlap_is_by_whole_names_and_in_both_directions() {
    for (root, admitted) in [
        ("/srv/store", false),
        ("/srv", false),
        ("/", false),
        ("/srv/store/x", false),
        ("/srv/store2", true),
        ("/srv/sto", true),
    ] {
        assert_eq!(admit_root("/srv/store", root).is_ok(), admitted, "{root}");
    }
}

#[test]
fn an_open_face_lifts_containment_and_nothing_else() {
    let (contained, open) = (
        fence("roots", Some("/work/project")),
        fence("open", Some("/work/project")),
    );
    assert_eq!(contained.admit("/data/a", "/data/a"), Ok(()));
    assert_matches!(
        contained.admit("/work/project/link", "/work/project2/a"),
        Err(Refusal::Outside(_))
    );
    assert_eq!(open.admit("/tmp/a", "/tmp/a"), Ok(()));
    for denied in [
        "/work/project/.env",
        "/work/project/a/private/b.txt",
        "/x/.ssh/config",
        "/srv/store/blobs/a",
        "/proc/1/environ",
    ] {
        assert_eq!(
            open.admit("/work/project/innocent", denied),
            Err(Refusal::Denied),
            "{denied}"
        );
    }
    assert_eq!(
        fence("open", None).admit("/data/a", "/data/a"),
        Err(Refusal::NoRoot)
    );
}

#[test]
fn a_secrets_name_is_denied_under_either_name_of_the_project_and_its_example_is_not() {
    let fence = fence("roots", Some("/work/project"));
    for (name, verdict) in [
        ("a.tfstate", Err(Refusal::Denied)),
        (".env.example", Ok(())),
        ("report.md", Ok(())),
    ] {
        assert_eq!(
            fence.admit(&format!("/src/app/{name}"), "/work/project/target"),
            verdict,
            "{name}"
        );
    }
}
