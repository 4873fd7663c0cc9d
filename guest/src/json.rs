//! Reading a user's JSON file, with errors that name the field.

use serde::de::DeserializeOwned;

use crate::wit::types::Invalid;

pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Invalid {
    Invalid {
        field: field.into(),
        problem: problem.into(),
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Invalid> {
    let text = str::from_utf8(bytes)
        .map_err(|error| invalid("", format!("not UTF-8 text ({error}); save it as UTF-8")))?;
    let text = text.trim_start_matches('\u{feff}');
    // serde would also read a struct from an array.
    if !text.trim_start().starts_with('{') {
        return Err(invalid("", "not a JSON object"));
    }
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| {
        if error.inner().is_data() {
            invalid(
                error.path().to_string().trim_start_matches('.'),
                error.inner().to_string(),
            )
        } else {
            malformed(error.inner())
        }
    })?;
    deserializer.end().map_err(|error| malformed(&error))?;
    Ok(value)
}

fn malformed(error: &serde_json::Error) -> Invalid {
    invalid("", format!("malformed JSON: {error}"))
}
