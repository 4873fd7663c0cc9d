//! Finding the token counts in a reply as it streams past, in flat memory. One scan serves all
//! three providers, streamed or not: each reports running totals in an object under a known key,
//! at the top of an event or just inside its `message` or `response`.

use serde_json::Value;

const LONGEST_OBJECT_BYTES: usize = 8 << 10;
const LONGEST_KEY_BYTES: usize = 16;
const INPUT: [&str; 6] = [
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "prompt_tokens",
    "promptTokenCount",
    "toolUsePromptTokenCount",
];
const OUTPUT: [&str; 4] = [
    "output_tokens",
    "completion_tokens",
    "candidatesTokenCount",
    "thoughtsTokenCount",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

#[derive(Default)]
pub struct UsageScanner {
    /// The highest totals so far; `None` until there are any.
    pub tokens: Option<Tokens>,
    /// False while the only totals are those that open one of Anthropic's streams.
    pub settled: bool,
    /// Objects that are open.
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the last string, which is the key if an object opens next.
    key: Vec<u8>,
    /// The key of the open object at depth 2.
    parent: Vec<u8>,
    /// The usage object so far, and its depth.
    object: Option<(Vec<u8>, usize)>,
}

impl UsageScanner {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.object.take_if(|(object, _)| {
                object.push(byte);
                object.len() > LONGEST_OBJECT_BYTES
            });
            match byte {
                _ if std::mem::take(&mut self.escaped) => {}
                b'\\' if self.in_string => self.escaped = true,
                b'"' if self.in_string => self.in_string = false,
                _ if self.in_string => self
                    .key
                    .extend((self.key.len() < LONGEST_KEY_BYTES).then_some(byte)),
                b'"' | b',' => {
                    self.in_string = byte == b'"';
                    self.key.clear();
                }
                b'{' => self.open(),
                b'}' => self.close(),
                _ => {}
            }
        }
    }

    fn open(&mut self) {
        self.depth += 1;
        let in_place = self.depth == 2
            || (self.depth == 3 && matches!(&self.parent[..], b"message" | b"response"));
        if in_place && matches!(&self.key[..], b"usage" | b"usageMetadata") && self.object.is_none()
        {
            self.object = Some((vec![b'{'], self.depth));
        }
        if self.depth == 2 {
            self.parent.clone_from(&self.key);
        }
    }

    fn close(&mut self) {
        let closed = self.object.take_if(|(_, depth)| *depth == self.depth);
        if let Some(usage) =
            closed.and_then(|(object, _)| serde_json::from_slice::<Value>(&object).ok())
        {
            let sum = |keys: &[&str]| {
                keys.iter()
                    .filter_map(|key| usage[key].as_u64())
                    .fold(0, u64::saturating_add)
            };
            let tokens = self.tokens.get_or_insert_default();
            *tokens = Tokens {
                input: tokens.input.max(sum(&INPUT)),
                output: tokens.output.max(sum(&OUTPUT)),
            };
            self.settled |= self.parent != b"message";
        }
        self.depth = self.depth.saturating_sub(1);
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
            "[{\"usageMetadata\" :\n {\"promptTokenCount\": 100, \"candidatesTokenCount\": 15, \
             \"thoughtsTokenCount\": 5}}]",
        ];
        for reply in replies {
            for size in 1..=reply.len() {
                let mut scanner = UsageScanner::default();
                reply
                    .as_bytes()
                    .chunks(size)
                    .for_each(|chunk| scanner.feed(chunk));
                assert_eq!(
                    scanner.tokens,
                    Some(Tokens {
                        input: 100,
                        output: 20
                    }),
                    "{size} {reply}"
                );
            }
        }
    }

    #[test]
    fn neither_a_tools_input_nor_a_streams_opening_settles_the_count() {
        let mut scanner = UsageScanner::default();
        scanner.feed(
            br#"{"message":{"usage":{"input_tokens":10}}} {"content":[{"input":{"usage":{"input_tokens":5000}}}]}"#,
        );
        assert_eq!(
            (scanner.tokens, scanner.settled),
            (
                Some(Tokens {
                    input: 10,
                    output: 0
                }),
                false
            )
        );
    }

    #[test]
    fn an_object_that_never_ends_is_not_kept() {
        let mut scanner = UsageScanner::default();
        scanner.feed(b"{\"usage\":{\"a\":\"");
        (0..100).for_each(|_| scanner.feed(&[b'x'; 4096]));
        assert!(scanner.object.is_none() && scanner.tokens.is_none());
    }
}
