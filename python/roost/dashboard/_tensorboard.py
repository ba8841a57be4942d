"""Copies a run's series into TensorBoard's files, each value once."""

from __future__ import annotations

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from roost._common.options import InputError
from roost._common.output import say
from roost._common.printable import printable
from roost._run.run_folder import RunFolder
from roost.dashboard._history import Listener
from roost.dashboard._run import Run

_SECONDS_BETWEEN_WRITES = 2.0
_BOOKMARK = ".roost"  # The run's id, and how much of its log is in the files.


class _Scalars(Listener):
    """Gathers the values of one event of the log into one record."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.roost"
        self._file: BinaryIO | None = None
        self._records: list[Event] = []

    def on_value(self, name: str, step: int, time: float, value: float) -> None:
        last = self._records[-1] if self._records else None
        if last is None or last.step != step or last.wall_time != time or not last.summary.value:
            self._records.append(last := Event(wall_time=time, step=step))
        last.summary.value.add(tag=printable(name), simple_value=value)

    def on_rewind(self, step: int, time: float) -> None:
        self._records.append(_start(step + 1, time))

    def write(self, is_first_file: bool) -> None:
        if not self._records:
            return
        records, self._records = self._records, []
        if self._file is None:
            self._file = self._path.open("xb")
            began = records[0].wall_time
            # TensorBoard takes the first start for the run's own, and each later one for a resume.
            starts = [_start(0, began)] * is_first_file
            records = [Event(wall_time=began, file_version="brain.Event:2"), *starts, *records]
        writer = RecordWriter(self._file)
        for record in records:
            writer.write(record.SerializeToString())
        writer.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _start(step: int, time: float) -> Event:
    """TensorBoard drops what it has from that step on."""
    return Event(wall_time=time, step=step, session_log=SessionLog(status=SessionLog.START))


def write_tensorboard(
    folder: RunFolder, out: Path, has_ended: threading.Event | None = None
) -> None:
    """Adds what `out` lacks. With `has_ended`, it goes on until that is set."""
    out.mkdir(parents=True, exist_ok=True)
    with (out / _BOOKMARK).open("a+") as bookmark, contextlib.closing(_Scalars(out)) as scalars:
        try:
            fcntl.flock(bookmark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another command is writing {out}") from None
        bookmark.seek(0)
        run_id, _, offset = bookmark.read().rpartition(" ")
        # `rm tensorboard/*` leaves the bookmark.
        has_files = any(out.glob("events.out.tfevents.*.roost"))
        written = int(offset) if has_files and offset.isdecimal() else 0
        run = Run(folder, "")
        while run.advance(written):  # The rates go on from these.
            pass
        if written and run_id != _id_of(run):
            raise InputError(f"{out} holds another run; remove it, or name another folder")
        run.history.listener = scalars
        is_last_round = has_ended is None
        while True:
            while run.advance():
                scalars.write(is_first_file=not written)
                bookmark.truncate(0)
                print(_id_of(run), run.reader.offset, end="", file=bookmark, flush=True)
            if is_last_round or has_ended is None:
                return
            is_last_round = has_ended.wait(_SECONDS_BETWEEN_WRITES)


def _id_of(run: Run) -> str:
    return ascii(run.history.settings.get("run_id"))


@contextlib.contextmanager
def following(folder: RunFolder) -> Iterator[None]:
    """Keeps a running job's files up to date. Trouble with them does not stop the job."""
    has_ended = threading.Event()

    def follow() -> None:
        try:
            write_tensorboard(folder, folder.tensorboard, has_ended)
        except (InputError, OSError) as error:
            say(f"warning: nothing more is written for TensorBoard: {error}")

    thread = threading.Thread(target=follow, name="tensorboard", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
