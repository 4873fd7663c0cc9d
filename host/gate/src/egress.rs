//! Which hosts a sandbox may reach.

use std::net::{IpAddr, Ipv4Addr};

use run_agent_base::error::{Error, Result};

const PRESETS: [(&str, &[&str]); 7] = [
    ("npm", &["registry.npmjs.org", "registry.yarnpkg.com"]),
    ("pypi", &["pypi.org", "files.pythonhosted.org"]),
    ("crates", &["index.crates.io", "static.crates.io"]),
    ("go", &["proxy.golang.org", "sum.golang.org"]),
    (
        "maven",
        &[
            "repo.maven.apache.org",
            "repo1.maven.org",
            "plugins.gradle.org",
        ],
    ),
    ("rubygems", &["rubygems.org", "index.rubygems.org"]),
    (
        "github",
        &[
            "github.com",
            "api.github.com",
            "codeload.github.com",
            "*.githubusercontent.com",
        ],
    ),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ports {
    /// 80 and 443.
    Web,
    One(u16),
    Any,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// As `normalize` gives it, or `*.name`, or `*`.
    pub host: String,
    pub ports: Ports,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub allowed: Vec<Rule>,
    /// Hosts that are refused unless a more exact rule allows them.
    pub denied: Vec<String>,
}

/// Why a connection is refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    NotAllowed,
    /// The name is allowed, but leads to this address, which is not.
    Private(IpAddr),
}

/// Lower case and ASCII with no final dot, or an address in its one usual spelling.
pub fn normalize(host: &str) -> Option<String> {
    let parsed = host
        .parse::<std::net::Ipv6Addr>()
        .map(url::Host::Ipv6)
        .or_else(|_| url::Host::parse(host.trim_suffix('.')));
    match parsed.ok()? {
        url::Host::Domain(name) => (name.len() <= 253
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)))
        .then_some(name),
        url::Host::Ipv4(address) => Some(address.to_string()),
        url::Host::Ipv6(address) => Some(address.to_canonical().to_string()),
    }
}

/// `host:port`, as `--allow-host` takes it.
pub fn endpoint(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

pub fn is_loopback_name(host: &str) -> bool {
    normalize(host).is_some_and(|host| {
        host == "localhost"
            || host
                .parse()
                .is_ok_and(|address: IpAddr| address.is_loopback())
    })
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        let (host, ports) = match text
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains(':') || host.ends_with(']'))
        {
            None => (text, Ports::Web),
            Some((host, "*")) => (host, Ports::Any),
            Some((host, port)) => (
                host,
                Ports::One(port.parse().ok().filter(|port| *port != 0)?),
            ),
        };
        let host = match host.strip_prefix("*.") {
            _ if host == "*" => host.into(),
            Some(parent) => format!(
                "*.{}",
                normalize(parent).filter(|name| name.parse::<IpAddr>().is_err())?
            ),
            None => normalize(host)?,
        };
        Some(Self { host, ports })
    }

    fn has_port(&self, port: u16) -> bool {
        match self.ports {
            Ports::Web => port == 80 || port == 443,
            Ports::One(allowed) => port == allowed,
            Ports::Any => true,
        }
    }
}

/// How exactly a pattern matches a host, if it does.
fn exactness(pattern: &str, host: &str) -> Option<usize> {
    match pattern.strip_prefix('*') {
        Some(suffix) => host.ends_with(suffix).then_some(suffix.len()),
        None => (pattern == host).then_some(usize::MAX),
    }
}

impl Policy {
    pub fn parse(entries: &[String]) -> Result<Self> {
        let mut allowed = Vec::new();
        for entry in entries {
            let alone = [entry.as_str()];
            for text in PRESETS
                .iter()
                .find(|(name, _)| name == entry)
                .map_or(&alone[..], |(_, hosts)| hosts)
            {
                allowed.push(Rule::parse(text).ok_or_else(|| {
                    let presets = PRESETS.map(|(name, _)| name).join(", ");
                    Error::invalid(
                        "allow-host",
                        format!("`{entry}` is not HOST, HOST:PORT, *.HOST or one of {presets}"),
                    )
                })?);
            }
        }
        Ok(Self {
            allowed,
            denied: Vec::new(),
        })
    }

    /// Asked before the name is resolved, so that a refused name never reaches DNS.
    pub fn admit_name(&self, host: &str, port: u16) -> Result<(), Refusal> {
        let allowed = self
            .allowed
            .iter()
            .filter(|rule| rule.has_port(port))
            .filter_map(|rule| exactness(&rule.host, host))
            .max();
        let denied = self
            .denied
            .iter()
            .filter_map(|pattern| exactness(pattern, host))
            .max();
        if allowed > denied {
            Ok(())
        } else {
            Err(Refusal::NotAllowed)
        }
    }

