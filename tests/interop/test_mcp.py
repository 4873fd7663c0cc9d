"""The Artifact tool, as the official MCP client sees it."""

import json
import sys

from support.agents import output_of
from support.world import TOOLS

AGENT = """
import asyncio, json, os
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

async def main():
    server = StdioServerParameters(command="sh", args=["-c", os.environ["RUN_AGENT_ARTIFACT_TOOL"]])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        results = [await session.list_tools()]
        for arguments in [{"action": "publish", "path": "README.md"}, {"action": "read"}, {"action": "publish"}]:
            results.append(await session.call_tool("Artifact", {"name": "readme", **arguments}))
    with open("/work/output", "w") as output:
        json.dump([result.model_dump(mode="json", by_alias=True) for result in results], output)

asyncio.run(main())
"""


def test_the_official_client_lists_exactly_one_tool_and_calls_it(world):
    (world.root / "host.json").write_text(json.dumps({"storageDir": str(world.root / "artifacts")}))
    env = {"PATH": f"{TOOLS}/venv/bin:{sys.base_prefix}/bin:{world.env['PATH']}"}
    turn = world.turn("python3 -", AGENT, "--artifact-host", world.root / "host.json", env=env)
    listed, *results = json.loads(output_of(world, turn))
    assert [tool["name"] for tool in listed["tools"]] == ["Artifact"]
    assert [result["isError"] for result in results] == [False, False, True]
    assert json.loads(results[1]["content"][0]["text"])["content"] == "hello\n"
