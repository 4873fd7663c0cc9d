"""What an agent wrote stays text, in a browser and on a terminal."""

import os
import pty
import re
import tty
from contextlib import suppress
from html.parser import HTMLParser

import pytest
from support.evidence import Key, answer, export, stand_in_claude

MARKUP = "</pre></td><script>x()</script><img src=x onerror=x()>\"'&amp;<!--"
CONTROLS = "A\x1b]0;title\x07\x1b[2J\x1b[8m\x9b2J\r\x08\x7f\u202eZ"
OWN_COLOURS = re.compile(r"\x1b\[(0|1|2|31|32|33|36)m")
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def page(world, **options):
    return Page(world.cli("show", "--html", **options).stdout)


def on_terminal(world, *args, expect=0, **options):
    """Every byte that a command sends to a terminal."""
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    process = world.start(*args, stdout=theirs, stderr=theirs, **options)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    os.close(ours)
    assert process.wait() == expect, shown
    return shown.decode()


def saying_everywhere(world, text, failed=False):
    """The arguments of a turn that puts the text in every place that is shown."""
    world.commit({".gitignore": "*.log\n", "text": text, "name": text.replace("/", "")})
    blocks = [{"type": "text", "text": text}, {"type": "tool_use", "name": text, "input": {"command": text}}]
    events = [
        {"type": "assistant", "message": {"content": blocks}},
        {"type": "system", "subtype": "api_retry", "error_status": text},
        answer(text, failed),
    ]
    script = """name=$(cat name); cp text "$name"; touch "$name.log"; mkfifo "$name.pipe"; ln -s "$name" link
        cat text >>README.md; cat text >&2; printf '\\233\\377\\n' >&2"""
    stand_in_claude(world, events, script)
    return ["run", "claude", text, "--model", "m", "--check", "cat text", "--keep-transcript"]


def test_the_page_has_the_verdict_answer_diff_limits_and_observations(world):
    stand_in_claude(world, [answer("All done.")], "echo goodbye >README.md")
    turn = world.turn("claude", "Say goodbye", "--check", "exit 4", "--max-requests", "77", expect=1)
    text = page(world).text
    for part in ["check failed with exit code 4", "Say goodbye", "All done.", "-hello", "+goodbye", "77", "observed"]:
        assert part in text
    assert turn["attestationRef"] in text


@pytest.mark.parametrize("failed", [False, True], ids=["answer", "failure"])
def test_the_page_escapes_what_the_agent_wrote_and_loads_nothing(world, failed):
    world.cli(*saying_everywhere(world, MARKUP, failed), expect=int(failed))
    shown = page(world)
    assert shown.text.count(MARKUP) >= 4
    assert not shown.tags & {"script", "img", "link", "iframe", "object"}
    assert not shown.attributes & {"src", "href", "onerror"}
    assert "url(" not in shown.text and "@import" not in shown.text


def test_the_page_escapes_commands(world):
    world.turn(f"true # {MARKUP}", "--check", f"true # {MARKUP}")
    shown = page(world)
    assert shown.text.count(MARKUP) >= 2 and "script" not in shown.tags


def test_the_page_says_when_the_receipt_does_not_verify(world):
    ci = {"env": {"RUN_AGENT_SIGNING_KEY": str(Key(world.root).private)}}
    world.turn("true", **ci)
    assert "NOT verify" in page(world).text and "NOT verify" not in page(world, **ci).text


def test_a_huge_patch_is_cut_and_the_page_says_so(world):
    world.turn("yes $(seq 100) | head -c 6000000 >big")
    source = world.cli("show", "--html").stdout
    assert len(source) < 6_000_000 and "run-agent diff" in source


def test_a_large_binary_file_does_not_push_text_off_the_page(world):
    world.turn("head -c 4000000 /dev/urandom >a.bin; echo important | rev >z.txt")
    assert "+tnatropmi" in page(world).text


@pytest.mark.parametrize("failed", [False, True], ids=["answer", "failure"])
def test_no_control_sequence_reaches_a_terminal(world, failed):
    shown = {"run": on_terminal(world, *saying_everywhere(world, CONTROLS, failed), expect=int(failed))}
    forms = [f"show --{form}" for form in ("json", "html", "transcript")]
    for command in ["show", *forms, "diff", "list", "list --json", "apply --dry-run --force"]:
        shown[command] = on_terminal(world, *command.split())
    shown["verify"] = on_terminal(world, "verify", export(world), "--tree", ".", expect=1)
    world.write({CONTROLS: "in the way"})
    shown["refusal"] = on_terminal(world, "apply", "--force", expect=1)
    for command, text in shown.items():
        assert "title" in text and not UNSAFE.search(OWN_COLOURS.sub("", text)), command


def test_a_commands_own_text_and_output_cannot_control_a_terminal(world):
    # The second sequence arrives in two pieces, split inside a character.
    agent = f"cat; printf '\\302'; sleep 0.1; printf '\\2332J' # {CONTROLS}"
    commands = [["run", agent, CONTROLS, "--check", f"true # {CONTROLS}"], ["show"], ["show", "--statement"], ["list"]]
    for command in commands:
        text = on_terminal(world, *command, env={"NO_COLOR": "1"})
        assert "title" in text and not UNSAFE.search(text), command


def test_a_pipe_gets_the_exact_patch(world):
    world.turn("cat >README.md", CONTROLS)
    patch = world.cli("diff", text=False).stdout
    assert patch == (export(world) / "changes.patch").read_bytes() and CONTROLS.encode() in patch


def test_a_terminal_shows_long_multibyte_output_whole(world):
    world.turn("cat", "--prompt-file", "-", "--keep-transcript", input="\u20ac" * 200_000)
    assert set(on_terminal(world, "show", "--transcript").strip()) == {"\u20ac"}
