"""Distributed tensors: errors, streams, remote functions and actors."""

import asyncio
import copy
import os
import pickle
import signal
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import roost
from roost import RemoteException, Stream, fetch_shard, inspect, remote
from roost.actor import (
    Actor,
    ActorError,
    Channel,
    Restart,
    SupervisionError,
    current_rank,
    endpoint,
    send,
)
from roost.tensor import replicate, shard
from support import PATIENCE, REPOSITORY, Command, printing, wait_for
from tensor_support import everywhere, others, procs, spawn  # noqa: F401

# ruff: noqa: F811


def listed(tensor):
    return [each.tolist() for each in everywhere(tensor)]


def wait_at(file):
    """An operation that holds its stream up until the file is there."""
    remote(lambda: wait_for(Path(file).exists), propagate="inspect")()


def test_fetching_trees_and_leaving_the_mesh(procs):
    with procs.activate():
        ranks = procs.rank_tensors()
        value = {"sum": ranks["dp"] * 10 + ranks["tp"], "rest": ["text", torch.ones(2)]}
        assert roost.get_active_mesh() is procs
        fetched = inspect(value, {"dp": 1}, tp=2)
        assert (fetched["sum"].item(), fetched["rest"][0]) == (12, "text")
        assert fetched["rest"][1].sum().item() == 2
        with roost.no_mesh.activate():
            assert type(torch.ones(1)) is torch.Tensor
        copied = copy.deepcopy(torch.nn.Linear(2, 2)).weight
    assert type(copied) is roost.Tensor
    assert isinstance(copied, torch.nn.Parameter)
    (copied[0] * 3).sum().backward()
    assert inspect(copied.grad).tolist() == [[3, 3], [0, 0]]
    assert "shape=(2, 2)" in f"{copied}"
    summed = roost.reduce(value, "tp")
    assert inspect(roost.slice_mesh(summed, dp=1).to_mesh(procs.slice(dp=0)))["sum"] == 33


MISTAKES = [
    (lambda x, _: x.nonzero(), RuntimeError, "depends on the data.*torch.where"),
    (lambda x, _: x[x > 0], RuntimeError, "depends on the data"),
    (lambda x, _: x.sum().item(), RuntimeError, "roost.inspect"),
    (lambda x, _: bool(x[0]), RuntimeError, "roost.inspect"),
    (lambda x, _: x.tolist(), RuntimeError, "roost.inspect"),
    (lambda x, _: f"{x.sum():.2f}", RuntimeError, "roost.inspect"),
    (lambda x, _: x + torch.ones(4), RuntimeError, "broadcast|must match"),
    (lambda x, _: x + inspect(x), TypeError, "local one.*replicate"),
    (lambda x, _: inspect(x[0]).add_(x[0]), TypeError, "local one"),
    (lambda x, other: x + x.slice_mesh(tp=0).to_mesh(other), TypeError, "to_mesh"),
    (lambda x, _: x.to_sparse(), TypeError, "remote"),
    (lambda x, _: x.normal_(generator=torch.Generator()), TypeError, "manual_seed"),
    (lambda x, _: pickle.dumps(x), TypeError, "roost.inspect"),
    (lambda x, _: x.reduce("pp"), KeyError, "no dimension 'pp'"),
    (lambda x, _: x.reduce("tp", "mean"), ValueError, "one of sum, avg"),
    (lambda x, _: x.reduce(["dp", "tp"], "stack"), ValueError, "one dimension"),
    (lambda x, _: x.reduce(["dp", "tp"], scatter=True), ValueError, "one dimension"),
    (lambda x, _: x.reduce("dp", scatter=True), TypeError, "must have that size"),
    (lambda x, _: x.reduce("dp", "band"), TypeError, "convert"),
    (lambda x, _: x.reduce_("dp", "stack"), ValueError, "does not fit"),
    (lambda x, _: x.requires_grad_().reduce("dp"), TypeError, "detach"),
    (lambda x, other: x.to_mesh(other), ValueError, "slice_mesh"),
    (lambda x, _: inspect(x, tp=3), IndexError, "outside the mesh"),
    (lambda x, _: inspect(x, pp=0), KeyError, "no dimension"),
    (lambda x, _: shard(x, tp=1), IndexError, "no dimension of a tensor"),
    (lambda x, _: remote(len, propagate="guess"), ValueError, "'cached'"),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES)
def test_a_mistake_is_refused_with_its_remedy(procs, others, mistake, kind, words):
    with procs.activate():
        x = torch.ones(3)
        with pytest.raises(kind, match=words):
            mistake(x, others)
    assert inspect(x).tolist() == [1, 1, 1]


