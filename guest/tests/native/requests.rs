use run_agent_guest::request;

use crate::samples::VALID;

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
        assert_eq!(
            request::parse(VALID.replace(from, to).as_bytes())
                .unwrap_err()
                .field,
            field,
            "{to}"
        );
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = format!("\u{feff}\r\n{}\r\n\r\n", VALID.replace(',', ",\r\n"));
    assert_eq!(
        request::parse(saved.as_bytes()).unwrap(),
        request::parse(VALID.as_bytes()).unwrap()
    );
}
