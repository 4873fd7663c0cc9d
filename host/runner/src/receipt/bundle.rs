//! A statement in a DSSE envelope, in a Sigstore bundle.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;

use super::key::{PublicKey, Signer};

pub const MAX_BUNDLE_BYTES: u64 = 8 << 20;
const MEDIA_TYPES: [&str; 2] =
    ["application/vnd.dev.sigstore.bundle.v0.3+json", "application/vnd.dev.sigstore.bundle+json;version=0.3"];
const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Bundle {
    media_type: String,
    verification_material: Material,
    dsse_envelope: Envelope,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Material {
    public_key: Option<KeyHint>,
    certificate: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyHint {
    hint: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Envelope {
    payload: String,
    payload_type: String,
    signatures: [EnvelopeSignature; 1],
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EnvelopeSignature {
    sig: String,
    #[serde(default)]
    keyid: String,
}

/// What DSSE signs.
fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

pub(crate) fn sign(signer: &Signer, statement: &str) -> String {
    let key = signer.public_key();
    let signature = BASE64_STANDARD.encode(signer.sign(&signed_bytes(statement.as_bytes())));
    let bundle = json!({
        "mediaType": MEDIA_TYPES[0],
        "verificationMaterial": { "publicKey": { "hint": key.hint() } },
        "dsseEnvelope": {
            "payload": BASE64_STANDARD.encode(statement),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{ "sig": signature, "keyid": key.key_id() }],
        },
    });
    bundle.to_string()
}

impl Bundle {
    /// The error says what is wrong with it.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bundle: Self = serde_json::from_slice(bytes)
            .map_err(|error| format!("it is not a Sigstore bundle with one DSSE signature: {error}"))?;
        if !MEDIA_TYPES.contains(&bundle.media_type.as_str()) {
            return Err("its mediaType is not that of a version 0.3 bundle".into());
        }
        if bundle.dsse_envelope.payload_type != PAYLOAD_TYPE {
            return Err(format!("its payloadType is not {PAYLOAD_TYPE}"));
        }
        Ok(bundle)
    }

    /// The statement, with no check of its signature.
    pub fn payload(&self) -> Result<Vec<u8>, String> {
        BASE64_STANDARD.decode(&self.dsse_envelope.payload).map_err(|_| "its payload is not base64".into())
    }

    /// The statement, if one of the keys signed it. Nothing in the bundle chooses the key.
    pub fn verified_payload(&self, trusted: &[PublicKey]) -> Result<Vec<u8>, String> {
        let payload = self.payload()?;
        let [signature] = &self.dsse_envelope.signatures;
        let (message, bytes) = (signed_bytes(&payload), BASE64_STANDARD.decode(&signature.sig).unwrap_or_default());
        let material = &self.verification_material;
        let Some(key) = trusted.iter().find(|key| key.verifies(&message, &bytes)) else {
            return Err(match material.certificate {
                Some(_) => "it has a keyless signature, which only `cosign verify-blob-attestation` can check".into(),
                None => "its signature is not by a trusted key".into(),
            });
        };
        let hint_agrees = material
            .public_key
            .as_ref()
            .map_or(material.certificate.is_some(), |named| named.hint.as_ref().is_none_or(|hint| *hint == key.hint()));
        if !hint_agrees || !(signature.keyid.is_empty() || signature.keyid == key.key_id()) {
            return Err("it names another key than the one that signed it".into());
        }
        Ok(payload)
    }
}

#[cfg(test)]
#[path = "../../../../tests/fuzz/mutate.rs"]
mod mutate;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bundles() {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir(home.path().join("cache")).unwrap();
        let signer = Signer::load_or_make(home.path(), &Default::default()).unwrap();
        let verify =
            |bytes: &[u8]| Bundle::parse(bytes).and_then(|bundle| bundle.verified_payload(&[signer.public_key()]));
        let sample = sign(&signer, "the statement");
        assert!(verify(sample.as_bytes()).is_ok());
        super::mutate::fuzz(&[sample.as_bytes()], |bytes| {
            verify(bytes).iter().for_each(|payload| assert_eq!(payload, b"the statement"))
        });
    }
}
