"""Reads and writes the folder of an evaluation run.

The folder holds manifest.json and, for each rank, a journal named records-RANK.jsonl with one line
for each query.
"""

import json
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from dllm_fast.evaluation import schema
from dllm_fast.evaluation.schema import Location, Manifest, QueryRecord, is_scored
from dllm_fast.formats import journal
from dllm_fast.formats.files import write_whole

MANIFEST = "manifest.json"


def read_manifest(folder: Path) -> Manifest:
    """Return a run's manifest in today's format, or raise if it is absent, damaged or newer."""
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} has no {MANIFEST}, so it is not a run; make one with eval")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or content.get("format") != schema.FORMAT:
        raise ValueError(f"{path} was not written by dllm-fast eval")
    if content.get("version") not in range(1, schema.VERSION + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this release reads up to "
            f"{schema.VERSION}; upgrade dllm-fast"
        )
    try:
        return schema.parse_manifest(content)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")


def record_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("records-*.jsonl"))


def read_query_records(
    folder: Path, manifest: Manifest, ids: Container[int] | None = None
) -> Iterator[QueryRecord]:
    """Yield each query's record once, and raise at a record that belongs to another run.

    `ids` are the ids of the run's queries, which the manifest only counts. Without them, any row of
    the run's data is accepted.
    """
    ids = range(manifest["data"]["rows"]) if ids is None else ids
    seen: dict[int, tuple[int, Location]] = {}
    for line, record in (item for path in record_files(folder) for item in _parsed_lines(path)):
        if record.get("run") != manifest.get("run"):
            raise line.foreign("the record's 'run' is not the manifest's")
        answers = []
        if is_scored(record):
            try:
                schema.check_placements(record, manifest["settings"])
            except ValueError as error:
                raise line.damaged(error) from None
            answers = [placement["text"] for placement in record["placements"]]
        # Records of version 1 don't name their run, so a foreign one shows only by contradiction.
        content = hash((record["input"], *answers))
        first_content, first = seen.setdefault(record["id"], (content, line))
        if content != first_content:
            raise line.foreign(f"query {record['id']} is stored otherwise in {first}")
        if len(seen) > manifest["queries"] or record["id"] not in ids:
            raise line.foreign(f"this is not one of the run's {manifest['queries']:,} queries")
        if first is line:
            yield record


def _parsed_lines(path: Path) -> Iterator[tuple[Location, QueryRecord]]:
    """Yield each record of a journal after its location. A torn last line is skipped."""
    with path.open("rb") as file:
        offset = 0
        for number, text in enumerate(file, 1):
            line = Location(path, number, offset)
            offset += len(text)
            try:
                if not text.isspace():
                    yield line, schema.parse_record(text, line)
            except (msgspec.DecodeError, UnicodeError) as error:
                if not journal.is_torn(text):  # a torn line's query is run again on resuming
                    # NULs are what a crash leaves in a block that was never written.
                    raise line.damaged("it holds NUL bytes" if b"\0" in text else error) from None


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create the run's folder if needed, and keep other evaluations from writing to it."""
    folder.mkdir(parents=True, exist_ok=True)
    with journal.locked(folder / ".lock", folder):
        yield


@contextmanager
def appender(folder: Path, rank: int) -> Iterator[Callable[[QueryRecord], None]]:
    """Yield a function that adds a record to this rank's journal and waits for the disk."""
    if not (folder / MANIFEST).exists():
        raise ValueError(f"rank {rank} can't see {folder}; every node needs the same file system")
    with journal.locked(folder / f"records-{rank}.jsonl", folder) as file:
        journal.mend_end(file)

        def append(record: QueryRecord) -> None:
            journal.append(file, schema.encode_record(record))
            journal.sync(file)

        yield append
