//! A command's output on its way to a person: as whole lines, masked, and never as a flood.

use std::time::{Duration, Instant};

const BURST_LINES: u32 = 500;
const LINE_EVERY: Duration = Duration::from_millis(20);
const TAIL_BYTES: usize = 4096;
/// A line is masked before it is cut to what is shown, so that no secret is cut in two.
const KEPT_LINE_BYTES: usize = 16 << 10;
pub const SHOWN_LINE_BYTES: usize = 2000;

pub enum Shown<'a> {
    Line(&'a [u8]),
    /// This many bytes were passed over.
    Gap(u64),
}

/// One stream.
pub struct Lines {
    line: Vec<u8>,
    /// Lines that may be shown now, and when that was last worked out.
    allowance: u32,
    counted_at: Instant,
    /// The end of what has been skipped since the last line that was shown.
    skipped: Vec<u8>,
    skipped_bytes: u64,
    /// Bytes that have been fed.
    pub position: u64,
}

impl Lines {
    /// A quiet stream shows nothing until it ends.
    pub fn new(quiet: bool) -> Self {
        let counted_at = Instant::now()
            + if quiet {
                Duration::from_secs(1 << 30)
            } else {
                Duration::ZERO
            };
        Self {
            line: Vec::new(),
            allowance: if quiet { 0 } else { BURST_LINES },
            counted_at,
            skipped: Vec::new(),
            skipped_bytes: 0,
            position: 0,
        }
    }

    pub fn feed(&mut self, mut bytes: &[u8], show: &mut impl FnMut(Shown)) {
        self.position += bytes.len() as u64;
        let earned = (self.counted_at.elapsed().as_millis() / LINE_EVERY.as_millis())
            .min(BURST_LINES.into()) as u32;
        // After a flood, lines come back a screenful at a time.
        if earned >= 25 {
            (self.allowance, self.counted_at) =
                ((self.allowance + earned).min(BURST_LINES), Instant::now());
        }
        while self.allowance > 0 && !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let piece;
            (piece, bytes) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
            if self.skipped_bytes > 0 {
                // The rest of a line whose start was skipped.
                self.skipped_bytes += piece.len() as u64;
                if end.is_some() {
                    self.report_skipped(0, show);
                }
                continue;
            }
            self.line
                .extend_from_slice(&piece[..piece.len().min(KEPT_LINE_BYTES - self.line.len())]);
            if end.is_some() {
                show(Shown::Line(&std::mem::take(&mut self.line)));
                self.allowance -= 1;
            }
        }
        self.skipped_bytes += bytes.len() as u64;
        self.skipped
            .extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.skipped
            .drain(..self.skipped.len().saturating_sub(TAIL_BYTES));
    }

    fn report_skipped(&mut self, but_bytes: usize, show: &mut impl FnMut(Shown)) {
        let count = std::mem::take(&mut self.skipped_bytes) - but_bytes as u64;
        if count > 0 {
            show(Shown::Gap(count));
        }
        self.skipped.clear();
    }

    /// Shows the unfinished line, or the last of those that were skipped.
    pub fn finish(&mut self, show: &mut impl FnMut(Shown)) {
        let mut tail = std::mem::take(&mut self.skipped);
        if self.skipped_bytes > tail.len() as u64 {
            tail.drain(..memchr::memchr(b'\n', &tail).map_or(tail.len(), |end| end + 1));
        }
        self.report_skipped(tail.len(), show);
        tail.append(&mut self.line);
        tail.split_inclusive(|&byte| byte == b'\n')
            .map(Shown::Line)
            .for_each(show);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(quiet: bool, chunks: &[&[u8]]) -> Vec<String> {
        let mut all = Vec::new();
        let mut show = |piece: Shown| {
            all.push(match piece {
                Shown::Line(line) => String::from_utf8_lossy(line).trim_end().to_owned(),
                Shown::Gap(_) => "gap".into(),
            })
        };
        let mut lines = Lines::new(quiet);
        chunks.iter().for_each(|chunk| lines.feed(chunk, &mut show));
        lines.finish(&mut show);
        all
    }

    #[test]
    fn lines_are_joined_across_reads() {
        for quiet in [false, true] {
            assert_eq!(
                shown(quiet, &[b"a sec", b"ret\nlast"]),
                ["a secret", "last"]
            );
        }
    }

    #[test]
    fn a_flood_keeps_its_start_and_its_end() {
        let flood: String = (0..100_000)
            .map(|number| format!("line {number}\n"))
            .collect();
        let lines = shown(false, &[flood.as_bytes()]);
        assert!(lines.len() < 1000);
        assert_eq!(
            (lines[0].as_str(), lines[lines.len() - 1].as_str()),
            ("line 0", "line 99999")
        );
        assert_eq!(lines[BURST_LINES as usize], "gap");
    }
}
