//! Finding the token counts in a reply as it streams past, in flat memory. One scan serves all
//! three providers, streamed or not: each reports running totals in an object under a known key,
//! and inside a JSON string the key's quotes would be escaped.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde_json::Value;

static KEY_START: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"usage"));
const LONGEST_OBJECT_BYTES: usize = 8 << 10;
const INPUT: [&str; 6] = [
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "prompt_tokens",
    "promptTokenCount",
    "toolUsePromptTokenCount",
];
const OUTPUT: [&str; 4] = ["output_tokens", "completion_tokens", "candidatesTokenCount", "thoughtsTokenCount"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

#[derive(Default)]
pub struct UsageScanner {
    /// The end of what has been fed, where a key or its object may have begun.
    pending: Vec<u8>,
    /// The highest totals so far; `None` until there are any.
    pub tokens: Option<Tokens>,
}

enum Found {
    Object(Value),
    Unfinished,
    Nothing,
}

impl UsageScanner {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
        let mut keep_from = self.pending.len().saturating_sub(KEY_START.needle().len());
        for start in KEY_START.find_iter(&self.pending) {
            let window = &self.pending[start..self.pending.len().min(start + LONGEST_OBJECT_BYTES)];
            match object_after_key(window) {
                Found::Object(usage) => {
                    let sum =
                        |keys: &[&str]| keys.iter().filter_map(|key| usage[key].as_u64()).fold(0, u64::saturating_add);
                    let tokens = self.tokens.get_or_insert_default();
                    *tokens = Tokens { input: tokens.input.max(sum(&INPUT)), output: tokens.output.max(sum(&OUTPUT)) };
                }
                Found::Unfinished if window.len() < LONGEST_OBJECT_BYTES => keep_from = keep_from.min(start),
                _ => {}
            }
        }
        self.pending.drain(..keep_from);
    }
}

fn object_after_key(window: &[u8]) -> Found {
    const KEYS: [&[u8]; 2] = [b"\"usage\"", b"\"usageMetadata\""];
    let Some(rest) = KEYS.iter().find_map(|key| window.strip_prefix(*key)) else {
        return if KEYS.iter().any(|key| key.starts_with(window)) { Found::Unfinished } else { Found::Nothing };
    };
    match rest.trim_ascii_start() {
        [] => Found::Unfinished,
        [b':', value @ ..] => match serde_json::Deserializer::from_slice(value).into_iter::<Value>().next() {
            Some(Ok(usage)) if usage.is_object() => Found::Object(usage),
            Some(Err(error)) if error.is_eof() => Found::Unfinished,
            None => Found::Unfinished,
            _ => Found::Nothing,
        },
        _ => Found::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_are_found_wherever_the_stream_is_split() {
        let replies = [
            r#"data: {"message":{"usage":{"input_tokens":70,"cache_read_input_tokens":30,"output_tokens":1}}}
               data: {"delta":{"text":"\"usage\":{\"output_tokens\":999}"}}
               data: {"usage": {"output_tokens": 20}}"#,
            r#"{"usage":null}{"response":{"usage":{"input_tokens":100,"input_tokens_details":{"cached_tokens":9},"output_tokens":20}}}"#,
            "[{\"usageMetadata\" :\n {\"promptTokenCount\": 100, \"candidatesTokenCount\": 15, \"thoughtsTokenCount\": 5}}]",
        ];
        for reply in replies {
            for size in 1..=reply.len() {
                let mut scanner = UsageScanner::default();
                reply.as_bytes().chunks(size).for_each(|chunk| scanner.feed(chunk));
                assert_eq!(scanner.tokens, Some(Tokens { input: 100, output: 20 }), "{size} {reply}");
            }
        }
    }

    #[test]
    fn an_object_that_never_ends_is_not_kept() {
        let mut scanner = UsageScanner::default();
        scanner.feed(b"\"usage\":{\"a\":\"");
        (0..100).for_each(|_| scanner.feed(&[b'x'; 4096]));
        assert!(scanner.pending.len() < LONGEST_OBJECT_BYTES && scanner.tokens.is_none());
    }
}
