use run_agent_guest::envelope;

use crate::samples::sealed;

#[test]
fn a_bundle_opens_only_with_the_key_that_signed_it() {
    let ((bundle, key), (_, other)) = (sealed("said", 1), sealed("said", 2));
    assert_eq!(
        envelope::open(bundle.as_bytes(), &[other.clone(), key.clone()]).unwrap(),
        b"said"
    );
    assert_eq!(
        envelope::open(bundle.as_bytes(), std::slice::from_ref(&other)).unwrap_err(),
        "its signature is not by a trusted key"
    );
    assert!(envelope::open(bundle.as_bytes(), &[]).is_err());
    assert_eq!(
        [key, other].map(|key| envelope::names_key(bundle.as_bytes(), &key)),
        [true, false]
    );
}

#[test]
fn a_changed_statement_can_be_read_and_not_opened() {
    let (bundle, key) = sealed("said", 1);
    let changed = bundle.replace("c2FpZA==", "c2FpbA==");
    assert_eq!(envelope::peek(changed.as_bytes()).unwrap(), b"sail");
    assert!(envelope::open(changed.as_bytes(), &[key]).is_err());
}

#[test]
fn a_bundle_cannot_name_another_key_than_its_signer() {
    let (bundle, key) = sealed("said", 1);
    for (from, to) in [
        (r#""hint":""#, r#""hint":"x"#),
        (r#""keyid":""#, r#""keyid":"x"#),
    ] {
        assert!(
            envelope::open(
                bundle.replace(from, to).as_bytes(),
                std::slice::from_ref(&key)
            )
            .unwrap_err()
            .contains("another key")
        );
    }
}

#[test]
fn a_key_may_be_saved_with_a_byte_order_mark_and_crlf() {
    let (bundle, key) = sealed("said", 1);
    let saved = format!("\u{feff}{}\r\n", key.replace('\n', "\r\n"));
    assert_eq!(
        envelope::open(bundle.as_bytes(), &[saved]).unwrap(),
        b"said"
    );
}
