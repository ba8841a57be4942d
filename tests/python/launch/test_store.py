"""One suite for every back end of a run's store, and what only the remote one does."""

import os

import pytest

from roost._run.checkpoints import CheckpointFolder
from roost._run.lease import LeaseTaken
from roost._run.remote_store import RemoteStore, StoreServer
from roost._run.store import FolderStore
from roost.actor import ActorError

pytestmark = pytest.mark.usefixtures("unowned")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/owner").touch()
    return FolderStore(tmp_path / "run", "owner")


@pytest.fixture
def server(tmp_path, run, spawn_procs):
    return spawn_procs().spawn("server", StoreServer, run, {"inputs/0": tmp_path / "data"}, 2)


@pytest.fixture
def remote(tmp_path, server):
    return RemoteStore(tmp_path / "first", lambda: server)


@pytest.fixture(params=["folder", "remote"])
def stores(request, tmp_path, run):
    """Those of two machines."""
    if request.param == "folder":
        return run, FolderStore(run.root)
    server = request.getfixturevalue("server")
    return [RemoteStore(tmp_path / name, lambda: server) for name in ("first", "second")]


def draft_in(store, **files):
    (draft := store.local.read("draft")).mkdir(parents=True)
    for name, content in files.items():
        (draft / name).write_bytes(content)
    return draft


def test_what_one_machine_has_written_and_flushed_another_lists_reads_and_removes(stores, run):
    first, second = stores
    files = {"empty": b"", "large": os.urandom((13 << 20) + 1)}
    first.write("a/folder", draft_in(first, **files))
    first.write("a/file", b"old")
    first.write("a/file", b"new")
    assert (first.flush(), first.is_flushed()) == ({}, True)

    assert second.list("a") == ["file", "folder"]
    assert second.read("a/file").read_bytes() == b"new"
    assert {path.name: path.read_bytes() for path in second.read("a/folder").iterdir()} == files
    assert not second.read("missing").exists()
    for key in ("a/folder", "a/file", "missing"):
        second.remove(key)
    assert run.list("a") == second.list("a") == second.list("missing") == []


def test_a_folder_is_written_once(stores):
    stores[0].write("folder", draft_in(stores[0], file=b"first"))
    with pytest.raises(FileExistsError):
        stores[0].write("folder", draft_in(stores[0], file=b"second"))
    assert (stores[0].read("folder") / "file").read_bytes() == b"first"


def test_of_two_swaps_of_one_version_only_the_first_succeeds(stores, run):
    run.read("views").mkdir()
    assert stores[0].load("views") == (0, b"")
    assert [store.compare_and_swap("views", 0, b"%d" % n) for n, store in enumerate(stores)] == [
        1,
        0,
    ]
    assert stores[1].load("views") == (1, b"0")


def test_a_job_that_has_lost_its_folder_changes_nothing_there(run, remote):
    remote.write("file", b"late")
    run.remove("owner")
    assert "another job has taken over" in str(remote.flush()["file"])
    with pytest.raises(LeaseTaken):
        run.write("file", b"late")
    assert run.list("") == []


def test_without_a_controller_writes_wait_for_the_next_one(tmp_path, run, server, spawn_procs):
    servers = [spawn_procs().spawn("gone", StoreServer, run, {}, 2)]
    servers[0].stop().get()
    store = RemoteStore(tmp_path / "mirror", lambda: servers[-1])
    store.write("a/file", b"kept")
    assert isinstance(store.flush()["a/file"], ConnectionError)
    assert (store.list("a"), store.read("a/file").read_bytes()) == (["file"], b"kept")
    servers.append(server)
    assert store.flush() == {}
    assert run.read("a/file").read_bytes() == b"kept"


def test_a_checkpoint_in_the_run_folder_goes_only_once_newer_ones_have_arrived(run, remote):
    def write(*steps):
        for step in steps:
            here.publish(draft_in(remote, weights=b"%d" % step), step)
            here.prune(1, step, lambda step: True)

    here, there = CheckpointFolder(remote), CheckpointFolder(run)
    for step in (1, 2):
        write(step)
        remote.flush()
    write(3, 4, 5)  # The link is too slow for all of them.
    assert there.steps() == [2, 1]
    assert remote.flush() == {}
    assert there.steps() == [5, 2]


def test_an_input_is_served_without_the_folders_in_it(tmp_path, remote):
    (tmp_path / "data/.git").mkdir(parents=True)
    for name in ("weights", ".git/history"):
        (tmp_path / "data" / name).touch()
    assert [path.name for path in remote.read("inputs/0").iterdir()] == ["weights"]


def test_what_an_interrupted_upload_has_left_goes_with_the_next(run, server, remote):
    for drafts in (
        run.read("work/drafts/draft-0-of-a-dead-host"),
        remote.local.read("work/drafts/upload"),
    ):
        drafts.mkdir(parents=True)
        (drafts / "weights").write_bytes(b"half")
    server.write_block.call_one("work/drafts/under-way", "weights", 0, b"half").get()
    remote.write("file", b"whole")
    assert remote.flush() == {}
    assert run.list("work/drafts") == ["under-way"]
    assert not list(remote.local.root.rglob("weights"))


def test_an_upload_that_lacks_a_file_is_not_published(run, server):
    server.write_block.call_one("work/drafts/slow", "second", 0, b"2").get()
    with pytest.raises(ActorError, match="given up"):
        server.publish.call_one("work/drafts/slow", "folder", {"first": 1, "second": 1}).get()
    assert not run.read("folder").exists()


def test_a_host_that_cannot_send_says_so(remote):
    remote.write("file", b"kept")
    remote.local.write("work/drafts", b"in the way")
    assert list(remote.flush()) == ["file"]
    assert not remote.is_flushed()


def test_a_checkpoint_whose_writer_died_before_sending_it_is_sent_by_the_next(run, remote):
    CheckpointFolder(remote.local).publish(draft_in(remote, weights=b"1"), 1)
    assert CheckpointFolder(remote).publish(draft_in(remote, weights=b"1"), 1)
    assert remote.flush() == {}
    assert CheckpointFolder(run).steps() == [1]


def test_a_damaged_checkpoint_is_set_aside_for_all_machines(stores, run):
    first, second = map(CheckpointFolder, stores)
    for step in (1, 2):
        first.publish(draft_in(stores[0], weights=b"%d" % step), step)
    stores[0].flush()
    second.set_aside(2)
    stores[1].flush()
    assert CheckpointFolder(run).steps() == [1]
    assert [path.read_bytes() for path in run.root.glob("checkpoints/damaged-2-*/*")] == [b"2"]


def test_no_key_leads_out_of_the_run_folder(tmp_path, server):
    (outside := tmp_path / "outside").mkdir()
    elsewhere = RemoteStore(tmp_path / "deeper/mirror", lambda: server)
    with pytest.raises(OSError, match="not in the run folder"):
        elsewhere.remove("../outside")
    assert outside.exists()