def test_an_error_fails_only_what_depends_on_it(procs, others):
    with procs.activate():
        table, good = torch.arange(5.0), torch.ones(1)
        looked_up = table[procs.rank_tensor(["dp", "tp"]).view(1)]  # The last rank's is too large.
        changed = torch.zeros(2)
        view = changed[1:]
        changed.add_(looked_up)
        along_tp, large = looked_up.reduce("tp"), looked_up.expand(100_000).reduce("dp")
        moved = looked_up.slice_mesh(tp=2).to_mesh(others)
    for tensor, where in [
        (looked_up, {"dp": 1, "tp": 2}),
        (view, {"dp": 1, "tp": 2}),
        (along_tp * 2, {"dp": 1}),
        (large, {"tp": 2}),
        (moved, {"n": 1}),
    ]:
        with pytest.raises(RemoteException) as caught:
            inspect(tensor, where)
        assert isinstance(caught.value.exception, IndexError)
        for words in ("rank 5 of", __file__, "looked_up = table[", "Traceback", "out of bounds"):
            assert words in str(caught.value)
    assert [inspect(each)[0] for each in (view, along_tp, large, moved)] == [0, 3, 3, 2]
    assert listed(good.reduce("tp")) == [[3]] * 6


def test_remote_functions(procs):
    @remote(propagate=lambda x, options: (x.new_empty(2, 3).t(), "fixed"))
    def widen(x, options):
        return torch.stack([x, options["other"] + current_rank()["tp"]], 1), None

    def fail(x):
        raise OSError("no such corpus")

    with pytest.raises(ValueError, match="activate"):
        remote(print)()
    with procs.activate():
        x = torch.ones(3)
        wide, fixed = widen(x, {"other": x})
        assert (inspect(wide.view(6), tp=2).tolist(), fixed) == ([1, 3] * 3, "fixed")
        assert remote("torch.nn.functional.pad")(x, (1, 1)).shape == (5,)
        assert remote(lambda x: x.add_(1), propagate="inspect")(x) is None
        assert remote(lambda x: x.sum().item()).call(x).get(PATIENCE).item(dp=1, tp=1) == 6
        assert remote(os.getpid).choose().get(PATIENCE) != os.getpid()
        assert len({each.get(PATIENCE) for each in remote(os.getpid).stream()}) == 6
        with pytest.raises(ValueError, match="exactly 1"):
            remote(os.getpid).call_one()

        with pytest.raises(RemoteException, match=r"(?s)in fail\n.*no such corpus"):
            inspect(remote(fail, propagate=lambda x: x + 1)(x))
        with pytest.raises(RemoteException, match="no such corpus"):
            remote(fail)(x)
        with pytest.raises(RemoteException, match="not what `propagate` has told"):
            inspect(remote(lambda x: x[1:], propagate=lambda x: x)(x))
        assert inspect(x).tolist() == [2, 2, 2]
        remote(fail, propagate=lambda x: x.zero_())(x)
        with pytest.raises(RemoteException, match="no such corpus"):
            inspect(x)
        with printing("no such corpus"):
            remote(fail, propagate="inspect")(None)


def test_a_cached_call_and_operations_do_not_wait_and_drops_free_memory(others, tmp_path):
    def watch(x):
        torch.watched = weakref.ref(x.untyped_storage())

    is_alive, double = remote(lambda: torch.watched() is not None), remote(lambda x: x * 2)
    with others.activate():
        x = double(torch.ones(2))
        wait_at(tmp_path / "go")
        for _ in range(1000):
            x = x + 1
        result = fetch_shard(double(x))
        with pytest.raises(TimeoutError):
            result.get(0)
        (tmp_path / "go").touch()
        assert result.get(PATIENCE).tolist() == [2004, 2004]

        remote(watch).broadcast(x)
        view = x[1:]
        del x
        assert is_alive.call().get(PATIENCE).values() == [True, True]
        del view
        assert is_alive.call().get(PATIENCE).values() == [False, False]

        remote(lambda: (tmp_path / "unasked").touch(), propagate="inspect")()
    wait_for((tmp_path / "unasked").exists, "the last batch went out by itself")


def test_streams_run_side_by_side_and_borrow_in_order(others, tmp_path):
    side = Stream("side")
    with others.activate():
        x = torch.ones(2)
        with side.activate(), pytest.raises(TypeError, match=r"stream\.borrow"):
            x + 1
        seen, borrow = side.borrow(x)
        with borrow:
            with side.activate():
                assert roost.get_active_stream() is side
                wait_at(tmp_path / "go")
                summed = seen.reduce("n")
                with pytest.raises(TypeError, match="only to be read"):
                    seen.add_(1)
            assert inspect(x + 1).tolist() == [2, 2]
            with pytest.raises(TypeError, match=r"(?s)drop the borrow first.*side.borrow\(x\)"):
                x[0].zero_()
        x.add_(5)
        (tmp_path / "go").touch()
        assert (summed.stream, listed(summed)) == (side, [[2, 2]] * 2)
        with side.activate(), pytest.raises(TypeError, match="has been dropped"):
            seen + 1

        changing, borrow = side.borrow(x, mutable=True)
        with pytest.raises(TypeError, match="borrowed to change it"):
            x + 1
        with side.activate():
            changing.mul_(2)
        del changing, borrow
        assert listed(x) == listed(x.to_mesh(others, side)) == [[12, 12]] * 2


