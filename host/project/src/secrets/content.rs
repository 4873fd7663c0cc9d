//! Secrets that can be told by their form, whatever file or variable they are in.
//!
//! A false alarm takes a file of the user's away from the agent, so each rule asks for the secret
//! itself, and not for a word about one. `leakguard` has the forms of most services' tokens. The
//! larger rule sets would have to be compiled each time that the program starts.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use leakguard::{Kind, Redactor};

/// Only this much of a file's start is searched.
pub const SEARCHED_BYTES: u64 = 1 << 20;

/// How more tokens start, each with the fewest characters that follow.
const TOKEN_STARTS: [(&str, usize); 12] = [
    ("AGE-SECRET-KEY-1", 58),
    ("dckr_pat_", 27),
    ("dop_v1_", 64),
    ("glpat-", 20),
    ("GOCSPX-", 28),
    ("hf_", 34),
    ("hvs.", 24),
    ("npm_", 36),
    ("pypi-AgE", 50),
    ("rubygems_", 48),
    ("SG.", 22),
    ("ya29.", 40),
];

/// Kinds of file that are secrets, each by words that are all in it.
const DOCUMENTS: [&[&str]; 7] = [
    &["\"terraform_version\":", "\"outputs\":"],
    &["PuTTY-User-Key-File-", "Private-Lines: "],
    &["\"authorized_user\"", "\"refresh_token\": \"1//"],
    &["[Interface]", "PrivateKey = ", "[Peer]"],
    &["https://hooks.slack.com/services/T", "/B0"],
    &["client-key-data: LS0t"],
    &["\"auths\":", "\"auth\":"],
];

static TOKENS: LazyLock<Redactor> = LazyLock::new(|| {
    Redactor::only(&[
        Kind::AwsAccessKey,
        Kind::AzureConnectionString,
        Kind::GitHubToken,
        Kind::GoogleApiKey,
        Kind::OpenAiKey,
        Kind::SlackToken,
        Kind::StripeKey,
    ])
});
static MORE_TOKENS: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::new(TOKEN_STARTS.map(|(start, _)| start))
        .expect("the patterns are far below the automaton's limits")
});
static LOGINS: LazyLock<Redactor> = LazyLock::new(|| Redactor::only(&[Kind::UrlCredentials]));

/// `start` is the file's first [`SEARCHED_BYTES`].
pub fn file_holds_secret(name: &[u8], start: &[u8]) -> bool {
    // As for git, a NUL means a binary file. Programs have their libraries' test keys in them.
    if start.contains(&0) {
        return false;
    }
    let text = String::from_utf8_lossy(start);
    holds_secret(&text)
        || (super::is_login_file(name) && super::settings::has_secret_setting(&text))
}

pub fn holds_secret(text: &str) -> bool {
    has_private_key(text)
        || has_token(text)
        || has_signed_jwt(text)
        || passwords_in_urls(text).next().is_some()
        || DOCUMENTS
            .iter()
            .any(|words| words.iter().all(|word| text.contains(word)))
}

/// A PEM, OpenSSH or PGP header, with a line of base64 soon after it.
fn has_private_key(text: &str) -> bool {
    const SHORTEST_LINE: usize = 48;
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    text.match_indices("PRIVATE KEY").any(|(start, _)| {
        let after = &text.as_bytes()[start..text.len().min(start + 400)];
        after[..after.len().min(24)].contains(&b'-')
            && after
                .split(|byte| !is_base64(byte))
                .any(|run| run.len() >= SHORTEST_LINE && looks_random(run))
    })
}

fn has_token(text: &str) -> bool {
    let is_real = |token: &str| {
        let is_public = ["pk_live_", "pk_test_"]
            .iter()
            .any(|start| token.starts_with(start));
        looks_random(token.as_bytes()) && !is_public && !token.contains("EXAMPLE")
    };
    TOKENS
        .find(text)
        .iter()
        .any(|found| is_real(found.text(text)))
        || MORE_TOKENS.find_iter(text).any(|found| {
            let fewest = TOKEN_STARTS[found.pattern()].1;
            let is_token_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
            let body = text.as_bytes()[found.end()..].get(..fewest);
            body.is_some_and(|body| body.iter().all(is_token_byte) && looks_random(body))
        })
}

/// A JSON Web Token is three words of base64 with dots between: a header, claims in JSON, and a
/// signature. `leakguard`'s search for one can take time that grows with the square of the text.
fn has_signed_jwt(text: &str) -> bool {
    const SHORTEST_SIGNATURE: usize = 43;
    /// How the claims start in the example that documentation everywhere copies.
    const EXAMPLE: &str = "eyJzdWIiOiIxMjM0NTY3ODkw";
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    text.match_indices(".eyJ").any(|(dot, _)| {
        let claims = &text[dot + 1..];
        let after = claims.trim_start_matches(is_base64).strip_prefix('.');
        let signature = after.and_then(|after| after.get(..SHORTEST_SIGNATURE));
        !claims.starts_with(EXAMPLE)
            && signature.is_some_and(|signature| {
                signature.chars().all(is_base64) && looks_random(signature.as_bytes())
            })
    })
}

