"""Node's own `fetch`, which ignores proxy variables unless it is told not to."""

from support.agents import said
from support.world import NODE


def test_nodes_fetch_reaches_the_allowed_server_and_not_a_second(world, serve):
    allowed, other = serve(), serve()
    fetch = "fetch(process.argv[1]).then(reply => reply.text()).then(console.log, () => console.log('failed'))"
    command = f'for url in {allowed.url} {other.url}; do node -e "{fetch}" $url; done'
    env = {"PATH": f"{NODE.parent}:{world.env['PATH']}"}
    turn, output = said(world, command, "--allow-host", allowed.address, env=env)
    assert output.count("reached") == 1 and "Warning" not in output
    assert other.requests == []
    assert world.observed(turn, "egress") == {"allowed": [allowed.address], "refused": [other.address]}
