//! The certificate authorities that the user trusts besides the system's, such as a company's.

use std::path::Path;

use run_agent_base::files;

use super::{Finder, logins};

const VARIABLES: [&str; 14] = [
    "AWS_CA_BUNDLE",
    "BUNDLE_SSL_CA_CERT",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

impl Finder<'_> {
    pub(super) fn certificates(&mut self) {
        for variable in VARIABLES {
            let Some(value) = self.wanted.environment.path(variable) else {
                continue;
            };
            for path in std::env::split_paths(&value) {
                self.show_certificates(&path);
            }
            self.set(variable, &value);
        }
    }

    /// `path` is a file, or a folder of them. A key beside a certificate stays out.
    pub(super) fn show_certificates(&mut self, path: &Path) {
        let is_in_view = |finder: &Self, path: &Path| {
            path.canonicalize()
                .is_ok_and(|resolved| finder.is_shown(&resolved))
        };
        if !path.is_absolute() || (self.is_shown(path) && is_in_view(self, path)) {
            return;
        }
        for file in if path.is_dir() {
            files::entries(path)
        } else {
            vec![path.into()]
        } {
            let text = logins::read_text(&file).unwrap_or_default();
            let bodies = text
                .split(BEGIN)
                .skip(1)
                .filter_map(|rest| rest.split_once(END));
            let certificates: String = bodies
                .map(|(body, _)| format!("{BEGIN}{body}{END}\n"))
                .collect();
            if !certificates.is_empty() {
                self.show_text(
                    &file,
                    certificates,
                    "the certificates in it, which you trust",
                );
            }
        }
    }
}