    /// The addresses of an allowed name that may be used.
    pub fn admit_addresses(&self, addresses: &[IpAddr], port: u16) -> Result<Vec<IpAddr>, Refusal> {
        let literally = |address: IpAddr| {
            self.allowed
                .iter()
                .any(|rule| rule.has_port(port) && rule.host == address.to_string())
        };
        let (usable, private): (Vec<IpAddr>, Vec<IpAddr>) = addresses
            .iter()
            .map(IpAddr::to_canonical)
            .partition(|&address| is_public(address) || literally(address));
        match private.iter().min() {
            Some(&address) if usable.is_empty() => Err(Refusal::Private(address)),
            _ => Ok(usable),
        }
    }

    pub fn allows_loopback(&self) -> bool {
        self.allowed.iter().any(|rule| is_loopback_name(&rule.host))
    }

    /// The names for the sandbox's own loopback: all those that no rule gives to the host's.
    pub fn own_loopback_names(&self) -> Vec<&'static str> {
        ["localhost", "127.0.0.1", "::1"]
            .into_iter()
            .filter(|name| !self.allowed.iter().any(|rule| rule.host == *name))
            .collect()
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => {
            let reserved = matches!(
                address.octets(),
                [0, ..]
                    | [100, 64..=127, ..]
                    | [192, 0, 0, _]
                    | [198, 18 | 19, ..]
                    | [224..=255, ..]
                    | [168, 63, 129, 16]
            );
            !(reserved || address.is_private() || address.is_loopback() || address.is_link_local())
        }
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 carry an IPv4 address.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2001, 0, ..] => false,
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(entries: &[&str]) -> Policy {
        Policy::parse(
            &entries
                .iter()
                .map(|entry| entry.to_string())
                .collect::<Vec<_>>(),
        )
        .unwrap()
    }

    #[test]
    fn names_wildcards_and_ports() {
        let policy = policy(&[
            "Example.com.",
            "*.cdn.test",
            "db.test:5432",
            "any.test:*",
            "[::1]:80",
            "github",
        ]);
        for (host, port, allowed) in [
            ("example.com", 443, true),
            ("example.com", 22, false),
            ("www.example.com", 443, false),
            ("a.b.cdn.test", 80, true),
            ("cdn.test", 80, false),
            ("evilcdn.test", 80, false),
            ("db.test", 5432, true),
            ("db.test", 443, false),
            ("any.test", 9, true),
            ("::1", 80, true),
            ("raw.githubusercontent.com", 443, true),
        ] {
            assert_eq!(
                policy.admit_name(host, port).is_ok(),
                allowed,
                "{host}:{port}"
            );
        }
        assert_eq!(
            Policy::default().admit_name("example.com", 443),
            Err(Refusal::NotAllowed)
        );
    }

    #[test]
    fn entries_that_are_not_hosts_are_refused() {
        for entry in [
            "",
            "https://example.com",
            "example.com/path",
            "a b",
            "example.com:0",
            "example.com:http",
            "a.*.com",
            "*.0.0.1",
        ] {
            assert!(Policy::parse(&[entry.into()]).is_err(), "{entry}");
        }
    }

    #[test]
    fn a_private_address_needs_its_own_rule_in_any_spelling() {
        let private = [
            "127.0.0.1",
            "0.0.0.0",
            "10.1.2.3",
            "172.16.0.1",
            "192.168.1.1",
            "169.254.169.254",
            "100.100.100.200",
            "::1",
            "::",
            "fe80::1",
            "fd00:ec2::254",
            "::ffff:10.0.0.1",
            "64:ff9b::a00:1",
            "2002:7f00:1::",
            "2130706433",
            "0x7f.1",
        ];
        for spelling in private {
            let address: IpAddr = normalize(spelling).unwrap().parse().unwrap();
            assert_eq!(
                policy(&["*", "name.test"]).admit_addresses(&[address], 443),
                Err(Refusal::Private(address)),
                "{spelling}"
            );
            assert_eq!(
                policy(&[&endpoint(&address.to_string(), 443)]).admit_addresses(&[address], 443),
                Ok(vec![address])
            );
            assert!(
                policy(&[&endpoint(&address.to_string(), 80)])
                    .admit_addresses(&[address], 443)
                    .is_err()
            );
        }
    }

    #[test]
    fn of_a_mixed_answer_only_the_public_addresses_are_used() {
        let [private, public]: [IpAddr; 2] =
            ["10.0.0.1", "203.0.113.7"].map(|text| text.parse().unwrap());
        assert_eq!(
            policy(&["name.test"]).admit_addresses(&[private, public], 443),
            Ok(vec![public])
        );
    }
}
