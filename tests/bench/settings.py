"""How large each case is."""

from pathlib import Path
from typing import NamedTuple


class Settings(NamedTuple):
    quick: bool
    sizes: tuple[int, ...]
    usual_files: int
    bulk_bytes: int
    gateway_requests: int
    remote_files: int
    parallel_turns: int
    many_turns: int
    patch_files: int
    text_bytes: int
    table_lines: tuple[int, ...]
    repository: Path | None = None
    other_binary: Path | None = None


FULL = Settings(
    quick=False,
    sizes=(1_000, 20_000, 100_000),
    usual_files=1_000,
    bulk_bytes=1 << 30,
    gateway_requests=200,
    remote_files=2_000,
    parallel_turns=100,
    many_turns=10_000,
    patch_files=10_000,
    text_bytes=50_000_000,
    table_lines=(20_000, 200_000),
)

QUICK = Settings(
    quick=True,
    sizes=(50,),
    usual_files=20,
    bulk_bytes=4 << 20,
    gateway_requests=10,
    remote_files=50,
    parallel_turns=5,
    many_turns=600,
    patch_files=50,
    text_bytes=200_000,
    table_lines=(200,),
)
