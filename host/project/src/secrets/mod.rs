//! What a secret is.
//!
//! On the way into a sandbox, a secret is guessed at: a file by its name and its content, and a
//! variable by its name and its value. On the way out, only known values count, so that a key
//! which the agent made for a test can be applied.

mod content;

pub mod settings;

use std::sync::LazyLock;

pub use content::{SEARCHED_BYTES, file_holds_secret, holds_secret, passwords_in_urls};
use run_agent_base::id::Id;
use run_agent_store::tree::ignore::Rules;

const NAMES: &str = include_str!("names.txt");
/// Changes whenever the code of a rule does.
const RULES_VERSION: &str = "3";

/// The files in which tools keep logins, besides `.env` and its kin. They are hidden even deep in
/// installed software, where a name such as `*.pem` is mostly a certificate or a test's key.
const LOGIN_FILES: [&str; 12] = [
    ".condarc",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    "condarc",
    "credentials.toml",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
    "pip.conf",
];
/// More of them, under names that packages and projects also use for files with no login.
const LOGINS_OR_SETTINGS: [&str; 8] = [
    ".yarnrc",
    ".yarnrc.yml",
    "auth.json",
    "credentials",
    "credentials.json",
    "gradle.properties",
    "npmrc",
    "settings.xml",
];

/// A name that ends in one of these words, in any case, is that of a secret.
const SECRET_ENDINGS: [&str; 15] = [
    "authorization",
    "token",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "credential",
    "credentials",
    "cookie",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "signingkey",
    "keybase",
];
/// These are so only as a name's whole last word.
const SECRET_LAST_WORDS: [&str; 6] = ["auth", "pass", "pw", "pwd", "pat", "dsn"];
/// `CACHE_KEY=production` is a setting. A key that is this long is not.
const SHORTEST_KEY_BYTES: usize = 16;

static NAME_RULES: LazyLock<Rules> = LazyLock::new(|| {
    Rules::default()
        .with(b"", NAMES.into())
        .expect("the list is far below the limit on rules")
});

/// Judges the path's last name, and not the folders above it.
pub fn has_secret_name(path: &[u8], is_dir: bool) -> bool {
    NAME_RULES.ignores(
        &run_agent_base::files::split(path).1.to_ascii_lowercase(),
        is_dir,
    )
}

pub fn is_login_file(name: &[u8]) -> bool {
    LOGIN_FILES.iter().any(|known| known.as_bytes() == name)
        || is_also_packages_name(name)
        || (name.starts_with(b".env") && has_secret_name(name, false))
}

pub fn is_also_packages_name(name: &[u8]) -> bool {
    LOGINS_OR_SETTINGS
        .iter()
        .any(|known| known.as_bytes() == name)
}

/// For a cache of verdicts, which must not outlast the rules.
pub fn rules_digest() -> Id {
    Id::of(
        [
            RULES_VERSION,
            NAMES,
            &LOGIN_FILES.concat(),
            &LOGINS_OR_SETTINGS.concat(),
        ]
        .concat(),
    )
}

/// Whether a variable, or a key in a settings file, holds a secret.
pub fn is_secret_setting(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words: Vec<&str> = name
        .split(|c: char| !c.is_ascii_alphabetic())
        .filter(|word| !word.is_empty())
        .collect();
    let (joined, last) = (words.concat(), words.last().copied().unwrap_or_default());
    let is_so_named = SECRET_ENDINGS.iter().any(|ending| joined.ends_with(ending))
        || SECRET_LAST_WORDS.contains(&last)
        || (value.len() >= SHORTEST_KEY_BYTES
            && (last == "key"
                || words.iter().any(|word| SECRET_ENDINGS.contains(word))
                    && !value.contains("://")));
    // Such a variable often names the file that holds the secret.
    let is_path =
        value.starts_with("./") || (value.starts_with('/') && std::path::Path::new(value).exists());
    (is_so_named && !is_path) || holds_secret(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_count_in_any_case_and_with_their_copies() {
        for name in [
            "a/.env",
            ".ENV",
            ".env.prod",
            ".envrc.local",
            "x.tfstate.backup",
            "Server.PEM",
            "id_rsa",
        ] {
            assert!(has_secret_name(name.as_bytes(), false), "{name}");
        }
        for name in [
            ".env.example",
            ".env.local.sample",
            "id_rsa.pub",
            "environment.py",
            "keys.py",
            ".ssh",
        ] {
            assert!(!has_secret_name(name.as_bytes(), false), "{name}");
        }
        assert!(has_secret_name(b"deploy/.ssh", true));
    }

    #[test]
    fn a_variable_is_a_secret_by_its_name_or_its_value() {
        let long = "0123456789abcdef0123";
        for (name, value) in [
            ("API_TOKEN", "hunter2hunter2"),
            ("PGPASSWORD", "hunter2hunter2"),
            ("DB_PASS", "hunter2hunter2"),
            ("repositoryToken", "hunter2hunter2"),
            ("STRIPE_KEY", long),
            ("TOKEN_FOR_CI", long),
            (
                "DATABASE_URL",
                "postgres://app:s3cr3t-pw-99@db.internal/app",
            ),
        ] {
            assert!(is_secret_setting(name, value), "{name}");
        }
        for (name, value) in [
            ("MODE", "production"),
            ("CACHE_KEY", "production"),
            ("MAX_TOKENS", "100000000"),
            ("GIT_AUTHOR_NAME", "a rather long name"),
            ("BYPASS", "everything"),
            ("TOKEN_URL", "https://login.example/token"),
            ("GOOGLE_APPLICATION_CREDENTIALS", "./account.json"),
        ] {
            assert!(!is_secret_setting(name, value), "{name}");
        }
    }
}
