//! Finding the token counts in a reply as it streams past, in flat memory. One scan serves every
//! API, streamed or not: each reports running totals in an object under a known key, at the top of
//! an event or just inside its `message` or `response`.

/// No key that is looked for is longer.
const LONGEST_KEY_BYTES: usize = 32;
const INPUT: [&[u8]; 9] = [
    b"input_tokens",
    b"cache_creation_input_tokens",
    b"cache_read_input_tokens",
    b"prompt_tokens",
    b"promptTokenCount",
    b"toolUsePromptTokenCount",
    b"inputTokens",
    b"cacheReadInputTokens",
    b"cacheWriteInputTokens",
];
const OUTPUT: [&[u8]; 5] = [
    b"output_tokens",
    b"completion_tokens",
    b"candidatesTokenCount",
    b"thoughtsTokenCount",
    b"outputTokens",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

impl Tokens {
    fn add(&mut self, key: &[u8], count: u64) {
        if INPUT.contains(&key) {
            self.input = self.input.saturating_add(count);
        } else if OUTPUT.contains(&key) {
            self.output = self.output.saturating_add(count);
        }
    }

    fn highest(self, other: Self) -> Self {
        Self {
            input: self.input.max(other.input),
            output: self.output.max(other.output),
        }
    }
}

/// A usage object that is still open.
#[derive(Default)]
struct Report {
    depth: usize,
    totals: Tokens,
    /// The sum over Anthropic's `iterations`, which is what it bills. The totals beside that list
    /// leave out a compaction.
    iterations: Tokens,
    in_iterations: bool,
}

#[derive(Default)]
pub struct UsageScanner {
    /// The highest totals so far.
    pub tokens: Tokens,
    /// False while there are no totals, or only those that open one of Anthropic's streams.
    pub settled: bool,
    /// Objects that are open.
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The start of the last string, which is the key of the value that follows.
    key: Vec<u8>,
    /// The key of the open object at depth 2.
    parent: Vec<u8>,
    report: Option<Report>,
    /// The digits so far of a number in the report.
    number: Option<u64>,
}

impl UsageScanner {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                _ if std::mem::take(&mut self.escaped) => {}
                b'\\' if self.in_string => self.escaped = true,
                b'"' if self.in_string => self.in_string = false,
                _ if self.in_string => self
                    .key
                    .extend((self.key.len() < LONGEST_KEY_BYTES).then_some(byte)),
                b'0'..=b'9' if self.report.is_some() => {
                    let tens = self.number.unwrap_or_default().saturating_mul(10);
                    self.number = Some(tens.saturating_add((byte - b'0').into()));
                }
                _ => self.read_mark(byte),
            }
        }
    }

    fn read_mark(&mut self, byte: u8) {
        if let Some(report) = &mut self.report {
            if let Some(count) = self.number.take() {
                if self.depth == report.depth {
                    report.totals.add(&self.key, count);
                } else if self.depth == report.depth + 1 && report.in_iterations {
                    report.iterations.add(&self.key, count);
                }
                // The digits of a fraction belong to no key.
                self.key.clear();
            }
            if self.depth == report.depth && byte == b':' {
                report.in_iterations = self.key == b"iterations";
            }
        }
        match byte {
            b'"' | b',' => {
                self.in_string = byte == b'"';
                self.key.clear();
            }
            b'{' => self.open(),
            b'}' => self.close(),
            _ => {}
        }
    }

    fn open(&mut self) {
        self.depth += 1;
        let in_place = self.depth == 2
            || (self.depth == 3 && matches!(&self.parent[..], b"message" | b"response"));
        if in_place && matches!(&self.key[..], b"usage" | b"usageMetadata") {
            self.report.get_or_insert(Report {
                depth: self.depth,
                ..Report::default()
            });
        }
        if self.depth == 2 {
            self.parent.clone_from(&self.key);
        }
    }

    fn close(&mut self) {
        if let Some(report) = self.report.take_if(|report| report.depth == self.depth) {
            self.tokens = self
                .tokens
                .highest(report.totals)
                .highest(report.iterations);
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
            r#"{"usage":null}{"response":{"usage":{"input_tokens":100,"input_tokens_details":{"input_tokens":9},"output_tokens":20}}}"#,
            r#"[{"usageMetadata" : {"promptTokenCount": 100, "candidatesTokenCount": 15, "thoughtsTokenCount": 5}}]"#,
            r#"{"usage":{"input_tokens":10,"iterations":[{"input_tokens":90,"output_tokens":15,"x":{"input_tokens":7}},
               {"input_tokens":10,"output_tokens":5}],"other":[{"input_tokens":7}],"output_tokens":5}}"#,
            r#"{"usage":{"cost":0.5,"inputTokens":60.75,"cacheReadInputTokens":40,"outputTokens":20,"totalTokens":120}}"#,
        ];
        for reply in replies {
            for size in 1..=reply.len() {
                let mut scanner = UsageScanner::default();
                reply
                    .as_bytes()
                    .chunks(size)
                    .for_each(|chunk| scanner.feed(chunk));
                let Tokens { input, output } = scanner.tokens;
                assert_eq!(
                    (input, output, scanner.settled),
                    (100, 20, true),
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
        assert_eq!((scanner.tokens.input, scanner.settled), (10, false));
    }

    #[test]
    fn a_usage_object_of_any_length_is_counted() {
        let mut scanner = UsageScanner::default();
        scanner.feed(br#"{"usage":{"input_tokens":100,"#);
        (0..100_000).for_each(|_| scanner.feed(br#""item":{"input_tokens":1},"#));
        scanner.feed(br#""output_tokens":20}}"#);
        assert_eq!((scanner.tokens.input, scanner.tokens.output), (100, 20));
    }
}
