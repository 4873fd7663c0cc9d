"""Other people's verifiers accept our receipts, and ours accepts cosign's signature."""

import json

import pytest
import sigstore.dsse
import sigstore.errors
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from google.protobuf.json_format import MessageToDict, ParseDict
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey
from support.evidence import BUNDLE, Key, contents, export, payload, verify
from support.world import TOOLS

COSIGN = TOOLS / "conda/bin/cosign"
PASSWORD = {"COSIGN_PASSWORD": "dummy"}


@pytest.fixture
def receipt(world):
    """With every kind of evidence that a local turn has."""
    world.model([{"text": "Done."}])
    world.commit({".gitignore": "node_modules\n"})
    world.write({"node_modules/a.js": ""})
    world.cli("sprite", "create", "box")
    world.turn("true", "--sprite", "box")
    work = "echo h\u00e9llo >README.md; echo result >/work/output"
    world.turn(work, "prompt", "--sprite", "box", "--check", "true", "--provider", "anthropic", "--max-tokens", "9")
    (world.root / "own.pub").write_text(world.cli("key").stdout)
    return export(world)


@pytest.fixture
def cosign_on_path(world):
    (world.root / "bin").mkdir()
    (world.root / "bin/cosign").symlink_to(COSIGN)
    return {"env": {"PATH": f"{world.root}/bin:{world.env['PATH']}", **PASSWORD}}


def cosign_accepts(world, receipt, *subject, key="own.pub"):
    options = ["--key", key, "--bundle", receipt / BUNDLE, "--type", "slsaprovenance1", "--insecure-ignore-tlog"]
    done = world.call([COSIGN, "verify-blob-attestation", *options, *subject], cwd=world.root, expect=None)
    return done.returncode == 0


@pytest.mark.parametrize("name", ["transcript.json", "changes.patch", "output"])
def test_cosign_accepts_each_file_until_it_is_changed(world, receipt, name):
    assert cosign_accepts(world, receipt, receipt / name)
    (receipt / name).write_bytes((receipt / name).read_bytes() + b"\n")
    assert not cosign_accepts(world, receipt, receipt / name)


def test_cosign_refuses_another_key(world, receipt):
    assert cosign_accepts(world, receipt, receipt / "tree.json")
    assert not cosign_accepts(world, receipt, receipt / "tree.json", key=Key(world.root).public)


def test_sigstore_python_parses_the_statement(receipt):
    statement = payload(receipt)
    sigstore.dsse.Statement(statement)
    with pytest.raises(sigstore.errors.Error):
        sigstore.dsse.Statement(statement.replace(b'"sha256":', b'"gitTree":', 1))


def test_in_toto_parses_the_statement_and_every_field_of_the_predicate(receipt):
    statement = json.loads(payload(receipt))
    Statement.copy_from_pb(ParseDict(statement, statement_pb2.Statement())).validate()
    parsed = MessageToDict(ParseDict(statement["predicate"], Provenance()))
    assert parsed["buildDefinition"] == statement["predicate"]["buildDefinition"]
    for field in ("builder", "byproducts"):
        assert parsed["runDetails"][field] == statement["predicate"]["runDetails"][field]


def test_securesystemslib_checks_the_envelope(world, receipt):
    envelope = Envelope.from_dict(json.loads((receipt / BUNDLE).read_text())["dsseEnvelope"])
    (key_id,) = envelope.signatures
    key = SSlibKey.from_crypto(load_pem_public_key((world.root / "own.pub").read_bytes()), key_id)
    assert list(envelope.verify([key], 1)) == [key_id]
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([key], 1)


def test_a_bundle_that_cosign_signed_passes_verify(world, receipt, cosign_on_path):
    for command in (["generate-key-pair"], ["signing-config", "create", "--out", "offline.json"]):
        world.call([COSIGN, *command], cwd=world.root, env=PASSWORD)
    args = ["--key", world.root / "cosign.key", "--signing-config", world.root / "offline.json"]
    signed = export(world, "--cosign", "--", *args, name="signed", **cosign_on_path)
    assert payload(signed) == payload(receipt) and contents(signed).keys() == contents(receipt).keys()
    assert verify(world, signed, "--key", world.root / "cosign.pub", "--require-check", "true") == ("passed", set())
    assert verify(world, signed) == ("forged", {BUNDLE})
    assert cosign_accepts(world, signed, signed / "output", key="cosign.pub")


def test_export_leaves_nothing_when_cosign_fails_or_is_missing(world, cosign_on_path):
    world.turn("true")
    before = contents(world.project)
    for options in (cosign_on_path, {"env": {"PATH": str(world.root / "none")}}):
        done = world.cli("export", "receipt", "--cosign", "--", "--no-such-flag", expect=None, **options)
        assert done.returncode in (2, 3) and "cosign" in done.stderr
        assert contents(world.project) == before
