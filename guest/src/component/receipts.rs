//! The exports that every world has.

use super::Component;
use crate::wit::envelopes::{self, PublicKey};
use crate::wit::manifests::{self, Listing};
use crate::wit::receipts::{self, Policy, Receipt, Verdict};
use crate::{envelope, manifest, receipt};

impl receipts::Guest for Component {
    fn check(receipt: Receipt, policy: Policy) -> Verdict {
        receipt::check(&receipt, &policy)
    }
}

impl envelopes::Guest for Component {
    fn message(statement: String) -> Vec<u8> {
        envelope::message(statement.as_bytes())
    }

    fn seal(statement: String, signature: Vec<u8>, key: PublicKey) -> Result<String, String> {
        envelope::seal(&statement, &signature, &key)
    }

    fn open(bundle: Vec<u8>, trusted: Vec<PublicKey>) -> Result<Vec<u8>, String> {
        envelope::open(&bundle, &trusted)
    }

    fn peek(bundle: Vec<u8>) -> Result<Vec<u8>, String> {
        envelope::peek(&bundle)
    }

    fn names_key(bundle: Vec<u8>, key: PublicKey) -> bool {
        envelope::names_key(&bundle, &key)
    }
}

impl manifests::Guest for Component {
    fn spell(files: Listing, is_first: bool, is_last: bool) -> Result<Vec<u8>, String> {
        manifest::spell(&files, is_first, is_last)
    }

    fn parse(text: Vec<u8>) -> Result<Listing, String> {
        manifest::parse(&text)
    }
}
