//! A runner takes keys and providers as values, and nothing from the process behind them.

use run_agent::receipt::{Verdict, VerifyOptions};
use run_agent::{Access, Environment, Error, Options, Provider, Request, Runner};

#[test]
fn a_provider_is_given_as_a_value() {
    let home = tempfile::tempdir().unwrap();
    let runner = Runner::open_with(home.path(), Environment::default()).unwrap();
    let (request, mut options) = (Request::new("true", ""), Options::default());
    options.provider = Some(Provider::Openai);
    assert!(matches!(
        runner.validate(&request, &options),
        Err(Error::MissingKey { .. })
    ));

    let runner = runner.with_provider(
        Provider::Openai,
        "a-dummy-key",
        Some("http://127.0.0.1:9/v1"),
    );
    let exposures = runner.preview(&request, &options).unwrap();
    assert!(
        exposures
            .iter()
            .any(|found| found.access == Access::Network && found.what == "http://127.0.0.1:9")
    );
}

#[test]
fn a_signing_key_is_given_as_a_value_and_the_result_is_typed() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let public = Runner::open_with(first.path(), Environment::default())
        .unwrap()
        .public_key()
        .unwrap();
    let pem = std::fs::read_to_string(first.path().join("signing-key.pem")).unwrap();
    let runner = Runner::open_with(second.path(), Environment::default())
        .unwrap()
        .with_signing_key(&pem)
        .unwrap();
    assert!(runner.clone().with_signing_key("").is_err());
    let turn = runner
        .run(
            &Request::new("echo hi >/work/output", ""),
            &Options::default(),
        )
        .unwrap();
    assert_eq!(runner.public_key().unwrap(), public);
    assert!(!second.path().join("signing-key.pem").exists());
    assert_eq!(
        runner
            .verify(&turn, &VerifyOptions::default())
            .unwrap()
            .verdict,
        Verdict::Passed
    );
    assert_eq!(
        runner.result(&turn).unwrap().files[0].digest,
        run_agent::Id::of("hi\n").digest()
    );
}

#[test]
fn a_blank_key_does_not_send_the_environments_key_to_the_given_address() {
    let home = tempfile::tempdir().unwrap();
    let environment = Environment::default().with("ANTHROPIC_AUTH_TOKEN", "a-dummy-token");
    let runner = Runner::open_with(home.path(), environment).unwrap();
    let runner = runner.with_provider(Provider::Anthropic, "", Some("http://127.0.0.1:9"));
    let mut options = Options::default();
    options.provider = Some(Provider::Anthropic);
    let validated = runner.validate(&Request::new("true", ""), &options);
    assert!(matches!(validated, Err(Error::MissingKey { .. })));
}
