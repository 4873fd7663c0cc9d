"""Looking at what turns leave, and signing statements without the product."""

import base64
import hashlib
import json
import os
import shlex
import stat
import time

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

BUNDLE = "turn.sigstore.json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"


def sha256(data):
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def contents(folder):
    """Every path but the top `.git`, with its kind, executable bit and bytes. No link is followed."""
    found = {}
    for parent, folders, files in os.walk(folder):
        if parent == str(folder) and ".git" in folders:
            folders.remove(".git")
        for path in (os.path.join(parent, name) for name in folders + files):
            mode, name = os.lstat(path).st_mode, os.path.relpath(path, folder)
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    found[name] = ("program" if mode & 0o100 else "file", file.read())
            else:
                found[name] = ("link", os.readlink(path)) if stat.S_ISLNK(mode) else stat.filemode(mode)[0]
    return found


def holding(folder, text):
    """The paths below a folder whose name or contents have the text."""
    return [name for name, entry in contents(folder).items() if text in name or text in repr(entry)]


def notices(turn):
    return {notice["code"]: notice["message"] for notice in turn["notices"]}


def export(world, *args, name="receipt", **options):
    world.cli("export", world.root / name, *args, **options)
    return world.root / name


def verify(world, *args, **options):
    """The verdict, and the subjects of its problems. The exit code must agree with it."""
    done = world.cli("verify", "--json", *args, expect=None, **options)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (0 if result["verdict"] == "passed" else 1)
    return result["verdict"], {problem["subject"] for problem in result["problems"]}


def wait_for_line(process, line):
    """Waits until a running turn shows a line of its agent's output."""
    assert any(shown.decode().rstrip().endswith(f" {line}") for shown in process.stderr), f"it never printed {line}"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.0005)


def stand_in_claude(world, events, script="true"):
    """Puts a `claude` on PATH that runs a shell script and then prints the events."""
    lines = " ".join(shlex.quote(json.dumps(event)) for event in events)
    tools = world.root / "tools/bin"
    world.write({"claude": f"#!/bin/sh\ncat >/dev/null\n{script}\nprintf '%s\\n' {lines}\n"}, tools)
    (tools / "claude").chmod(0o755)
    world.env.update(PATH=f"{tools}:{world.env['PATH']}")
    world.model([{"text": "Done."}])


def answer(text, failed=False):
    return {"type": "result", "subtype": "success", "is_error": failed, "result": text}


class Key:
    """A new key pair, as PEM files in a folder."""

    def __init__(self, folder, name="ci", curve=ec.SECP256R1, form=serialization.PrivateFormat.PKCS8):
        self.key, pem = ec.generate_private_key(curve()), serialization.Encoding.PEM
        self.private, self.public = folder / f"{name}.pem", folder / f"{name}.pub"
        self.private.write_bytes(self.key.private_bytes(pem, form, serialization.NoEncryption()))
        self.public.write_bytes(
            self.key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        )

    def sign(self, receipt, payload, payload_type=PAYLOAD_TYPE):
        """Replaces a receipt's bundle by a valid one of any payload."""
        payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        signed = f"DSSEv1 {len(payload_type)} {payload_type} {len(payload)} ".encode() + payload
        signature = self.key.sign(signed, ec.ECDSA(hashes.SHA256()))
        bundle = {
            "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
            "verificationMaterial": {"publicKey": {}},
            "dsseEnvelope": {
                "payload": base64.b64encode(payload).decode(),
                "payloadType": payload_type,
                "signatures": [{"sig": base64.b64encode(signature).decode()}],
            },
        }
        (receipt / BUNDLE).write_text(json.dumps(bundle))


def payload(receipt):
    return base64.b64decode(json.loads((receipt / BUNDLE).read_text())["dsseEnvelope"]["payload"])
