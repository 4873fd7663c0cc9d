"""Scripted agents: stand-ins for the four CLIs, and commands whose output a test reads."""

import json
import shlex


def stand_in(world, name, script="", events=()):
    """Puts a program on PATH that runs a shell script and then prints JSON lines."""
    lines = "".join(f"printf '%s\\n' {shlex.quote(json.dumps(event))}\n" for event in events)
    world.write({name: f"#!/bin/sh\n{script}\n{lines}"}, world.root / "programs")
    (world.root / "programs" / name).chmod(0o755)
    world.env["PATH"] = f"{world.root / 'programs'}:{world.env['PATH']}"


def said(world, command, *args, **options):
    """Runs a command as the agent. Returns the turn, and all that the command printed."""
    turn = world.turn(f"exec >/work/output 2>&1; {command}", *args, **options)
    return turn, output_of(world, turn)


def output_of(world, turn):
    folder = world.root / f"receipt-{turn['id']}"
    world.cli("export", folder, turn["id"])
    return (folder / "output").read_text()


def notices(turn):
    return {notice["code"]: notice["message"] for notice in turn["notices"]}
