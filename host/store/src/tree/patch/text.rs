//! Unified hunks.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};

const CONTEXT: u32 = 3;

/// Files with more lines than this are compared on a thread that can be left behind.
const MOST_LINES_IN_PLACE: usize = 10_000;
/// How long a turn that must end goes on looking for small hunks.
const GRACE: Duration = Duration::from_millis(500);

/// Finding the smallest hunks can take long, and a turn that must end makes do with larger ones.
pub struct Patience<'a> {
    must_end: &'a dyn Fn() -> bool,
    since: Option<Instant>,
}

impl<'a> Patience<'a> {
    pub fn until(must_end: &'a dyn Fn() -> bool) -> Self {
        Self {
            must_end,
            since: None,
        }
    }

    fn is_over(&mut self) -> bool {
        (self.must_end)() && self.since.get_or_insert_with(Instant::now).elapsed() > GRACE
    }
}

fn find_hunks(input: &InternedInput<&[u8]>, patience: &mut Patience) -> Vec<Hunk> {
    let diff = if input.before.len() + input.after.len() <= MOST_LINES_IN_PLACE {
        Some(Diff::compute(Algorithm::Myers, input))
    } else {
        compare_aside(input, patience)
    };
    let Some(mut diff) = diff else {
        return vec![one_hunk(&input.before, &input.after)];
    };
    diff.postprocess_lines(input);
    diff.hunks().collect()
}

fn compare_aside(input: &InternedInput<&[u8]>, patience: &mut Patience) -> Option<Diff> {
    if patience.is_over() {
        return None;
    }
    let (before, after, tokens) = (
        input.before.clone(),
        input.after.clone(),
        input.interner.num_tokens(),
    );
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut diff = Diff::default();
        diff.compute_with(Algorithm::Myers, &before, &after, tokens);
        sender.send(diff)
    });
    loop {
        match receiver.recv_timeout(Duration::from_millis(20)) {
            Err(mpsc::RecvTimeoutError::Timeout) if !patience.is_over() => {}
            diff => return diff.ok(),
        }
    }
}

/// From the first line that differs to the last.
fn one_hunk(before: &[Token], after: &[Token]) -> Hunk {
    let start = before
        .iter()
        .zip(after)
        .take_while(|(old, new)| old == new)
        .count();
    let end = before[start..]
        .iter()
        .rev()
        .zip(after[start..].iter().rev())
        .take_while(|(old, new)| old == new)
        .count();
    let [before, after] = [before, after].map(|lines| start as u32..(lines.len() - end) as u32);
    Hunk { before, after }
}

/// Returns the lines added and removed. The two sides must differ.
pub fn write_hunks(
    before: &[u8],
    after: &[u8],
    patience: &mut Patience,
    out: &mut impl Write,
) -> io::Result<(u64, u64)> {
    let input = InternedInput::new(before, after);
    let hunks = find_hunks(&input, patience);

    for group in hunks.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let leading = first.before.start.min(CONTEXT);
        let trailing = (input.before.len() as u32 - last.before.end).min(CONTEXT);
        let old = first.before.start - leading..last.before.end + trailing;
        let new = first.after.start - leading..last.after.end + trailing;
        writeln!(out, "@@ -{} +{} @@", range(&old), range(&new))?;

        let mut lines = |sign: &[u8], tokens: &[Token], span: Range<u32>| {
            tokens[span.start as usize..span.end as usize]
                .iter()
                .try_for_each(|&token| {
                    let line = input.interner[token];
                    out.write_all(sign)?;
                    out.write_all(line)?;
                    if line.ends_with(b"\n") {
                        Ok(())
                    } else {
                        out.write_all(b"\n\\ No newline at end of file\n")
                    }
                })
        };
        let mut position = old.start;
        for hunk in group {
            lines(b" ", &input.before, position..hunk.before.start)?;
            lines(b"-", &input.before, hunk.before.clone())?;
            lines(b"+", &input.after, hunk.after.clone())?;
            position = hunk.before.end;
        }
        lines(b" ", &input.before, position..old.end)?;
    }
    let total = |side: fn(&Hunk) -> usize| hunks.iter().map(side).sum::<usize>() as u64;
    Ok((
        total(|hunk| hunk.after.len()),
        total(|hunk| hunk.before.len()),
    ))
}

fn range(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_must_end_gets_one_hunk_for_a_large_file() {
        let before: String = (0..MOST_LINES_IN_PLACE)
            .map(|number| format!("{number}\n"))
            .collect();
        let after = before.replace("\n20\n", "\nx\n").replace("\n50\n", "\n");
        let counts = |must_end: bool| {
            let mut patience = Patience {
                must_end: &|| must_end,
                since: Some(Instant::now() - GRACE * 2),
            };
            write_hunks(
                before.as_bytes(),
                after.as_bytes(),
                &mut patience,
                &mut io::sink(),
            )
            .unwrap()
        };
        assert_eq!((counts(false), counts(true)), ((1, 2), (30, 31)));
    }
}
