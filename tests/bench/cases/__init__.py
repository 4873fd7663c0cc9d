"""Every case, by name. A case yields each row as soon as it is measured."""

from collections.abc import Callable, Iterator

from ..report import Row
from ..settings import Settings
from . import agents, batch, bulk, commands, fly, gateway, receipts, text, turns

CASES: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "warm": turns.warm,
    "against": turns.against,
    "lent": turns.lent,
    "status": turns.status,
    "first": turns.first,
    "empty": turns.empty,
    "rollback": turns.rollback,
    "attest": receipts.attest,
    "verify": receipts.verify,
    "output": bulk.output,
    "publish": bulk.publish,
    "agents": agents.agents,
    "gateway": gateway.gateway,
    "fly": fly.fly,
    "batch": batch.parallel,
    "soak": batch.soak,
    "commands": commands.usual,
    "history": commands.long_history,
    "big-patch": commands.big_patch,
    "big-file": commands.big_file,
    "few-lines": text.few_lines,
    "merge": text.merge,
}
