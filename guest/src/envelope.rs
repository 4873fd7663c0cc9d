//! A statement in a DSSE envelope, in a Sigstore bundle.

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use p256::ecdsa::signature::Verifier;
use p256::ecdsa::{Signature, VerifyingKey};
use p256::pkcs8::{DecodePublicKey, EncodePublicKey};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

const MEDIA_TYPES: [&str; 2] = [
    "application/vnd.dev.sigstore.bundle.v0.3+json",
    "application/vnd.dev.sigstore.bundle+json;version=0.3",
];
const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Bundle {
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
pub fn message(payload: &[u8]) -> Vec<u8> {
    [
        format!(
            "DSSEv1 {} {PAYLOAD_TYPE} {} ",
            PAYLOAD_TYPE.len(),
            payload.len()
        )
        .as_bytes(),
        payload,
    ]
    .concat()
}

pub fn seal(statement: &str, signature: &[u8], key: &str) -> Result<String, String> {
    let key = Key::parse(key)?;
    let bundle = json!({
        "mediaType": MEDIA_TYPES[0],
        "verificationMaterial": { "publicKey": { "hint": key.hint() } },
        "dsseEnvelope": {
            "payload": BASE64_STANDARD.encode(statement),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{ "sig": BASE64_STANDARD.encode(signature), "keyid": key.id() }],
        },
    });
    Ok(bundle.to_string())
}

pub fn peek(bundle: &[u8]) -> Result<Vec<u8>, String> {
    Bundle::parse(bundle)?.payload()
}

pub fn open(bundle: &[u8], trusted: &[String]) -> Result<Vec<u8>, String> {
    let trusted: Vec<Key> = trusted
        .iter()
        .map(|pem| Key::parse(pem))
        .collect::<Result<_, _>>()?;
    let bundle = Bundle::parse(bundle)?;
    let payload = bundle.payload()?;
    let [signature] = &bundle.dsse_envelope.signatures;
    let (message, bytes) = (
        message(&payload),
        BASE64_STANDARD.decode(&signature.sig).unwrap_or_default(),
    );
    let material = &bundle.verification_material;
    let Some(key) = trusted.iter().find(|key| key.verifies(&message, &bytes)) else {
        return Err(match material.certificate {
            Some(_) => "it has a keyless signature, which only `cosign verify-blob-attestation` \
                        can check"
                .into(),
            None => "its signature is not by a trusted key".into(),
        });
    };
    let hint_agrees = match &material.public_key {
        Some(named) => named.hint.as_ref().is_none_or(|hint| *hint == key.hint()),
        None => material.certificate.is_some(),
    };
    let id_agrees = signature.keyid.is_empty() || signature.keyid == key.id();
    if !hint_agrees || !id_agrees {
        return Err("it names another key than the one that signed it".into());
    }
    Ok(payload)
}

pub fn names_key(bundle: &[u8], key: &str) -> bool {
    let text = String::from_utf8_lossy(bundle);
    Key::parse(key).is_ok_and(|key| text.contains(&key.hint()) || text.contains(&key.id()))
}

impl Bundle {
    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bundle: Self = serde_json::from_slice(bytes).map_err(|error| {
            format!("it is not a Sigstore bundle with one DSSE signature: {error}")
        })?;
        if !MEDIA_TYPES.contains(&bundle.media_type.as_str()) {
            return Err("its mediaType is not that of a version 0.3 bundle".into());
        }
        if bundle.dsse_envelope.payload_type != PAYLOAD_TYPE {
            return Err(format!("its payloadType is not {PAYLOAD_TYPE}"));
        }
        Ok(bundle)
    }

    fn payload(&self) -> Result<Vec<u8>, String> {
        BASE64_STANDARD
            .decode(&self.dsse_envelope.payload)
            .map_err(|_| "its payload is not base64".into())
    }
}

struct Key(VerifyingKey);

impl Key {
    fn parse(pem: &str) -> Result<Self, String> {
        let key = VerifyingKey::from_public_key_pem(pem.trim_start_matches('\u{feff}').trim());
        key.map(Self)
            .map_err(|_| "a key is not a P-256 public key in PEM".into())
    }

    /// A Sigstore bundle's hint.
    fn hint(&self) -> String {
        let der = self
            .0
            .to_public_key_der()
            .expect("a P-256 key can be encoded");
        BASE64_STANDARD.encode(Sha256::digest(der.as_bytes()))
    }

    /// The OpenSSH fingerprint: the one form of key id that cosign and securesystemslib both take.
    fn id(&self) -> String {
        let mut hash = Sha256::new();
        for field in [
            b"ecdsa-sha2-nistp256",
            &b"nistp256"[..],
            self.0.to_sec1_point(false).as_bytes(),
        ] {
            hash.update((field.len() as u32).to_be_bytes());
            hash.update(field);
        }
        format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(hash.finalize()))
    }

    /// The signature is in DER, or is its two numbers end to end.
    fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        let signature =
            Signature::from_der(signature).or_else(|_| Signature::from_slice(signature));
        signature.is_ok_and(|signature| self.0.verify(message, &signature).is_ok())
    }
}
