use serde_json::{Value, json};

use super::*;

const CLAUDE: &[&str] = &[
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_USE_BEDROCK",
];

fn defined(name: &str, definition: Value) -> Result<Providers> {
    let mut providers = Providers::default();
    providers.define(name, serde_json::from_value(definition).unwrap())?;
    Ok(providers)
}

/// `variables` is `NAME=VALUE` pairs, with `;` between.
fn find(
    providers: &Providers,
    name: Option<&str>,
    api: Api,
    reads: &[&str],
    variables: &str,
) -> Result<Upstream> {
    let pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
    let wanted = Wanted {
        environment: &pairs.fold(Environment::default(), |all, (name, value)| {
            all.with(name, value)
        }),
        apis: &[api],
        reads: &reads.iter().map(|&name| name.into()).collect::<Vec<_>>(),
    };
    name.map_or_else(
        || providers.implied(&wanted),
        |name| providers.named(name, &wanted),
    )
}

fn sent(upstream: &Upstream) -> String {
    let key = upstream.key.as_ref().map(|key| key.current().unwrap());
    let headers = [
        upstream.credentials(key.as_deref()),
        upstream.headers.clone(),
    ]
    .concat();
    let lines: Vec<String> = headers
        .iter()
        .map(|(name, value)| format!("{name}: {value}"))
        .collect();
    lines.join("; ")
}

fn refusal(found: Result<impl Sized>) -> String {
    found.err().expect("it should be refused").to_string()
}

#[test]
fn of_several_keys_the_provider_gets_what_the_cli_would_send() {
    let two = "ANTHROPIC_API_KEY=a;ANTHROPIC_AUTH_TOKEN=b";
    let openai = "OPENAI_API_KEY=a;CODEX_API_KEY=b";
    for (api, reads, variables, expected) in [
        (
            Api::Anthropic,
            CLAUDE,
            two,
            "x-api-key: a; authorization: Bearer b",
        ),
        (Api::Anthropic, &CLAUDE[..1], two, "x-api-key: a"),
        (
            Api::Anthropic,
            CLAUDE,
            "CLAUDE_CODE_OAUTH_TOKEN=c;ANTHROPIC_AUTH_TOKEN=b",
            "authorization: Bearer b",
        ),
        (
            Api::Anthropic,
            CLAUDE,
            "ANTHROPIC_API_KEY=a;ANTHROPIC_CUSTOM_HEADERS=A: b: c\r\n\nD:e",
            "x-api-key: a; A: b: c; D: e",
        ),
        (
            Api::OpenAI,
            &["CODEX_API_KEY"],
            openai,
            "authorization: Bearer b",
        ),
        (
            Api::OpenAI,
            &["CODEX_API_KEY"],
            "OPENAI_API_KEY=a",
            "authorization: Bearer a",
        ),
        (Api::OpenAI, &[], openai, "authorization: Bearer a"),
        (
            Api::OpenAI,
            &[],
            "OPENAI_BASE_URL=http://localhost:1/v1",
            "",
        ),
        (
            Api::Google,
            &[],
            "GEMINI_API_KEY=a;GEMINI_CLI_CUSTOM_HEADERS=A:b,c, D:e",
            "x-goog-api-key: a; A: b,c; D: e",
        ),
    ] {
        let upstream = find(&Providers::default(), None, api, reads, variables).unwrap();
        assert_eq!(sent(&upstream), expected, "{variables}");
    }
}

#[test]
fn no_makers_key_goes_to_another_provider() {
    let keys = "OPENAI_API_KEY=a;ANTHROPIC_API_KEY=b;ANTHROPIC_CUSTOM_HEADERS=A: b";
    let own = defined(
        "own",
        json!({ "base-url": "http://h/v1", "api": ["openai", "anthropic"] }),
    )
    .unwrap();
    for name in ["own", "ollama"] {
        for api in [Api::OpenAI, Api::Anthropic] {
            assert_eq!(sent(&find(&own, Some(name), api, &[], keys).unwrap()), "");
        }
    }
    assert!(
        refusal(find(&own, Some("openrouter"), Api::OpenAI, &[], keys))
            .contains("OPENROUTER_API_KEY")
    );
}

#[test]
fn a_switch_counts_only_for_the_cli_that_reads_it() {
    let on = "ANTHROPIC_API_KEY=a;AWS_BEARER_TOKEN_BEDROCK=b;AWS_REGION=eu-west-1;CLAUDE_CODE_USE_BEDROCK=1";
    let host = |reads, variables: &str| {
        let upstream = find(
            &Providers::default(),
            None,
            Api::Anthropic,
            reads,
            variables,
        )
        .unwrap();
        upstream.base.host_str().unwrap().to_owned()
    };
    assert_eq!(host(CLAUDE, on), "bedrock-runtime.eu-west-1.amazonaws.com");
    assert_eq!(host(&[], on), "api.anthropic.com");
    assert_eq!(host(CLAUDE, &on.replace("=1", "=0")), "api.anthropic.com");
}

