//! git's binary hunk: the whole file, deflated, in lines of git's own base 85.

use std::io::{self, BufReader, Read, Write};

use flate2::Compression;
use flate2::read::ZlibEncoder;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const LINE_BYTES: u64 = 52;

pub fn write_literal(size: u64, contents: impl Read, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "literal {size}")?;
    let mut deflated = BufReader::new(ZlibEncoder::new(contents, Compression::fast()));
    let (mut bytes, mut line) = (Vec::new(), Vec::new());
    while let count @ 1.. = (&mut deflated).take(LINE_BYTES).read_to_end(&mut bytes)? {
        // The first character is the line's length: A to Z, then a to z.
        line.push(DIGITS[9 + count]);
        bytes.resize(count.next_multiple_of(4), 0);
        for word in bytes.as_chunks::<4>().0 {
            let value = u32::from_be_bytes(*word);
            line.extend(
                [4, 3, 2, 1, 0].map(|power| DIGITS[(value / 85u32.pow(power) % 85) as usize]),
            );
        }
        line.push(b'\n');
        out.write_all(&line)?;
        bytes.clear();
        line.clear();
    }
    writeln!(out)
}
