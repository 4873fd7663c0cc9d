//! The P-256 signing key: the user's own, made on first use, or one that CI supplies.

use std::io::Write;
use std::path::{Path, PathBuf};

use p256::SecretKey;
use p256::ecdsa::signature::Signer as _;
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use p256::elliptic_curve::Generate;
use p256::pkcs8::{DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding};
use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_component::Component;

/// A private key's PEM text, or the path of a file that holds it.
pub const SUPPLIED: &str = "RUN_AGENT_SIGNING_KEY";
const OWN_FILE: &str = "signing-key.pem";
/// Its public half, by which a key that is lost or swapped is noticed.
const OWN_PUBLIC_FILE: &str = "signing-key.pub";
const MAX_PEM_BYTES: u64 = 64 << 10;

/// A public key to trust.
#[derive(Clone, Debug)]
pub struct PublicKey(VerifyingKey);

pub(crate) struct Signer(SigningKey);

/// The resolved path of the supplied key, if it is a file.
pub(crate) fn supplied_path(environment: &Environment) -> Option<PathBuf> {
    let supplied = environment
        .variable(&[SUPPLIED])
        .filter(|value| !value.contains("-----"))?;
    files::resolve(Path::new(&supplied)).ok()
}

fn read_pem(path: &Path) -> std::io::Result<String> {
    Ok(String::from_utf8_lossy_owned(files::read_at_most(
        std::fs::File::open(path)?,
        MAX_PEM_BYTES,
    )?))
}

/// The last block, since `openssl ecparam` writes the curve's name in a block before the key.
fn last_block(text: &str) -> &str {
    text[text.rfind("-----BEGIN").unwrap_or(0)..].trim_end()
}

impl PublicKey {
    /// Reads a P-256 public key in SPKI PEM, as `run-agent key` and cosign write it.
    pub fn read(path: &Path) -> Result<Self> {
        let invalid = |problem: &dyn std::fmt::Display| {
            Error::invalid("key", format!("`{}`: {problem}", path.display()))
        };
        let text = read_pem(path).map_err(|error| invalid(&error))?;
        VerifyingKey::from_public_key_pem(last_block(&text))
            .map(Self)
            .map_err(|_| invalid(&"it is not a P-256 public key in PEM"))
    }

    /// The keys that sign on this machine. None is made.
    pub fn own(home: &Path) -> Result<Vec<Self>> {
        Self::own_in(home, &Environment::of_process())
    }

    pub(crate) fn own_in(home: &Path, environment: &Environment) -> Result<Vec<Self>> {
        let stored = match Signer::stored(home) {
            Ok(Some(signer)) => Some(signer.public_key()),
            // What it signed can be verified though it is lost.
            lost => Self::read(&home.join(OWN_PUBLIC_FILE))
                .map(Some)
                .or_else(|_| lost.map(|_| None))?,
        };
        Ok(Signer::supplied(environment)?
            .iter()
            .map(Signer::public_key)
            .chain(stored)
            .collect())
    }

    /// SPKI PEM.
    pub fn to_pem(&self) -> String {
        self.0
            .to_public_key_pem(LineEnding::LF)
            .expect("a P-256 key can be encoded")
    }
}

impl Signer {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        SecretKey::from_pem(last_block(text))
            .ok()
            .map(|key| Self(key.into()))
    }

    fn supplied(environment: &Environment) -> Result<Option<Self>> {
        let Some(value) = environment.variable(&[SUPPLIED]) else {
            return Ok(None);
        };
        let text = supplied_path(environment)
            .map_or(Ok(value), |path| read_pem(&path))
            .map_err(|error| {
                Error::invalid(SUPPLIED, format!("its file cannot be read: {error}"))
            })?;
        let problem = "it is not an unencrypted P-256 private key in PEM; for a cosign key, use \
                       `export --cosign`";
        Self::parse(&text)
            .map(Some)
            .ok_or_else(|| Error::invalid(SUPPLIED, problem))
    }

    fn stored(home: &Path) -> Result<Option<Self>> {
        let path = home.join(OWN_FILE);
        match read_pem(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            text => Self::parse(&text.at("read", &path)?)
                .map(Some)
                .ok_or_else(|| Error::KeyLost {
                    path,
                    problem: "is damaged",
                }),
        }
    }

    /// Whether a key would be made, with nothing to say that there has been one before.
    pub fn is_absent(home: &Path, environment: &Environment) -> bool {
        environment.variable(&[SUPPLIED]).is_none() && !home.join(OWN_FILE).exists()
    }

    pub fn load_or_make(home: &Path, environment: &Environment) -> Result<Self> {
        if let Some(signer) = Self::supplied(environment)? {
            return Ok(signer);
        }
        // It is read before the key, since another process writes it after the key.
        let public = home.join(OWN_PUBLIC_FILE);
        let known = public
            .try_exists()
            .at("read", &public)?
            .then(|| read_pem(&public).at("read", &public))
            .transpose()?;
        let lost = |problem| Error::KeyLost {
            path: home.join(OWN_FILE),
            problem,
        };
        let signer = match Self::stored(home)? {
            Some(signer) => signer,
            None if known.is_some() => return Err(lost("is missing")),
            None => {
                let pem = SecretKey::generate()
                    .to_pkcs8_pem(LineEnding::LF)
                    .expect("a P-256 key can be encoded");
                write_once(home, OWN_FILE, &pem).doing("make a signing key")?;
                Self::stored(home)?.ok_or_else(|| lost("is missing"))?
            }
        };
        match known.map(|text| VerifyingKey::from_public_key_pem(last_block(&text))) {
            None => write_once(home, OWN_PUBLIC_FILE, &signer.public_key().to_pem())
                .at("write", &public)?,
            Some(Ok(key)) if key == signer.public_key().0 => {}
            Some(Err(_)) => {
                return Err(Error::KeyLost {
                    path: public,
                    problem: "is damaged",
                });
            }
            Some(Ok(_)) => return Err(lost("does not match the signing-key.pub beside it")),
        }
        Ok(signer)
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(*self.0.verifying_key())
    }

    /// The statement's signed bundle.
    pub fn seal(&self, component: &Component, statement: &str) -> Result<String> {
        component.seal(statement, &self.public_key().to_pem(), |message| {
            let signature: Signature = self.0.sign(message);
            signature.to_der().as_bytes().into()
        })
    }
}

/// The file has mode 0600, and is whole before it has its name. If another process is first, its
/// file stands.
fn write_once(home: &Path, name: &str, text: &str) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(home.join("cache"))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(home.join(name)) {
        Err(failure) if failure.error.kind() != std::io::ErrorKind::AlreadyExists => {
            Err(failure.error)
        }
        _ => files::sync_dir(home),
    }
}
