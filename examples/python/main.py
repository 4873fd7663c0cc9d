"""Runs a turn and rolls it back, then checks a receipt: python main.py [RECEIPT PUBLIC_KEY]"""

import hashlib
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from component import Refusal, load, record
from fly import Fly
from sprites import SpritesClient
from wasmtime.component import Variant

fly = Fly(SpritesClient(os.environ["SPRITES_API_TOKEN"], base_url=os.environ["SPRITES_BASE_URL"]))
call = load(fly)


def ok(result: Any) -> Any:
    """For the exports whose error is their only variant."""
    if isinstance(result, Variant):
        sys.exit(f"{result.tag}: {json.dumps(result.payload, default=vars)}")
    return result


def output(sprite: str) -> str:
    try:
        return fly.read_file(sprite, "/work/output", "parse").decode()
    except Refusal as refusal:
        return str(refusal)


def run_and_roll_back(sprite: str) -> None:
    unset = dict.fromkeys(["base_image", "checkpoint_comment", "source_ref", "model"])
    request = record(agent="tr a-z A-Z | tee /work/output", prompt="hello", images=[], sprite_name=sprite, **unset)
    settings = call("turns.default-settings", "example", "urn:example:python")
    settings.lossy = True
    result = ok(call("turns.run", request, settings)).result
    print("result:", call("records.result-json", result))
    print("after the turn:", output(sprite))
    ok(call("turns.rollback", record(saved=result, sprite_name=sprite, checkpoint_comment=None)))
    print("after the rollback:", output(sprite))


def check(folder: str, key: str) -> None:
    found = {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }
    statement = call("envelopes.open", found.pop("turn.sigstore.json"), [Path(key).read_text()])
    if isinstance(statement, str):
        sys.exit(f"turn.sigstore.json: {statement}")
    transcript = found.pop("transcript.json", None)
    files = [record(name=name, digest=f"sha256:{hashlib.sha256(data).hexdigest()}") for name, data in found.items()]
    policy = record(base_tree=None, required_check=None, allow_failed=False, allow_fake=False)
    verdict = call("receipts.check", record(statement=statement, transcript=transcript, files=files, tree=None), policy)
    print(f"receipt: {verdict.tag}")
    if verdict.tag != "passed":
        problems = verdict.payload if verdict.tag == "forged" else verdict.payload.problems
        sys.exit("\n".join(f"{problem.subject}: {problem.message}" for problem in problems))


if len(sys.argv) not in (1, 3):
    sys.exit("Give a receipt and the file of the public key to trust, or neither")
name = f"example-{uuid.uuid4()}"
fly.create(name, None)
try:
    run_and_roll_back(name)
finally:
    fly.destroy(name)
if sys.argv[1:]:
    check(*sys.argv[1:3])
