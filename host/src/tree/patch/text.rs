//! Unified hunks.

use std::io::{self, Write};
use std::ops::Range;

use imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};

const CONTEXT: u32 = 3;

/// Returns the lines added and removed.
pub fn write_hunks(before: &[u8], after: &[u8], out: &mut impl Write) -> io::Result<(u64, u64)> {
    let input = InternedInput::new(before, after);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let hunks: Vec<Hunk> = diff.hunks().collect();

    for group in hunks.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let leading = first.before.start.min(CONTEXT);
        let trailing = (input.before.len() as u32 - last.before.end).min(CONTEXT);
        let old = first.before.start - leading..last.before.end + trailing;
        let new = first.after.start - leading..last.after.end + trailing;
        writeln!(out, "@@ -{} +{} @@", range(&old), range(&new))?;

        let mut lines = |sign: &[u8], tokens: &[Token], span: Range<u32>| {
            tokens[span.start as usize..span.end as usize].iter().try_for_each(|&token| {
                let line = input.interner[token];
                out.write_all(sign)?;
                out.write_all(line)?;
                if line.ends_with(b"\n") { Ok(()) } else { out.write_all(b"\n\\ No newline at end of file\n") }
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
    Ok((diff.count_additions().into(), diff.count_removals().into()))
}

fn range(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}
