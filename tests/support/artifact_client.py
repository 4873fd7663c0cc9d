"""The Artifact tool's client, for a scripted agent. It is sent as the start of the agent's Python program."""

import json
import os
import subprocess


class Client:
    def __init__(self):
        command, pipe = os.environ["RUN_AGENT_ARTIFACT_TOOL"], subprocess.PIPE
        self.server = subprocess.Popen(f"exec {command}", shell=True, stdin=pipe, stdout=pipe, text=True)
        client = {"name": "test", "version": "1"}
        self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.send(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}))

    def send(self, line):
        print(line, file=self.server.stdin, flush=True)

    def receive(self):
        return json.loads(self.server.stdout.readline())

    def ask(self, method, **params):
        self.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
        return self.receive()

    def call(self, **arguments):
        """The reply's JSON, or `{"refused": TEXT}`."""
        result = self.ask("tools/call", name="Artifact", arguments=arguments)["result"]
        text = result["content"][0]["text"]
        reply = json.loads(text) if text.startswith("{") else {"refused": text}
        assert result.get("isError", False) == ("refused" in reply or "error" in reply)
        return reply


def report(value):
    with open("/work/output", "w") as output:
        json.dump(value, output)