class Keeper(Actor):
    def __init__(self):
        self.kept = torch.zeros(2)

    @endpoint
    def add_slowly(self, named):
        time.sleep(0.02)
        self.kept += named["x"]
        named["x"].add_(current_rank().rank + 1)
        return self.kept.clone()

    @endpoint(propagate=lambda x, fails=False: {"sum": x + 1})
    def plus_kept(self, x, fails=False):
        assert not fails, "as asked"
        return {"sum": x + self.kept}


class AsyncKeeper(Actor):
    @endpoint
    async def doubled(self, x):
        await asyncio.sleep(0)
        return x * 2


def test_actors_get_their_shards_in_order_and_leave_results(others, procs):
    keepers, later = others.spawn("keepers", Keeper), others.spawn("later", AsyncKeeper)
    with others.activate():
        x = torch.ones(2)
        x.mul_(2)
        first = keepers.add_slowly.call({"x": x})
        x.mul_(10)
        keepers.slice(n=1).add_slowly.broadcast({"x": x})
        result = later.doubled.rref(keepers.plus_kept.rref(x)["sum"] + 1)
        assert [each.tolist() for each in first.get(PATIENCE).values()] == [[2, 2]] * 2
    assert listed(x) == [[30, 30], [41, 41]]
    assert listed(result) == [[66, 66], [168, 168]]
    assert later.doubled.choose(x).get(PATIENCE)[0] in (60, 82)

    failed = keepers.plus_kept.rref(x, fails=True)["sum"]
    with pytest.raises(RemoteException, match=r"(?s)keepers.plus_kept failed.*as asked"):
        inspect(failed)
    with pytest.raises(ActorError, match="as asked"):
        later.doubled.call(failed).get(PATIENCE)
    with pytest.raises(TypeError, match="to_mesh"):
        later.doubled.call(replicate(torch.ones(1), procs))

    keepers.stop().get(PATIENCE)
    with pytest.raises(RemoteException, match="was stopped"):
        inspect(keepers.plus_kept.rref(x))
    assert listed(x + 1) == [[31, 31], [42, 42]]


def test_changes_in_place_are_known_however_they_are_made(others):
    add = remote(lambda x, y: x.add_(y))
    with others.activate():
        failed_on_one = torch.ones(1)[others.rank_tensor("n").view(1)]
        first, norm = torch.zeros(1), torch.nn.BatchNorm1d(1)
        add(first, failed_on_one)
        norm(failed_on_one.expand(2, 1))
        for failed in (first, norm.running_mean):
            with pytest.raises(RemoteException, match="out of bounds"):
                inspect(failed, n=1)

        x, weight = torch.ones(1), torch.ones(1, requires_grad=True)
        product = weight * x
        alias = add(x, x.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
        with Stream("side").borrow(x)[1], pytest.raises(TypeError, match="has borrowed"):
            alias.zero_()
        assert listed(roost.reduce_([x, x.detach()], "n")[0]) == [[4], [4]]


def test_threads_and_a_call_that_is_not_sent_leave_the_stream_going(others):
    actors, x = others.spawn("doublers", AsyncKeeper), replicate(torch.ones(1), others)

    def call_often(_):
        return [actors.doubled.call(x) for _ in range(150)][-1].get(PATIENCE).item(n=1)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call_often, range(3))) == [2] * 3
    with pytest.raises(TypeError, match="cannot be sent"):
        send(actors.doubled, (x,), {}, port=Channel.open()[1])
    assert listed(x + 1) == [[2], [2]]


