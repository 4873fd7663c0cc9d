"""What a sandbox can reach. Every server is a mock on loopback, and `.test` names exist only at the mock proxy."""

import base64

import pytest
from support.agents import notices, said

CLIENTS = {
    "curl": "curl -fsS {url}/",
    "curl-tunnel": "curl -fsS --proxytunnel {url}/",
    "python": """python3 -c 'import urllib.request as r; print(r.urlopen("{url}/").read())'""",
    "git": "git ls-remote {url}/repository.git",
}


def refs(request):
    request.reply("ref: refs/heads/reached\n" if "HEAD" in request.path else f"{'1' * 40}\trefs/heads/reached\n")


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_nothing_is_reachable_by_default(world, serve, backend):
    server = serve()
    if backend == "fly":
        world.emulator()
    routes = ["", "--noproxy '*'", "--noproxy ''", "--noproxy '' --proxytunnel"]
    command = "; ".join(f"curl -fs -m 10 {route} {server.url} || echo failed" for route in routes)
    assert said(world, command, "--backend", backend)[1].split() == ["failed"] * len(routes)
    assert server.requests == []


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_the_allowed_server_and_not_a_second(world, serve, client):
    allowed, other = serve(refs), serve(refs)
    command = f"{CLIENTS[client].format(url=allowed.url)} && ! {CLIENTS[client].format(url=other.url)}"
    turn, output = said(world, command, "--allow-host", allowed.address)
    assert "reached" in output and other.requests == []
    assert world.observed(turn, "egress") == {"allowed": [allowed.address], "refused": [other.address]}
    assert world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]["limits"]["allowHosts"] == [
        allowed.address
    ]


@pytest.mark.parametrize(
    "request_, refused, flag",
    [
        ("http://docs.test/", "docs.test:80", "docs.test"),
        ("-i https://docs.test/", "docs.test:443", "docs.test"),
        ("http://DOCS.test.:8080/", "docs.test:8080", "docs.test:8080"),
    ],
)
def test_a_refusal_is_explained_to_the_agent_and_the_user_and_attested(world, request_, refused, flag):
    turn, output = said(world, f"curl -s {request_}; true")
    assert "not an allowed host" in output and f"--allow-host {flag}" in output
    assert f"--allow-host {flag}" in notices(turn)["egress.refused"]
    assert world.observed(turn, "egress") == {"allowed": [], "refused": [refused]}


def test_localhost_needs_its_address_allowed_literally(world, serve):
    server = serve()
    name = f"localhost:{server.server_port}"
    turn, output = said(world, f"curl -s http://{name}/", "--allow-host", name)
    assert "private address" in output and server.requests == []
    assert f"--allow-host {server.address}" in notices(turn)["egress.refused"]
    assert said(world, f"curl -s http://{name}/", "--allow-host", f"{name},{server.address}")[1] == "reached\n"


def test_allowing_everything_does_not_open_the_hosts_loopback(world, serve):
    server = serve()
    assert "private address" in said(world, f"curl -s --noproxy '' {server.url}", "--allow-host", "*:*")[1]
    assert server.requests == []


def test_a_redirect_does_not_lead_past_the_list(world, serve):
    other = serve()
    allowed = serve(lambda request: request.reply("", 302, {"location": other.url}))
    assert "refused" in said(world, f"curl -sL {allowed.url}", "--allow-host", allowed.address)[1]
    assert other.requests == []


def test_a_large_body_passes_whole_in_both_directions(world, serve):
    server = serve(lambda request: request.reply(request.body))
    command = f"head -c 5000000 /dev/urandom > /tmp/f; curl -s -H Expect: --data-binary @/tmp/f {server.url} | cmp - /tmp/f && echo same"
    assert said(world, command, "--allow-host", server.address)[1] == "same\n"


def test_the_users_upstream_proxy_carries_allowed_hosts_and_its_password_stays_out(world, serve):
    def respond(request):
        if request.command == "CONNECT":
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while request.rfile.readline().strip():
                pass
        request.reply(f"via {request.command}\n")

    proxy = serve(respond)
    world.env.update(dict.fromkeys(["http_proxy", "https_proxy"], f"http://user:dummy-password@{proxy.address}"))
    refused = ["cdn.test", "evilcdn.test", "a.cdn.test:81"]
    command = f"curl -s http://a.cdn.test/x; curl -sp http://b.cdn.test/; curl -s {' '.join(refused)}; env"
    turn, output = said(world, command, "--allow-host", "*.cdn.test")
    assert output.startswith("via GET\nvia CONNECT\n") and "dummy-password" not in output
    assert [request.path for request in proxy.requests] == ["http://a.cdn.test/x", "b.cdn.test:80"]
    login = "Basic " + base64.b64encode(b"user:dummy-password").decode()
    assert all(request.headers["proxy-authorization"] == login for request in proxy.requests)
    assert len(world.observed(turn, "egress")["refused"]) == len(refused)


def test_the_gateway_goes_through_the_users_proxy(world, serve):
    proxy = serve()
    world.env.update(http_proxy=proxy.url, ANTHROPIC_BASE_URL="http://model.test", ANTHROPIC_API_KEY="dummy-real-key")
    assert said(world, "curl -s -d {} $ANTHROPIC_BASE_URL/v1/messages", "--provider", "anthropic")[1] == "reached\n"
    assert [request.path for request in proxy.requests] == ["http://model.test/v1/messages"]


@pytest.mark.parametrize("allowed", [None, "docs.test", "mock"])
@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
def test_the_sandboxs_own_servers_are_reachable(world, serve, name, allowed):
    options = ["--allow-host", serve().address if allowed == "mock" else allowed] if allowed else []
    wait = "curl -s --noproxy '*' --retry 20 --retry-delay 1 --retry-connrefused -o /dev/null http://127.0.0.1:8123"
    command = f"python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 & {wait}; curl -s http://{name}:8123/README.md"
    turn, output = said(world, command, *options)
    assert (output, turn["notices"]) == ("hello\n", [])


@pytest.mark.parametrize("entry", ["https://docs.test", "docs.test/path", "docs.test:0", "a.*.test", ""])
def test_an_entry_that_is_no_host_is_refused(world, entry):
    assert "allow-host" in world.cli("run", "true", "--allow-host", entry, expect=2).stderr


def test_login_files_never_enter_even_with_every_preset(each_user):
    secret = "dummy-login-0123456789"
    files = [".npmrc", ".pypirc", ".netrc", ".git-credentials", ".config/pip/pip.conf", ".config/gh/hosts.yml"]
    files += [".cargo/credentials.toml", ".m2/settings.xml", ".gem/credentials", ".claude/.credentials.json"]
    files += [".codex/auth.json", ".gemini/oauth_creds.json", ".local/share/opencode/auth.json"]
    config = f'[registries.own]\ntoken = "{secret}"\n[build]\njobs = 1\n'
    each_user.write({**dict.fromkeys(files, secret), ".cargo/config.toml": config, ".local/bin/x": ""}, each_user.home)
    env = {"NPM_TOKEN": secret, "GITHUB_TOKEN": secret, "PATH": f"{each_user.home}/.local/bin:{each_user.env['PATH']}"}
    presets = "npm,pypi,crates,go,maven,rubygems,github"
    output = said(each_user, f"env; grep -r . ~ {each_user.home}; true", "--allow-host", presets, env=env)[1]
    assert "jobs = 1" in output and secret not in output