/// Tells a token from a placeholder such as `sk-your-key-goes-here` or `ghp_xxxxxxxx`, and from a
/// name in code.
fn looks_random(token: &[u8]) -> bool {
    let distinct: std::collections::BTreeSet<&u8> = token.iter().collect();
    distinct.len() >= 10 && changes_of_class(token) * 8 >= token.len()
}

/// For a word with no known start, which must therefore look more random.
pub(super) fn is_random_word(word: &str) -> bool {
    word.len() >= 16
        && looks_random(word.as_bytes())
        && changes_of_class(word.as_bytes()) * 4 >= word.len()
}

fn changes_of_class(token: &[u8]) -> usize {
    token
        .windows(2)
        .filter(|pair| {
            class(pair[0])
                .zip(class(pair[1]))
                .is_some_and(|(a, b)| a != b)
        })
        .count()
}

fn class(byte: u8) -> Option<u8> {
    match byte {
        b'0'..=b'9' => Some(0),
        b'a'..=b'z' => Some(1),
        b'A'..=b'Z' => Some(2),
        _ => None,
    }
}

/// Those that could be real: not a template's, not a plain word, and not for this machine.
pub fn passwords_in_urls(text: &str) -> impl Iterator<Item = &str> {
    LOGINS.find(text).into_iter().filter_map(|found| {
        let (password, host) = (found.text(text).split_once(':')?.1, &text[found.end + 1..]);
        let is_template =
            password.contains(['$', '{', '<', '*', '"', '\'']) || password.starts_with('%');
        let is_word = password
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || b"-_".contains(&byte));
        let is_local = ["localhost", "127.0.0.1"]
            .iter()
            .any(|name| host.starts_with(name));
        (password.len() >= 8 && !is_template && !is_word && !is_local).then_some(password)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Made here, so that no scanner takes this file for a leak.
    fn random(length: usize) -> String {
        let mut generator = fastrand::Rng::with_seed(7);
        (0..length).map(|_| generator.alphanumeric()).collect()
    }

    #[test]
    fn keys_tokens_logins_and_state_are_found() {
        for text in [
            format!(
                "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n",
                random(64)
            ),
            format!(
                "{{\"key\": \"-----BEGIN RSA PRIVATE KEY-----\\n{}\\n\"}}",
                random(64)
            ),
            format!(
                "-----BEGIN PGP PRIVATE KEY BLOCK-----\r\nComment: a\r\n\r\n{}\r\n",
                random(64)
            ),
            format!("token: ghp_{}", random(36)),
            format!("key = 'sk-ant-api03-{}'", random(90)),
            format!("glpat-{}", random(20)),
            format!(
                "Authorization: Bearer eyJ{}.eyJ{}.{}",
                random(30),
                random(80),
                random(43)
            ),
            format!("url = https://me:{}@git.example.com/a.git", random(12)),
            "{\"terraform_version\": \"1.9.0\", \"outputs\": {}}".into(),
        ] {
            assert!(holds_secret(&text), "{text}");
        }
    }

    #[test]
    fn code_and_documents_about_secrets_are_not() {
        for text in [
            "HEADER = \"-----BEGIN PRIVATE KEY-----\"\nFOOTER = \"-----END PRIVATE KEY-----\"\n",
            "{\"private_key\": \"string\"}",
            "export OPENAI_API_KEY=sk-your-key-goes-here-and-not-in-git",
            "ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx AKIAIOSFODNN7EXAMPLE",
            &format!(
                "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0NTY3ODkwIn0.{}",
                random(43)
            ),
            "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.",
            "npm_config_update_notifier_is_turned_off_in_the_sandbox",
            "postgres://postgres:password@db/app redis://u:${PASSWORD}@db \
             postgres://u:Test1234@localhost/a",
        ] {
            assert!(!holds_secret(text), "{text}");
        }
    }

    #[test]
    fn a_tools_settings_file_is_a_secret_only_with_a_login_in_it() {
        assert!(file_holds_secret(
            b"gradle.properties",
            b"repositoryToken=abcdefgh\n"
        ));
        assert!(!file_holds_secret(
            b"gradle.properties",
            b"org.gradle.jvmargs=-Xmx2g\n"
        ));
        assert!(!file_holds_secret(b"form.js", b"password = field.value\n"));
    }
}
