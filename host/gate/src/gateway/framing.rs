//! Replies whose frames matter: Bedrock's binary stream, in which the counts must be unwrapped,
//! and a chat stream with a count that the gateway asked for and the agent did not.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes, BytesMut};
use serde_json::Value;

/// AWS's own limit on a message. A longer event of either kind is passed on unread.
const LONGEST_FRAME_BYTES: usize = 24 << 20;
/// A message's whole length, that of its headers, and a checksum.
const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;

/// Reads an AWS event stream. The agent checks its checksums.
#[derive(Default)]
pub struct AwsEvents {
    unread: BytesMut,
    is_broken: bool,
}

impl AwsEvents {
    pub const MEDIA_TYPE: &str = "application/vnd.amazon.eventstream";

    /// Gives `read` the JSON of each event that `piece` completes.
    pub fn feed(&mut self, piece: &[u8], mut read: impl FnMut(&[u8])) {
        if self.is_broken {
            return;
        }
        self.unread.extend_from_slice(piece);
        while let Some(mut prelude) = self.unread.get(..PRELUDE_BYTES) {
            let (whole, headers) = (prelude.get_u32() as usize, prelude.get_u32() as usize);
            if whole > LONGEST_FRAME_BYTES
                || headers.saturating_add(PRELUDE_BYTES + CHECKSUM_BYTES) > whole
            {
                (self.is_broken, self.unread) = (true, BytesMut::new());
                return;
            }
            if self.unread.len() < whole {
                return;
            }
            let message = self.unread.split_to(whole);
            let payload = &message[PRELUDE_BYTES + headers..whole - CHECKSUM_BYTES];
            // An event of the model's own API comes as base64.
            let event: Value = serde_json::from_slice(payload).unwrap_or_default();
            match event["bytes"]
                .as_str()
                .map(|text| BASE64_STANDARD.decode(text))
            {
                Some(Ok(inner)) => read(&inner),
                _ => read(payload),
            }
        }
    }
}

/// Takes the chunk that has only a count out of a stream of chat completions, since a caller that
/// did not ask for it may read the first choice of every chunk.
#[derive(Default)]
pub struct WithoutCount {
    line: Vec<u8>,
}

impl WithoutCount {
    /// The lines that `piece` completes.
    pub fn feed(&mut self, piece: &[u8]) -> Bytes {
        let mut kept = Vec::new();
        for part in piece.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(part);
            if part.ends_with(b"\n") || self.line.len() > LONGEST_FRAME_BYTES {
                kept.extend_from_slice(&self.finish());
            }
        }
        kept.into()
    }

    /// What is left of a last line.
    pub fn finish(&mut self) -> Bytes {
        let line = std::mem::take(&mut self.line);
        let chunk = line
            .strip_prefix(b"data:")
            .and_then(|json| serde_json::from_slice::<Value>(json).ok());
        let has_only_count = chunk.is_some_and(|chunk| {
            chunk["usage"].is_object() && chunk["choices"].as_array().is_some_and(Vec::is_empty)
        });
        if has_only_count {
            Bytes::new()
        } else {
            line.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn aws_message(payload: &str) -> Vec<u8> {
        let headers = b"{\"a header that is not JSON";
        let lengths = [16 + headers.len() + payload.len(), headers.len(), 0];
        let prelude = lengths.map(|length| (length as u32).to_be_bytes());
        [
            prelude.as_flattened(),
            headers,
            payload.as_bytes(),
            b"\"{{{",
        ]
        .concat()
    }

    #[test]
    fn aws_events_are_unwrapped_wherever_the_stream_is_split() {
        let stream = [
            aws_message(r#"{"bytes":"eyJhIjoxfQ=="}"#),
            aws_message(r#"{"b":2}"#),
        ]
        .concat();
        for size in 1..=stream.len() {
            let (mut events, mut json) = (AwsEvents::default(), Vec::new());
            for piece in stream.chunks(size) {
                events.feed(piece, |event| json.extend_from_slice(event));
            }
            assert_eq!(json, br#"{"a":1}{"b":2}"#);
        }
    }

    #[test]
    fn a_stream_that_is_not_awss_is_not_kept() {
        let mut events = AwsEvents::default();
        for piece in [&[0; 64], &[0xff; 64]] {
            events.feed(piece, |_| panic!("it has no event"));
        }
        assert!(events.unread.is_empty());
    }

    #[test]
    fn only_the_chunk_with_no_choice_is_taken_out() {
        let before = "data: {\"choices\":[{}],\"usage\":{}}\r\n\r\ndata: {\"choices\":[]}\n\n";
        let stream = format!("{before}data: {{\"choices\":[],\"usage\":{{}}}}\n\ndata: [DONE]");
        for size in 1..=stream.len() {
            let mut filter = WithoutCount::default();
            let mut kept: Vec<u8> = stream
                .as_bytes()
                .chunks(size)
                .flat_map(|piece| filter.feed(piece))
                .collect();
            kept.extend(filter.finish());
            assert_eq!(kept, format!("{before}\ndata: [DONE]").as_bytes());
        }
    }
}
