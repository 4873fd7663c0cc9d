"""Workers against a real Temporal server, driven from Python."""

import asyncio
import json
import os
import signal
import socket
import time
import urllib.request

import pytest
from support.world import SPRITES_TOKEN, TOOLS
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import CancelledError

SECRET = "a-secret-of-the-worker"
FINGERPRINT = "cd /work && find project output prompt -name .git -prune -o -type f -print | sort | xargs sha256sum"


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


class Cluster:
    def __init__(self, world):
        self.world, self.workers = world, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        temporal = TOOLS / "conda/bin/temporal"
        world.spawn([temporal, "server", "start-dev", "--headless", "--port", str(port), "--log-level", "never"])
        describe = [temporal, "operator", "namespace", "describe", "-n", "default", "--address", self.address]
        wait_for(lambda: world.call(describe, expect=None).returncode == 0)

    def home(self, index):
        return {"RUN_AGENT_HOME": str(self.world.root / f"worker-{index}")}

    def add_workers(self, count, *args):
        for index in range(count):
            env = {**self.home(index), "TOKEN": SECRET}
            self.workers.append(self.world.start("worker", "--address", self.address, "--env", "TOKEN", *args, env=env))
            assert b"Working on" in self.workers[-1].stderr.readline()

    def saga(self, agents, sprite=None, meanwhile=None, **settings):
        """The saga's result or its failure's cause, and its history's payloads."""
        workspace = {"workspace": {"spriteName": sprite}} if sprite else {}
        steps = [{"request": {"agent": agent, "task": {"prompt": "p"}, **workspace}} for agent in agents]

        async def run():
            client = await Client.connect(self.address)
            saga = {"steps": steps, "heartbeatSeconds": 4, **settings}
            handle = await client.start_workflow("saga", saga, id=f"saga-{time.time()}", task_queue="run-agent")
            if meanwhile and await asyncio.to_thread(meanwhile) == "cancel":
                await handle.cancel()
            try:
                outcome = await asyncio.wait_for(handle.result(), 150)
            except WorkflowFailureError as error:
                outcome = error.cause
            return outcome, b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)

        return asyncio.run(run())


@pytest.fixture
def cluster(world):
    return Cluster(world)


@pytest.fixture
def fly(cluster):
    """Two workers, and a sprite on the emulator. Gives a reader of the sprite's state."""
    world = cluster.world
    url = world.emulator()
    world.cli("sprite", "create", "shared", "--backend", "fly")
    world.turn("echo earlier > /work/output", "--sprite", "shared", "--backend", "fly")
    cluster.add_workers(2, "--backend", "fly")

    def get(route):
        request = urllib.request.Request(f"{url}/v1/sprites/shared/{route}")
        request.add_header("Authorization", f"Bearer {SPRITES_TOKEN}")
        try:
            return urllib.request.urlopen(request).read().decode()
        except OSError:
            return None

    def state():
        return world.cli("sprite", "exec", "shared", "--backend", "fly", "--", "sh", "-c", FINGERPRINT).stdout

    return lambda route=None: get(route) if route else (state(), get("policy/network"))


def test_a_failing_third_step_restores_the_sprite(cluster, fly):
    before = fly()
    steps = ["echo 1 > project/one", "rm project/README.md; echo 2 > output", "echo 3 > project/three; exit 1"]
    failure, _ = cluster.saga(steps, "shared")
    assert (failure.type, "step 3" in failure.message) == ("RolledBack", True)
    assert [turn["turn"]["status"] for turn in failure.details[0]["turns"]] == ["completed", "completed", "failed"]
    assert fly() == before


