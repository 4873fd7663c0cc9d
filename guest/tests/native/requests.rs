use run_agent_guest::request;

use crate::mutate::fuzz;

const VALID: &str = r#"{"agent":"true","task":{"prompt":"p","images":[{"data":"aGk=","media_type":"image/png"}]},"workspace":{"spriteName":"warm-1"}}"#;

#[test]
fn a_refusal_names_its_field() {
    for (from, to, field) in [
        ("aGk=", "aGk", "task.images[0].data"),
        ("image/png", "image/bmp", "task.images[0].media_type"),
        ("\"true\"", "\"claude\"", "task.images[0].media_type"),
        ("warm-1", "../x", "workspace.spriteName"),
        ("\"p\"", "7", "task.prompt"),
        ("spriteName", "sprite", "workspace.sprite"),
        ("\"true\"", "\" \"", "agent"),
        ("}}", "}} x", ""),
    ] {
        assert_eq!(request::parse(VALID.replace(from, to).as_bytes()).unwrap_err().field, field, "{to}");
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = format!("\u{feff}\r\n{}\r\n\r\n", VALID.replace(',', ",\r\n"));
    assert_eq!(request::parse(saved.as_bytes()).unwrap(), request::parse(VALID.as_bytes()).unwrap());
}

#[test]
fn an_accepted_request_has_a_safe_sprite_name() {
    fuzz(&[VALID.as_bytes()], |json| {
        let name = request::parse(json).ok().and_then(|request| request.sprite_name).unwrap_or_default();
        assert!(!name.contains(['/', '\0', '%']) && !name.starts_with('.'));
    });
}