@pytest.mark.parametrize("restart", [None, Restart()], ids=["for good", "restarting"])
def test_a_dead_proc_fails_the_fetches_that_wait_for_it(others, unowned, tmp_path, restart):
    mesh = spawn({"dp": 2, "tp": 2}, restart=restart)
    with mesh.activate():
        pids = remote(os.getpid).call().get(PATIENCE)
        x = torch.ones(100_000)
        with mesh.slice(dp=1, tp=1).activate():
            wait_at(tmp_path / "never")
        summed = x.reduce("tp")
        moved = x.slice_mesh(tp=1).to_mesh(others)
        x.add_(1)  # It waits for the readers, of which one dies.
    pending = [fetch_shard(x, dp=1, tp=1), fetch_shard(summed, dp=1), fetch_shard(moved, n=1)]
    os.kill(pids.item(dp=1, tp=1), signal.SIGKILL)
    errors = [type(each.exception(PATIENCE)) for each in pending]
    assert errors == [SupervisionError, RemoteException, RemoteException]
    assert [inspect(summed)[0], inspect(moved)[0], inspect(x, dp=1)[0]] == [2, 1, 2]
    with mesh.activate():
        for _ in range(15_000):  # Several windows.
            count = torch.ones(())
    if restart is None:
        assert unowned.get(timeout=PATIENCE).proc_died
        assert inspect(count.reduce("tp")) == 2
    else:
        assert inspect(count.reduce([]), dp=1, tp=1) == 4
        with pytest.raises(RemoteException, match="was lost"):
            inspect(x, dp=1, tp=1)
    last = fetch_shard(count + 1)
    mesh.stop().get(PATIENCE)
    assert last.get(PATIENCE) == 2


def test_a_death_within_a_large_sum_ends_it_and_later_sums_work():
    mesh = spawn({"n": 3}, restart=Restart())

    def die_in_the_next_sum():
        view = torch.Tensor.view

        def view_or_die(tensor, *args):
            if args == (torch.uint8,):  # The ranks have met, and the bytes are about to be summed.
                os.kill(os.getpid(), signal.SIGKILL)
            return view(tensor, *args)

        if current_rank().rank == 2:
            torch.Tensor.view = view_or_die

    with mesh.activate():
        x = torch.ones(100_000).reduce("n")
        remote(die_in_the_next_sum).broadcast()
        doomed = x.reduce("n")
        for n in range(2):
            with pytest.raises(RemoteException, match=r"reduce.*failed"):
                inspect(doomed, n=n)
        assert inspect(x)[0] == 3
        wait_for(lambda: remote(int).call().exception(PATIENCE) is None)
        assert listed(torch.ones(100_000).reduce_("n")[-1]) == [3] * 3
    mesh.stop().get(PATIENCE)


def test_the_example_matches_one_process(tmp_path):
    with Command(tmp_path, REPOSITORY / "examples/parallel_mlp.py") as example:
        *_, first, last, difference = example.finish().stdout.splitlines()
    assert float(last.split()[-1]) < float(first.split()[-1]) < 1
    assert float(difference.split()[-1]) < 1e-4
    assert example.stderr == ""


def test_a_monarch_program_finishes_its_work_at_exit(tmp_path):
    (tmp_path / "program.py").write_text(
        "import monarch, pathlib, time\n"
        "from monarch import remote\n"
        "work = remote(lambda: time.sleep(0.2) or pathlib.Path('done').touch())\n"
        "with monarch.actor.this_proc().activate():\n"
        "    work.broadcast()\n"
    )
    with Command(tmp_path, "-m", "roost", "compat", "--", sys.executable, "program.py") as program:
        assert program.finish().stderr == ""
    assert (tmp_path / "done").exists()


def test_send_takes_a_remote_function(others):
    port, receiver = Channel.open_ranked()
    offset = remote(lambda x: x.item() + 10 // (1 + current_rank().rank))
    with others.activate():
        send(offset, (torch.ones(()),), {}, port)
        assert dict(receiver.recv().get(PATIENCE) for _ in range(2)) == {0: 11, 1: 6}
        send(offset, (torch.ones(()),), {}, port, "choose")
        assert receiver.recv().get(PATIENCE) in [(0, 11), (1, 6)]
        failed = torch.ones(1).index_select(0, torch.tensor([3]))
        for argument, text in [(torch.ones(2), "2 elements"), (failed, "index_select")]:
            send(offset, (), {"x": argument}, port, "choose")
            with pytest.raises(RemoteException, match=text):
                receiver.recv().get(PATIENCE)
    with pytest.raises(TypeError, match="or a remote function"):
        send(print, (), {})


def test_manual_seed_reaches_the_procs_of_the_active_mesh_alone(others):
    with others.activate():
        draws = [(torch.manual_seed(5), torch.rand(3))[1] for _ in range(2)]
    torch.manual_seed(5)
    assert listed(draws[0]) == listed(draws[1]) == [torch.rand(3).tolist()] * 2
    with others.activate():
        assert listed(torch.rand(3)) != listed(draws[0])


def test_a_mesh_loads_tensors_on_first_use(tmp_path):
    program = """
import sys
from roost.actor import this_host

procs = this_host().spawn_procs({"n": 2})
assert not {"torch", "roost.tensor", "roost._compat"} & set(sys.modules)
ranks = procs.rank_tensor("n")
import roost

print(roost.inspect(ranks, n=1).item())
"""
    with Command(tmp_path, "-c", program) as command:
        assert command.finish().stdout == "1\n"
