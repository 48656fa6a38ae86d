"""Carries out the renames that make staged outputs visible, and recovers from a commit that was cut.

A commit has two halves. In the first all the old files leave, and in the second all the new ones arrive, so the two
are never seen together. A file that carries a verdict leaves first and arrives last. A journal is written before the
first rename. If the process is killed, the next one undoes a first half or finishes a second. Either way it only fills
names that are empty, so it cannot harm a file that the user has put there since.
"""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from onnx_amp.errors import InputError
from onnx_amp.files import signals_deferred
from onnx_amp.outputs.staging import (
    ARRIVING,
    LEAVING,
    STAGING_NAME,
    Journal,
    Move,
    Staging,
    as_published,
    merging_moves,
)


def commit(stagings: Sequence[Staging]) -> None:
    """Publishes all that is staged. If that fails, everything is put back and InputError says why."""
    try:
        departures = _in_arrival_order(stagings, Staging.departures, lambda move: move.source)[::-1]
        staged = [(each, path) for each in stagings for path in each.new.iterdir()]
        if len(staged) == 1 and _replaces_one_file(*staged[0], [move for _, move in departures]):
            staging, path = staged[0]
            path.replace(staging.folder / path.name)
        elif staged or departures:
            with signals_deferred():
                _commit_in_halves(stagings, departures)
        for staging in stagings:
            staging.reset()
    except OSError as error:
        name = error.filename or stagings[0].folder
        raise InputError(f"Cannot write {as_published(str(name))}: {error.strerror or error}.") from error


def _replaces_one_file(staging: Staging, staged: Path, departures: Sequence[Move]) -> bool:
    """Returns whether the commit only puts one file in place. One rename is atomic, and needs no journal."""
    replaced = Move(staging.folder / staged.name, staging.old / staged.name)
    return staged.is_file() and not replaced.source.is_dir() and set(departures) <= {replaced}


def _commit_in_halves(stagings: Sequence[Staging], departures: Sequence[tuple[Staging, Move]]) -> None:
    token = uuid.uuid4().hex
    peers = [str(each.path) for each in stagings]
    done = []
    turning_point = Move(stagings[0].path / LEAVING, stagings[0].path / ARRIVING)
    try:
        for staging in stagings:
            own = [staging.names_of(move) for each, move in departures if each is staging]
            journal = Journal(token, peers, own, staging.verdict_ranks)
            (staging.path / LEAVING).write_text(json.dumps(asdict(journal)), encoding="ascii")
        for staging, move in departures:
            done.append(_move(move))
            staging.prune(move.source)
        done.append(_move(turning_point))
        for _, move in _in_arrival_order(stagings, Staging.arrivals, lambda move: move.target):
            done.append(_move(move))
    except OSError:
        for move in reversed(done):
            _move(Move(move.target, move.source))
        _remove_journals(stagings)
        raise
    _remove_journals(stagings)


def recover(staging: Staging, hold: Callable[[Path], Staging]) -> None:
    """Finishes or undoes a commit that was cut. `hold` locks another of its staging folders."""
    if journal := Journal.read(staging):
        peers = [
            Path(peer) for peer in journal.peers if re.fullmatch(STAGING_NAME, Path(peer).name) and os.path.isdir(peer)
        ]
        _resume(journal.commit, [staging, *map(hold, peers)])
    staging.reset()


def _resume(token: str, candidates: Sequence[Staging]) -> None:
    """Finishes the commit's second half or undoes its first, in each staging folder that still has its journal."""
    stagings = []
    departures: dict[Path, list[Move]] = {}
    for each in candidates:
        journal = Journal.read(each)
        if journal and journal.commit == token and each.path not in departures:
            each.verdict_ranks = journal.last
            stagings.append(each)
            departures[each.path] = [Move(each.folder / old, each.folder / new) for old, new in journal.departures]
    with signals_deferred():
        if any((each.path / ARRIVING).exists() for each in stagings):
            moves = _in_arrival_order(stagings, Staging.arrivals, lambda move: move.target)
        else:
            moves = _in_arrival_order(
                stagings, lambda each: _moves_back(departures[each.path]), lambda move: move.target
            )
        for _, move in moves:
            with suppress(FileExistsError):
                _move(move)
        _remove_journals(stagings)
    for each in stagings:
        each.reset()


def _moves_back(departures: Iterable[Move]) -> list[Move]:
    """Returns the moves that bring back whatever has left."""
    return [
        back for move in departures if os.path.lexists(move.target) for back in merging_moves(move.target, move.source)
    ]


def _remove_journals(stagings: Sequence[Staging]) -> None:
    """Removes the journals. The one that marks the second half goes last, or the others would read as a first half."""
    for name in LEAVING, ARRIVING:
        for staging in stagings:
            (staging.path / name).unlink(missing_ok=True)


def _in_arrival_order(
    stagings: Sequence[Staging], moves_of: Callable[[Staging], list[Move]], visible: Callable[[Move], Path]
) -> list[tuple[Staging, Move]]:
    """Returns the moves of all the staging folders, sorted by the rank of the path that `visible` picks from each."""
    moves = [(staging, move) for staging in stagings for move in moves_of(staging)]
    return sorted(moves, key=lambda each: each[0].rank(visible(each[1])))


def _move(move: Move) -> Move:
    """Carries out the move and returns it. Raises FileExistsError rather than replace anything."""
    source, target = move
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "something else is in its place", str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_across(source, target)
    return move


def _copy_across(source: Path, target: Path) -> None:
    """Moves to another file system, where a subfolder such as `triton` may lie. The copy appears by one rename."""
    scratch = target.with_name(f"{Staging.name_for(target.name)}.copy")
    try:
        _delete(scratch)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, scratch)
        scratch.rename(target)
    finally:
        _delete(scratch)
    _delete(source)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