#[test]
fn one_base_url_serves_each_api_and_the_key_goes_where_it_is_told() {
    let definition = json!({
        "base-url": "https://h/team/v1/",
        "api": ["openai", "anthropic"],
        "key-variable": "KEY",
        "key-header": "Api-Key",
        "headers": { "X-Team": "a" },
    });
    let own = defined("own", definition).unwrap();
    for (api, path) in [
        (Api::OpenAI, "/v1/responses"),
        (Api::Anthropic, "/v1/messages"),
    ] {
        let upstream = find(&own, Some("own"), api, &[], "KEY=k").unwrap();
        assert_eq!(
            upstream.route(path, None).unwrap().url.as_str(),
            format!("https://h/team{path}")
        );
        assert_eq!(sent(&upstream), "api-key: k; X-Team: a");
    }
    assert!(
        refusal(find(&own, Some("own"), Api::Google, &[], "KEY=k")).contains("another provider")
    );
}

#[test]
fn only_inference_goes_to_bedrock_and_vertex_and_only_in_the_users_project() {
    let variables =
        "AWS_BEARER_TOKEN_BEDROCK=k;GOOGLE_CLOUD_PROJECT=ours;GOOGLE_CLOUD_LOCATION=us-east5";
    let url = |name, api, path| {
        let upstream = find(&Providers::default(), Some(name), api, &[], variables).unwrap();
        upstream
            .route(path, Some("key=own"))
            .map(|route| route.url.to_string())
    };
    let path = "/v1/projects/theirs/locations/x/publishers/x/models/m@1:streamRawPredict";
    assert_eq!(
        url("vertex", Api::Anthropic, path).unwrap(),
        "https://us-east5-aiplatform.googleapis.com/v1/projects/ours/locations/us-east5/publishers/anthropic/models/m@1:streamRawPredict"
    );
    assert_eq!(
        url(
            "bedrock",
            Api::Anthropic,
            "/model/us.m-v1%3A0/converse-stream"
        )
        .unwrap(),
        "https://bedrock-runtime.us-east-1.amazonaws.com/model/us.m-v1%3A0/converse-stream"
    );
    for (name, api, path) in [
        ("bedrock", Api::Anthropic, "/async-invoke"),
        ("bedrock", Api::Anthropic, "/model/../invoke"),
        ("bedrock", Api::Anthropic, "/model/%2e%2e/invoke"),
        (
            "bedrock",
            Api::Anthropic,
            "/model/a/../../guardrail/b/invoke",
        ),
        (
            "bedrock",
            Api::Anthropic,
            "/model/arn:aws:bedrock:r:1:prompt%2FP/converse",
        ),
        ("vertex", Api::Google, "/v1/models/m:predictLongRunning"),
        ("vertex", Api::Google, "/v1/models/../../x:generateContent"),
        ("vertex", Api::Anthropic, "/v1/models/m:generateContent"),
    ] {
        assert_eq!(url(name, api, path), None, "{path}");
    }
}

#[test]
fn what_cannot_be_used_is_refused_by_name_and_without_its_value() {
    let url = "http://h";
    for (definition, why) in [
        (json!({}), "base-url"),
        (json!({ "base-url": "hidden" }), "base-url"),
        (json!({ "base-url": url, "api": "hidden" }), "api"),
        (
            json!({ "base-url": url, "key-variable": "sk-hidden" }),
            "not the key",
        ),
        (
            json!({ "base-url": url, "key-variable": "A", "key-command": "hidden" }),
            "not both",
        ),
        (
            json!({ "base-url": url, "headers": { "A": "hidden\r\nB: c" } }),
            "header",
        ),
    ] {
        let message = refusal(defined("own", definition));
        assert!(
            message.contains(why) && !message.contains("hidden"),
            "{message}"
        );
    }
    let region = "AWS_BEARER_TOKEN_BEDROCK=k;AWS_REGION=elsewhere.example/";
    assert!(
        refusal(find(
            &Providers::default(),
            Some("bedrock"),
            Api::Anthropic,
            &[],
            region
        ))
        .contains("region")
    );
    assert!(
        refusal(find(
            &Providers::default(),
            Some("olama"),
            Api::OpenAI,
            &[],
            ""
        ))
        .contains("ollama")
    );
}
