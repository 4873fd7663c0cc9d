"""A user with a home, a store and a git project, all in one temporary folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / "target/tools"
BINARY = Path(os.environ.get("RUN_AGENT_BIN", REPOSITORY / "target/debug/run-agent"))
NODE = Path(shutil.which("node") or sys.exit("The tests need Node 26 on PATH"))
NOBODY = 65534
SPRITES_TOKEN = "dummy/sprites-token"


def temporary_root():
    """Its name always looks like a token, so that no test depends on whether a random name happens to."""
    return Path(tempfile.mkdtemp(prefix="run-agent-", suffix="-a1B2c3D4")).resolve()


class World:
    """Commands get `env` and nothing of the machine's environment. With `uid`, they run as that user."""

    def __init__(self, root, uid=None):
        self.root, self.uid, self.binary = root, uid, BINARY
        self.home, self.store, self.project = root / "home", root / "store", root / "project"
        self.started = []
        self.home.mkdir()
        self.project.mkdir()
        if uid is not None:
            self.binary = Path(shutil.copy(BINARY, root))
        self.env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "RUN_AGENT_HOME": str(self.store),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        (self.home / ".gitconfig").write_text(
            "[user]\nname = test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
        )
        self.give(root)
        self.git("init", "-q")
        self.commit({"README.md": "hello\n"})

    def give(self, path):
        """Makes a path, and all below it, the user's."""
        if self.uid is not None:
            subprocess.run(["chown", "-hR", f"{self.uid}:{self.uid}", path], check=True)

    def spawn(self, argv, cwd=None, env=None, **options):
        """Starts any program, which is killed when the test ends."""
        user = {} if self.uid is None else {"user": self.uid, "group": self.uid, "extra_groups": []}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [os.fspath(word) for word in argv],
            cwd=cwd or self.project,
            env={**self.env, **(env or {})},
            start_new_session=True,
            **{**user, **pipes, **options},
        )
        self.started.append(process)
        return process

    def call(self, argv, expect=0, input=None, text=True, timeout=180, **options):
        """Runs any program to its end. `expect=None` takes any exit code."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.spawn(argv, **options)
        output = process.communicate(input.encode() if isinstance(input, str) else input, timeout)
        stdout, stderr = (
            stream.decode(errors="replace") if text and stream is not None else stream for stream in output
        )
        assert expect in (None, process.returncode), f"{argv} exited {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def cli(self, *args, **options):
        return self.call([self.binary, *args], **options)

    def start(self, *args, **options):
        return self.spawn([self.binary, *args], **options)

    def turn(self, agent, *args, **options):
        """`run --json`, parsed."""
        return json.loads(self.cli("run", "--json", agent, *args, **options).stdout)

    def statement(self, turn):
        return json.loads(self.cli("show", turn["id"], "--statement").stdout)

    def observed(self, turn, name):
        """One of the statement's byproducts."""
        byproducts = self.statement(turn)["predicate"]["runDetails"]["byproducts"]
        return next(byproduct["annotations"] for byproduct in byproducts if byproduct["name"] == name)

    def git(self, *args, **options):
        return self.call(["git", *args], **options).stdout

    def write(self, files, folder=None):
        """Writes text or bytes, by path, in the project."""
        folder = folder or self.project
        for name, contents in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        self.give(folder)

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "test")

    def model(self, script, key="dummy-real-key-0123456789"):
        """Starts the scripted model, and points all three providers at it. Returns its log's reader."""
        name = self.root / f"model-{len(self.started)}"
        name.with_suffix(".json").write_text(json.dumps(script))
        mock, log = Path(__file__).with_name("mock_model.py"), name.with_suffix(".jsonl")
        argv = [sys.executable, mock, "--port", "0", "--log", log, "--script", f"@{name}.json"]
        url = f"http://127.0.0.1:{int(self.spawn(argv, user=None, group=None, extra_groups=None).stdout.readline())}"
        self.env.update(ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=f"{url}/v1", GOOGLE_GEMINI_BASE_URL=url)
        self.env.update(ANTHROPIC_API_KEY=key, OPENAI_API_KEY=key, GEMINI_API_KEY=key)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    def emulator(self, *args):
        """Starts `emulate`, with a store of its own, and points the fly backend at it. Returns its URL."""
        self.env["SPRITES_API_TOKEN"] = SPRITES_TOKEN
        home = {"RUN_AGENT_HOME": str(self.root / "emulator")}
        url = self.start("emulate", "--listen", "127.0.0.1:0", *args, env=home).stdout.readline().decode().strip()
        assert url.startswith("http://"), "the emulator did not start"
        self.env["SPRITES_BASE_URL"] = url
        return url

    def stop(self):
        """Ends every program that was started."""
        for process in self.started:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                with suppress(OSError):
                    stream.close()
        self.started.clear()

    def close(self):
        self.stop()
        subprocess.run(["chmod", "-R", "u+rwX", self.root], check=False, capture_output=True)
        subprocess.run(["rm", "-rf", self.root], check=True)