def test_another_worker_takes_over_on_a_clean_sprite(cluster, fly):
    before = fly()

    def kill_the_busy_worker():
        wait_for(lambda: fly("fs/read?path=/work/project/marks"))
        for index, worker in enumerate(cluster.workers):
            held = (cluster.world.root / f"worker-{index}/locks").iterdir()
            if list(held):
                return os.kill(worker.pid, signal.SIGKILL)
        raise AssertionError("no worker is busy")

    second = "echo x >> project/marks; sleep 4; test $(wc -l < project/marks) = 1"
    failure, _ = cluster.saga(["echo 1 > project/one", second, "exit 1"], "shared", kill_the_busy_worker)
    assert [turn["turn"]["status"] for turn in failure.details[0]["turns"]] == ["completed", "completed", "failed"]
    assert (failure.type, fly()) == ("RolledBack", before)
    assert sorted(worker.poll() is None for worker in cluster.workers) == [False, True]


def test_cancelling_stops_the_turn_and_rolls_back(cluster, fly):
    before = fly()

    def cancel():
        return wait_for(lambda: fly("fs/read?path=/work/project/two")) and "cancel"

    failure, _ = cluster.saga(["echo 1 > project/one", "echo 2 > project/two; sleep 120"], "shared", cancel)
    assert isinstance(failure, CancelledError)
    assert fly() == before


def test_a_failed_rollback_is_surfaced(cluster, fly):
    def destroy_the_sprite():
        wait_for(lambda: fly("fs/read?path=/work/project/two"))
        cluster.world.cli("sprite", "destroy", "shared", "--backend", "fly")

    steps = ["echo 1 > project/one", "echo 2 > project/two; sleep 120"]
    failure, _ = cluster.saga(steps, "shared", destroy_the_sprite, attempts=1)
    assert failure.type == "RollbackFailed"
    assert "does not exist" in failure.details[0]["failedRollbacks"][-1]


def test_a_local_turn_is_rolled_back_on_its_own_machine(cluster):
    world = cluster.world
    world.cli("sprite", "create", "mine", env=cluster.home(1))
    cluster.add_workers(2)
    failure, _ = cluster.saga(["echo 1 > one", "echo 2 > two", "exit 1"], "mine", attempts=12)
    assert failure.type == "RolledBack"
    assert len({turn["taskQueue"] for turn in failure.details[0]["turns"]} - {None, "run-agent"}) == 1
    assert world.cli("sprite", "exec", "mine", "--", "ls", env=cluster.home(1)).stdout == "README.md\n"


def test_secrets_and_patches_stay_out_of_the_history(cluster):
    cluster.add_workers(1, "--dir", ".")
    result, history = cluster.saga(['echo "$TOKEN"; test -n "$TOKEN" && seq 100000 > numbers'])
    (turn,) = result["turns"]
    assert "+99999" in cluster.world.cli("diff", turn["id"], env=cluster.home(0)).stdout
    assert turn["id"].encode() in history
    assert SECRET.encode() not in history and b"+99999" not in history and "diff" not in json.dumps(turn["artifacts"])


@pytest.mark.parametrize(("steps", "files"), [(1, 200), (12, 20)], ids=["one large result", "many together"])
def test_results_past_temporals_limit_go_by_reference_and_can_be_rolled_back(cluster, steps, files):
    world = cluster.world
    world.cli("sprite", "create", "shared", env=cluster.home(0))
    cluster.add_workers(1)
    # Each byte of these paths takes several in JSON.
    deep = 'folder=$(printf "\\1%.0s" $(seq 250)); folder=$(printf "$folder/%.0s" $(seq 8)); mkdir -p "$folder"'
    agents = [f'{deep}; for n in $(seq {files}); do echo >"$folder/{step}-$n"; done' for step in range(steps)]
    failure, _ = cluster.saga([*agents, "exit 1"], "shared")
    first = failure.details[0]["turns"][0]
    assert (failure.type, first["byReference"], first["turn"]["status"]) == ("RolledBack", True, "completed")
    whole = world.cli("show", first["id"], "--json", env=cluster.home(0)).stdout
    assert len(json.loads(whole)["changes"]["files"]) == files and steps * len(whole) > 2 << 20
    assert world.cli("sprite", "exec", "shared", "--", "ls", env=cluster.home(0)).stdout == "README.md\n"
