"""The ways in which systemd may have started run-agent, and a project in which to run it in one of them."""

import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

USER = "tester"
HOME = Path("/home") / USER
BINARY = "/opt/run-agent"
AS_USER = {"user": USER, "group": USER, "extra_groups": [], "env": {"HOME": str(HOME), "PATH": "/usr/bin:/bin"}}

# Commands share one login, since each new one takes seconds under emulation.
SSH = [
    "ssh",
    "-oBatchMode=yes",
    "-oStrictHostKeyChecking=accept-new",
    "-oLogLevel=ERROR",
    "-oControlMaster=auto",
    "-oControlPath=/run/login.socket",
    "-oControlPersist=yes",
    f"{USER}@127.0.0.1",
]
SERVICE = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", f"--property=User={USER}"]
USER_SCOPE = ["systemd-run", "--quiet", "--user", "--scope", "--collect"]
DELEGATE = "--property=Delegate=yes"


@dataclass(frozen=True)
class Setting:
    name: str
    launcher: list[str]
    cgroup_pattern: str
    delegated: bool


SETTINGS = [
    Setting("login", SSH, r"/user\.slice/user-1000\.slice/session-\w+\.scope", delegated=False),
    Setting("service", SERVICE, r"/system\.slice/run-\w+\.service", delegated=False),
    Setting("delegated-service", [*SERVICE, DELEGATE], r"/system\.slice/run-\w+\.service", delegated=True),
    Setting("delegated-scope", [*SSH, *USER_SCOPE, DELEGATE], r".*/user@1000\.service/.*\.scope", delegated=True),
]


def as_user(script, cwd=HOME):
    subprocess.run(["sh", "-ec", script], cwd=cwd, check=True, **AS_USER)


def prepare_user():
    """Gives git an identity, and lets root log in as the user with a key that lasts for this boot."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519"], check=True)
    key = Path("/root/.ssh/id_ed25519.pub").read_text()
    as_user(f"mkdir -m 700 .ssh; printf %s {shlex.quote(key)} >.ssh/authorized_keys")
    as_user("git config --global user.name test; git config --global user.email test@example.invalid")


class World:
    """A git project and a store. Outside a plain login, each command is the only process of a new unit."""

    def __init__(self, setting, name):
        self.setting = setting
        self.root = HOME / setting.name / name
        self.new_project("project")

    def new_project(self, path):
        self.project = self.root / path
        as_user(f"mkdir -p {self.project}")
        self.shell("git init -q -b main; echo hello >README.md; echo node_modules >.gitignore")
        self.shell("git add -A; git commit -q -m test")

    def shell(self, script):
        as_user(script, self.project)

    def start(self, *argv):
        # The command goes in a file, since ssh and systemd would each expand its words in their own way.
        script = self.root / "command"
        script.write_text(
            f"cd {self.project}\n"
            f"cat /proc/self/cgroup >{self.root}/cgroup\n"
            f"export RUN_AGENT_HOME={self.root}/store\n"
            f"exec {shlex.join(argv)}\n"
        )
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*self.setting.launcher, "/bin/sh", "-e", script], text=True, **pipes)

    def finish(self, process, expect=0):
        try:
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
        assert process.returncode == expect, f"exit {process.returncode}, not {expect}: {stderr}"
        return stdout

    def unit_cgroup(self):
        """The cgroup in which the last command started, before it could move itself."""
        return (self.root / "cgroup").read_text().strip().removeprefix("0::")

    def cli(self, *args, expect=0):
        return self.finish(self.start(BINARY, *args), expect)

    def turn(self, agent, *args, expect=0):
        return json.loads(self.cli("run", "--json", agent, *args, expect=expect))

    def printed(self, script, *args):
        """What a script prints in a turn that completes. It comes back as a new file in the patch."""
        turn = self.turn(f"exec >printed; set -e; {script}", *args)
        lines = turn["artifacts"]["diff"].splitlines()
        return [line[1:] for line in lines if line.startswith("+") and not line.startswith("+++")]

    def sandbox_annotations(self, turn):
        statement = json.loads(self.cli("show", turn["id"], "--statement"))
        byproducts = statement["predicate"]["runDetails"]["byproducts"]
        return {byproduct["name"]: byproduct.get("annotations") for byproduct in byproducts}["sandbox"]
