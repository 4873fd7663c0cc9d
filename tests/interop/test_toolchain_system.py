"""The system's own packages, and a company's certificate authority, work inside as they do outside."""

import ssl
import threading
from http.server import ThreadingHTTPServer

import pytest
from support.loopback import Handler
from support.observe import printed
from support.toolchains import on_both_sides, ordinary_world, outside, use_the_machines

POSTGRES = """
PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
folder=$(mktemp -d)
trap 'pg_ctl stop -D $folder/data -m immediate >&2; rm -r $folder' EXIT
initdb --no-sync -D $folder/data >&2
pg_ctl start -D $folder/data {server} >&2
psql {client} -d postgres -Atc 'select 6 * 7'
"""
REDIS = """
redis-server --port 6390 --save '' >&2 &
trap "kill $!" EXIT
for attempt in $(seq 100); do redis-cli -p 6390 ping >&2 && break; sleep 0.1; done
redis-cli -p 6390 incrby answer 42
"""


def test_make_builds_a_c_program_with_gcc(world):
    main = '#include <math.h>\n#include <stdio.h>\nint main(int n, char **v) { printf("%g\\n", sqrt(1764 * n)); }\n'
    world.write({"main.c": main, "Makefile": "LDLIBS = -lm\nmain: main.o\n", ".gitignore": "main\n*.o\n"})
    assert on_both_sides(world, "make >&2; ./main") == "42\n"


def test_a_program_finds_the_settings_that_its_package_put_in_etc(world):
    """autobot#124 is about /etc/matplotlibrc. Debian's lynx needs its own file as much, and is smaller."""
    world.write({"page.html": "<p>hello</p>"})
    assert on_both_sides(world, "lynx -dump page.html").strip() == "hello"


@pytest.fixture
def company(world):
    """The address of an HTTPS server that only `company-ca.pem`, in the user's home, vouches for."""
    key, certificate = world.root / "key.pem", world.home / "company-ca.pem"
    subject = "-subj /CN=company -addext subjectAltName=IP:127.0.0.1"
    outside(world, f"openssl req -x509 -newkey rsa:2048 -nodes {subject} -keyout {key} -out {certificate}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.respond = [], lambda request: request.reply("reached")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


CURL = "curl -sSf"
FETCH = "node -e 'fetch(process.argv[1]).then(reply => reply.text()).then(text => process.stdout.write(text))'"
URLLIB = """python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode(), end="")'"""


@pytest.mark.parametrize(
    ("client", "variable"),
    [
        pytest.param(CURL, "SSL_CERT_FILE", id="curl-SSL_CERT_FILE"),
        pytest.param(CURL, "CURL_CA_BUNDLE", id="curl-CURL_CA_BUNDLE"),
        pytest.param(FETCH, "NODE_EXTRA_CA_CERTS", id="node-NODE_EXTRA_CA_CERTS"),
        pytest.param(URLLIB, "SSL_CERT_FILE", id="python-SSL_CERT_FILE"),
    ],
)
def test_a_client_trusts_the_company_ca_that_a_variable_names(world, company, client, variable):
    """fastly/mcp#6."""
    use_the_machines(world, "node")
    world.env[variable] = str(world.home / "company-ca.pem")
    assert on_both_sides(world, f"{client} https://{company}", "--allow-host", company) == "reached"


@pytest.fixture
def ordinary_user():
    """PostgreSQL refuses to run as root."""
    yield from ordinary_world()


def test_postgresql_starts_and_answers_on_a_socket_of_its_own(ordinary_user):
    script = POSTGRES.format(server='-o "-k $folder"', client="-h $folder")
    assert on_both_sides(ordinary_user, script) == "42\n"


def test_postgresql_starts_and_answers_on_its_default_socket(each_user):
    # There is no control: outside, the default folder belongs to the machine's own server.
    assert printed(each_user, POSTGRES.format(server="", client="")) == "42\n"


def test_debians_pg_virtualenv_gives_a_command_a_database(ordinary_user):
    assert on_both_sides(ordinary_user, "pg_virtualenv psql -Atc 'select 6 * 7' -o answer >&2; cat answer") == "42\n"


def test_redis_starts_and_answers(world):
    assert on_both_sides(world, REDIS) == "42\n"
