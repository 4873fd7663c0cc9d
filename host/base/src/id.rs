//! SHA-256 ids, and random names.

use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The SHA-256 of some bytes. It shows as bare hex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(#[doc(hidden)] pub [u8; 32]);

impl Id {
    /// Hashes the bytes.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    #[doc(hidden)]
    pub fn of_reader(mut reader: impl Read) -> io::Result<Self> {
        let mut hashing = Hashing::new(io::sink());
        copy(&mut reader, &mut hashing)?;
        Ok(hashing.id())
    }

    /// `sha256:` and the hex.
    pub fn digest(&self) -> String {
        format!("sha256:{self}")
    }

    #[doc(hidden)]
    pub fn hex(&self) -> const_hex::Buffer<32> {
        let mut hex = const_hex::Buffer::new();
        hex.format(&self.0);
        hex
    }

    /// Enough of the hash to name a file in a cache.
    #[doc(hidden)]
    pub fn short(&self) -> String {
        const_hex::encode(&self.0[..12])
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.hex().as_str())
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for Id {
    type Err = const_hex::FromHexError;

    /// Takes bare hex or a digest.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // With a fixed length there is no room for the `0x` that the decoder would pass over.
        let hex = text.trim_prefix("sha256:").as_bytes();
        const_hex::decode_to_array(
            <[u8; 64]>::try_from(hex).map_err(|_| Self::Err::InvalidStringLength)?,
        )
        .map(Self)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = const_hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// Hashes all that is read from, or written to, `inner`.
pub struct Hashing<T> {
    pub inner: T,
    hasher: Sha256,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self {
            inner,
            hasher: Sha256::new(),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
    }

    pub fn id(&self) -> Id {
        Id(self.hasher.clone().finalize().into())
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.update(&buffer[..count]);
        Ok(count)
    }
}

/// `io::copy`, in pieces large enough for bulk data.
pub fn copy(reader: &mut impl Read, writer: &mut impl Write) -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(256 << 10, reader), writer)
}

pub fn random_u64() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}

/// Twelve random hex digits.
pub fn random_name() -> String {
    format!("{:012x}", random_u64() >> 16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_bare_hex_or_a_digest() {
        let id = Id::of("");
        assert_eq!(
            [id.to_string(), id.digest()].map(|text| text.parse()),
            [Ok(id), Ok(id)]
        );
        for text in [
            format!("0x{id}"),
            format!("sha256:0x{id}"),
            format!("0x{}", &id.to_string()[2..]),
        ] {
            assert!(text.parse::<Id>().is_err(), "{text}");
        }
    }
}
