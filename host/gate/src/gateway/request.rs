//! Reading a sandbox's model request so that the provider cannot read it otherwise, in bounded
//! memory.

use serde_json::{Map, Value};

/// A value takes some 70 bytes once it is parsed, and as few as two in the text. A context of a
/// million tokens has far fewer.
const MAX_VALUES: usize = 2_000_000;

/// The error is for the agent.
pub fn parse(text: &[u8]) -> Result<Map<String, Value>, &'static str> {
    let (keys, values) = count(text);
    if values > MAX_VALUES {
        return Err("the request has more than 2,000,000 JSON values");
    }
    let request: Value = serde_json::from_slice(text).map_err(|_| "the request is not JSON")?;
    // Of two members with one key, the provider might read the one that was dropped here.
    if keys != keys_in(&request) {
        return Err("an object in the request has a key twice");
    }
    match request {
        Value::Object(request) => Ok(request),
        _ => Err("the request is not a JSON object"),
    }
}

/// By the marks outside strings: the keys in a JSON text, and about how many values it has.
fn count(mut text: &[u8]) -> (usize, usize) {
    let (mut keys, mut values) = (0, 0);
    while let Some((&byte, rest)) = text.split_first() {
        text = rest;
        match byte {
            b':' => keys += 1,
            b',' | b'[' | b'{' => values += 1,
            b'"' => text = after_string(text),
            _ => {}
        }
    }
    (keys, values)
}

fn after_string(mut text: &[u8]) -> &[u8] {
    while let Some(position) = memchr::memchr2(b'"', b'\\', text) {
        if text[position] == b'"' {
            return &text[position + 1..];
        }
        text = text.get(position + 2..).unwrap_or_default();
    }
    &[]
}

fn keys_in(value: &Value) -> usize {
    match value {
        Value::Object(object) => object.len() + object.values().map(keys_in).sum::<usize>(),
        Value::Array(items) => items.iter().map(keys_in).sum(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_is_refused_in_any_spelling() {
        assert!(parse(br#"{"a": "\\", "b": [{"c": "\":"}]}"#).is_ok());
        for text in [
            r#"{"tools": [1], "t\u006fols": []}"#,
            r#"{"a": [{"b": 1, "b": 2}]}"#,
        ] {
            assert!(
                parse(text.as_bytes()).unwrap_err().contains("twice"),
                "{text}"
            );
        }
    }

    #[test]
    fn too_many_values_are_refused_before_they_are_parsed() {
        assert!(
            parse(format!("{{\"a\": [{}", "0,".repeat(MAX_VALUES)).as_bytes())
                .unwrap_err()
                .contains("more than")
        );
    }
}
