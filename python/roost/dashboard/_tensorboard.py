"""Copies a run's series into TensorBoard's files, each value once."""

from __future__ import annotations

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from roost._common.errors import InputError
from roost._common.output import say
from roost._common.printable import printable
from roost._run.run_folder import RunFolder
from roost.dashboard._run import Run

_SECONDS_BETWEEN_WRITES = 2.0
_OFFSET_FILE = ".roost"  # It holds the run's id, and the offset up to which its log was copied.


class _EventFile:
    """Listens to a history, and writes what it hears into a new event file."""

    def __init__(self, folder: Path, is_first: bool) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.roost"
        self._is_first = is_first
        self._records: list[Event] = []

    def on_values(self, step: int, time: float, values: Mapping[str, float]) -> None:
        if values:
            scalars = [{"tag": printable(name), "simple_value": x} for name, x in values.items()]
            self._records.append(Event(wall_time=time, step=step, summary={"value": scalars}))

    def on_rewind(self, step: int, time: float) -> None:
        self._records.append(_start(step + 1, time))

    def flush(self) -> None:
        records, self._records = self._records, []
        if not records:
            return
        with self._path.open("ab") as file:
            if not file.tell():
                began = records[0].wall_time
                # TensorBoard takes the first start for the run's own, and later ones for resumes.
                starts = [_start(0, began)] * self._is_first
                records = [Event(wall_time=began, file_version="brain.Event:2"), *starts, *records]
            writer = RecordWriter(file)
            for record in records:
                writer.write(record.SerializeToString())


def _start(step: int, time: float) -> Event:
    """Makes the event at which TensorBoard drops what it has from that step on."""
    return Event(wall_time=time, step=step, session_log=SessionLog(status=SessionLog.START))


def write_tensorboard(
    folder: RunFolder, out: Path, has_ended: threading.Event | None = None
) -> None:
    """Adds what `out` lacks. With `has_ended`, it goes on until that is set."""
    out.mkdir(parents=True, exist_ok=True)
    with (out / _OFFSET_FILE).open("a+") as offset_file:
        try:
            fcntl.flock(offset_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another command is writing {out}") from None
        offset_file.seek(0)
        run_id, _, offset = offset_file.read().rpartition(" ")
        # `rm tensorboard/*` leaves that hidden file.
        has_files = any(out.glob("events.out.tfevents.*.roost"))
        written = int(offset) if has_files and offset.isdecimal() else 0
        run = Run(folder, "")
        while run.advance(written):  # The rates of later steps depend on these events.
            pass
        if written and run_id != _id_of(run):
            raise InputError(f"{out} holds another run; remove it, or name another folder")
        run.history.listener = event_file = _EventFile(out, is_first=not written)
        is_last_round = has_ended is None
        while True:
            while run.advance():
                event_file.flush()
                offset_file.truncate(0)
                print(_id_of(run), run.reader.offset, end="", file=offset_file, flush=True)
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

    thread = threading.Thread(target=follow, name="roost-tensorboard", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
