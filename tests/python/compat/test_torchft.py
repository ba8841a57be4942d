"""The Manager of `roost.torchft`."""

import contextlib
import threading
from datetime import timedelta

import psutil
import pytest
import torch
from torch.distributed import ReduceOp

from roost import torchft
from roost._launch.torchrun import open_store
from roost.ft import MismatchError, StateLostError
from roost.torchft.checkpointing import HTTPTransport
from roost.torchft.coordination import LighthouseClient
from roost.torchft.local_sgd import DiLoCo, LocalSGD
from roost.torchft.manager import WorldSizeMode
from support import PATIENCE, wait_for
from torchft_groups import LONG, each, step, together
from torchft_support import under_compat

pytestmark = pytest.mark.usefixtures("torchft_settings")


def die(manager):
    with contextlib.suppress(ZeroDivisionError), contextlib.ExitStack() as stack:
        stack.callback(manager.shutdown)
        raise ZeroDivisionError


def test_groups_begin_with_one_state_and_count_their_steps(cluster):
    states = [{"weight": torch.full((5000,), float(n))} for n in range(3)]
    managers = cluster(3).managers("cab", states, checkpoint_transport=HTTPTransport(LONG, 0))
    first = managers[0]
    assert (first.num_participants(), first.participating_rank()) == (0, None)
    for call in (first.should_commit, first.wait_quorum, lambda: first.allreduce(torch.ones(1))):
        with pytest.raises(RuntimeError, match="call start_quorum first"):
            call()
    for _ in range(2):
        assert each(step, managers, [1, 2, 6]) == [3, 3, 3]
    assert len({state["weight"].sum().item() for state in states}) == 1
    assert [manager.participating_rank() for manager in managers] == [2, 0, 1]
    assert first.state_dict() == {"step": 2, "batches_committed": 6}
    assert (first.current_step(), first.batches_committed()) == (2, 6)


def test_without_init_sync_each_group_keeps_its_own_state(cluster):
    states = [{"own": 0}, {"own": 1}]
    assert each(step, cluster(2).managers("ab", states, init_sync=False)) == [1, 1]
    assert states == [{"own": 0}, {"own": 1}]


def test_allreduce_takes_every_type_shape_and_operation(cluster):
    def inputs(n):
        ramp = torch.arange(6).reshape(2, 3) * (n + 1) - 4 * n
        yield from ((ramp.to(t), ReduceOp.AVG) for t in (torch.bfloat16, torch.half, torch.cfloat))
        yield from ((ramp.float(), op) for op in (ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PRODUCT))
        yield ramp.float().t(), ReduceOp.SUM
        yield ramp.repeat(5, 1).bfloat16().t(), ReduceOp.SUM
        yield torch.tensor(n + 0.5).half(), ReduceOp.SUM
        yield ramp.float()[:, 1], ReduceOp.AVG
        yield torch.tensor(2**60 + n), ReduceOp.SUM
        yield torch.arange(300_000, dtype=torch.float64) + n * 2**-30, ReduceOp.AVG
        yield torch.empty(0), ReduceOp.AVG
        yield torch.nn.Parameter(ramp.float()), ReduceOp.AVG

    def run(manager, n):
        manager.start_quorum()
        tensors, operations = zip(*inputs(n), strict=True)
        works = list(map(manager.allreduce, tensors, [False] * len(tensors), operations))
        doubled = works[0].get_future().then(lambda future: future.value() * 2)
        assert all(work.wait() for work in works)
        assert torch.equal(doubled.value(), tensors[0] * 2)
        coarse = torch.linspace(-1, 1, 10_000) * (n + 1)
        manager.allreduce(coarse, should_quantize=True)
        with pytest.raises(ValueError, match="cannot average"):
            manager.allreduce(torch.tensor(1))
        assert manager.should_commit(), manager.errored()
        return tensors, coarse

    folds = {
        ReduceOp.AVG: lambda a, b: (a + b) / 2,
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.MIN: torch.minimum,
    }
    results = each(run, cluster(2).managers("ab"), [0, 1])
    for tensors, _ in results:
        for tensor, (a, op), (b, _) in zip(tensors, inputs(0), inputs(1), strict=True):
            assert torch.equal(tensor, folds[op](a, b))
    assert torch.equal(results[0][1], results[1][1])
    assert 0 < (results[0][1] - torch.linspace(-1.5, 1.5, 10_000)).abs().max() < 0.05


@pytest.mark.parametrize("trouble", ["reported", "skipped", "other size", "abandoned"])
def test_trouble_in_one_group_spoils_that_step_for_all(cluster, trouble):
    good, bad = managers = cluster(2).managers("ab")
    error = OSError("no data")

    def stumble():
        bad.start_quorum()
        if trouble != "skipped":
            bad.allreduce(torch.ones(7 if trouble == "other size" else 1)).wait()
        if trouble == "abandoned":
            return step(bad)
        if trouble == "reported":
            bad.report_error(error)
            assert bad.errored().original_exception is error
        assert not bad.should_commit()
        return step(bad)

    assert together(lambda: [step(good), step(good)], stumble) == [[None, 1], 1]
    assert [(each.current_step(), each.errored()) for each in managers] == [(1, None)] * 2


def test_allreduce_works_after_the_commit_and_cannot_spoil_the_next_step(cluster):
    def run(manager, size):
        manager.start_quorum()  # A second call, by `step`, changes nothing.
        step(manager)
        logged = torch.tensor(size)
        manager.allreduce(logged, reduce_op=ReduceOp.MAX).wait()
        manager.allreduce(torch.ones(size)).wait()
        return logged.item(), step(manager)

    assert each(run, cluster(2).managers("ab"), [1, 2]) == [(2, 1), (2, 1)]


def test_a_death_between_steps_costs_none_and_one_within_costs_that_step(cluster):
    a, b, c = managers = cluster(1).managers("abc")

    def assemble(manager):
        while step(manager) is None or manager.num_participants() < 3:
            pass

    each(assemble, managers)
    die(c)
    wait_for(lambda: all(len(m._group._member.participant.voters()[1]) == 2 for m in (a, b)))
    assert each(step, [a, b], [1, 2]) == [1.5, 1.5]

    a.start_quorum()
    work = a.allreduce(torch.ones(1))
    die(b)
    assert work.wait()
    assert "membership changed" in str(a.errored())
    assert not a.should_commit()
    assert step(a, 5) == 5


@pytest.mark.parametrize("is_async", [True, False])
def test_a_joiner_heals_and_counts_once_it_has_loaded(cluster, is_async):
    states = [{"weight": 7}, {"weight": 0}]
    old, new = cluster(1).managers("ab", states, use_async_quorum=is_async)
    assert step(old) == 1
    has_joined = threading.Event()

    def go_on():
        while True:
            mean = step(old, 2)
            if has_joined.is_set():
                return mean, step(old, 2)

    def join():
        new.start_quorum()
        seen = (states[1]["weight"], new.is_participating(), new.num_participants())
        assert seen == ((0, False, 1) if is_async else (7, True, 2))
        assert new.current_step() == old.current_step()
        has_joined.set()
        mean = step(new, 4)
        assert states[1]["weight"] == 7
        return mean, step(new, 4)

    assert together(go_on, join) == [(2 if is_async else 3, 3)] * 2
    assert new.state_dict() == old.state_dict()


def test_spares_send_nothing_and_get_the_mean(cluster):
    mode = WorldSizeMode.FIXED_WITH_SPARES
    managers = cluster(3).managers("abc", min_replica_size=2, world_size_mode=mode)
    assert each(step, managers, [1, 3, 100]) == [2, 2, 2]
    assert [manager.participating_rank() for manager in managers] == [0, 1, None]
    assert managers[2].batches_committed() == 2


def test_too_few_groups_commit_nothing_until_max_retries(cluster):
    (manager,) = cluster(1).managers("a", min_replica_size=2, max_retries=2)
    assert [step(manager), step(manager)] == [None, None]
    with pytest.raises(RuntimeError, match="3 times in a row"):
        step(manager)
    assert manager.current_step() == 0


def test_a_quorum_times_out_and_can_be_tried_again(cluster, monkeypatch):
    job = cluster(2)
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", job.address)
    monkeypatch.setenv("TORCHFT_QUORUM_TIMEOUT_SEC", "0")
    monkeypatch.setenv("TORCHFT_TIMEOUT_SEC", "7")
    managers = job.managers("ab", lighthouse_addr=None)
    assert managers[0]._timeout == timedelta(seconds=7)
    with pytest.raises(TimeoutError, match="no quorum"):
        managers[0].start_quorum()
    each(lambda manager: manager.start_quorum(timeout=LONG), managers)
    assert each(torchft.Manager.should_commit, managers) == [True, True]


def test_the_furthest_checkpoint_founds_the_job_and_none_starts_it_over(cluster):
    job, states = cluster(2), [{"saved_at": 3}, {"saved_at": 9}]
    managers = job.managers("ab", states)
    for manager, state in zip(managers, states, strict=True):
        manager.load_state_dict({"step": state["saved_at"], "batches_committed": 0})
    each(step, managers)
    assert (states[0], managers[0].current_step()) == ({"saved_at": 9}, 10)

    job = cluster(1)
    first, fresh, resumed = job.managers("aaa")
    step(first)
    die(first)
    with pytest.raises(StateLostError, match="load a checkpoint"):
        fresh.start_quorum()
    die(fresh)
    resumed.load_state_dict({"step": 1, "batches_committed": 1})
    assert (step(resumed), resumed.current_step()) == (1, 2)


def test_the_job_waits_for_a_late_group_that_may_have_the_furthest_checkpoint(cluster):
    states = [{"saved_at": 0}, {"saved_at": 9}]
    fresh, resumed = managers = cluster(2).managers("ab", states)
    resumed.load_state_dict({"step": 9, "batches_committed": 9})
    with pytest.raises(TimeoutError):
        fresh.start_quorum(timeout=timedelta(milliseconds=600))
    each(step, managers)
    assert (states, fresh.current_step()) == ([{"saved_at": 9}] * 2, 10)


def test_a_group_that_is_set_back_by_joining_says_so(cluster, capfd):
    fresh, resumed = cluster(1).managers("ab")
    resumed.load_state_dict({"step": 10**9, "batches_committed": 0})

    def assemble(manager):
        while step(manager) is None or manager.num_participants() < 2:
            pass

    step(fresh)
    each(assemble, [fresh, resumed])
    assert f"gives up its own state of step {10**9}" in capfd.readouterr().err


def test_a_joiner_whose_load_failed_does_not_commit_without_it(cluster):
    job, state, failures = cluster(1), {"weight": 0}, [OSError("not now")]
    (old,), (new,) = job.managers("a", [{"weight": 7}]), job.managers("b")

    def load(given):
        if failures:
            raise failures.pop()
        state.update(given)

    def go_on():
        while step(old) is None or old.num_participants() < 2:
            pass

    def join():
        with pytest.raises(OSError, match="not now"):
            step(new)
        step(new)

    new.register_state_dict_fn("default", load, state.copy)
    step(old)
    together(go_on, join)
    assert state == {"weight": 7}


def test_only_the_first_ranks_replica_id_counts(cluster):
    job, (_store, port) = cluster(1), open_store()
    place = {"world_size": 2, "store_addr": "127.0.0.1", "store_port": port}

    def run(rank):
        patience = timedelta(seconds=10)
        manager = job.manager(f"host{rank}", rank=rank, connect_timeout=patience, **place)
        mean = step(manager)
        manager.shutdown()
        return mean

    assert each(run, [0, 1]) == [1, 1]


def test_a_shutdown_at_exit_after_a_crash_does_not_finish_the_job(cluster, tmp_path):
    job = cluster(1)
    code = (
        "import atexit, torchft\n"
        f"manager = torchft.Manager(None, None, None, 1, lighthouse_addr={job.address!r})\n"
        "manager.start_quorum(), manager.should_commit(), atexit.register(manager.shutdown)\n"
        "raise OSError"
    )
    with under_compat(tmp_path, "-c", code) as command:
        assert command.process.wait(PATIENCE) == 1
    with pytest.raises(StateLostError):
        step(*job.managers("a"))


def test_an_allreduce_in_a_callback_has_the_same_turn_in_every_group(cluster):
    is_attached = threading.Event()

    def run(manager, is_late):
        manager.start_quorum()
        if is_late:
            assert is_attached.wait(PATIENCE)
        tensors = [torch.tensor(value) for value in (1.0, 10.0, 100.0)]
        first, _ = map(manager.allreduce, tensors[:2])
        if is_late:
            first.wait()
        first.get_future().then(lambda _: manager.allreduce(tensors[2]).wait())
        is_attached.set()
        assert manager.should_commit()
        return tensors

    assert each(run, cluster(2).managers("ab"), [False, True]) == [[1, 10, 100]] * 2


def test_a_manager_that_is_shut_down_keeps_no_thread_and_takes_no_step(cluster):
    (manager,) = cluster(1).managers("a")
    before = {thread.id for thread in psutil.Process().threads()}
    step(manager)
    manager.shutdown()
    wait_for(lambda: {thread.id for thread in psutil.Process().threads()} <= before)
    assert manager.num_participants() == 1
    with pytest.raises(RuntimeError, match="shut down"):
        manager.start_quorum()


def test_a_group_with_other_settings_is_turned_away(cluster):
    job = cluster(1)
    step(*job.managers("a"))
    with pytest.raises(MismatchError, match="use_async_quorum"):
        step(*job.managers("b", use_async_quorum=False))


def test_the_ranks_of_a_group_vote_as_one_and_can_reuse_their_store(cluster):
    stores = {name: open_store() for name in "ab"}

    def run(job, name, rank):
        state = {"rank": rank, "group": name}
        place = {"rank": rank, "world_size": 2, "store_addr": "127.0.0.1"}
        manager = job.manager(name, state, store_port=stores[name][1], **place)
        mean = step(manager, rank * 10 + (name == "b"))
        manager.start_quorum()
        if (name, rank) == ("b", 1):
            manager.report_error(OSError())
        results = (mean, manager.should_commit(), state["rank"])
        manager.shutdown()
        return results

    for _ in range(2):
        results = each(run, [cluster(2)] * 4, "aabb", [0, 1, 0, 1])
        assert results == [(0.5, False, 0), (10.5, False, 1)] * 2


def test_a_wrapped_future_gives_its_default_and_spoils_the_step(cluster):
    (manager,) = cluster(1).managers("a")
    for outcome, expected in [(5, 5), (OSError(), "default"), (None, "default")]:
        manager.start_quorum()
        future = torch.futures.Future()
        limit = timedelta(milliseconds=10) if outcome is None else None
        wrapped = manager.wrap_future(future, "default", limit)
        if outcome is not None:
            (future.set_result if outcome == 5 else future.set_exception)(outcome)
        assert (wrapped.wait(), manager.should_commit()) == (expected, outcome == 5)


def test_the_save_callbacks_wait_at_the_fence(cluster):
    states = [{"weight": 1}, {"weight": 0}]
    old, new = cluster(2).managers("ab", states, timeout=timedelta(milliseconds=50))
    old.load_state_dict({"step": 1, "batches_committed": 1})
    old.disallow_state_dict_read()

    def offer():
        with pytest.raises(TimeoutError, match="allow_state_dict_read"):
            old.start_quorum()
        states[0]["weight"] = 2
        old.allow_state_dict_read()
        return step(old)

    assert together(offer, lambda: step(new)) == [1, 1]
    assert states[1] == {"weight": 2}


def test_bad_arguments_are_refused(monkeypatch):
    def manager(**options):
        return torchft.Manager(
            None, print, dict, 1, **{"lighthouse_addr": "127.0.0.1:1", **options}
        )

    monkeypatch.delenv("TORCHFT_LIGHTHOUSE", raising=False)
    model = torch.nn.Linear(1, 1)
    sgd = torch.optim.SGD(model.parameters())

    def diloco(sync_every=4, is_async=False, **options):
        DiLoCo(manager(use_async_quorum=is_async), [model] * 2, sgd, sgd, sync_every, **options)

    for complaint, call in {
        "TORCHFT_LIGHTHOUSE": lambda: manager(lighthouse_addr=None),
        "not an address": lambda: manager(lighthouse_addr="ftp://x"),
        "no rank 2": lambda: manager(rank=2, world_size=2),
        "registered already": lambda: manager().register_state_dict_fn("default", print, dict),
        "closure": lambda: torchft.Optimizer(manager(), sgd).step(print),
        "at least 1": lambda: LocalSGD(manager(), model, sgd, 0),
        "use_async_quorum": lambda: diloco(is_async=True),
        "no multiple": lambda: diloco(sync_every=3),
        "delay": lambda: diloco(fragment_sync_delay=2),
        "alpha": lambda: diloco(fragment_update_alpha=1.5),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            call()


def test_clients_of_a_lighthouse_get_the_same_quorum(cluster):
    client = LighthouseClient(cluster(2).address, LONG)
    first, second = each(lambda name: client.quorum(name, LONG, data={"of": name}), "ba")
    assert first == second
    assert [(m.replica_id, m.data["of"]) for m in first.participants] == [("a", "a"), ("b", "b")]
    assert (
        each(lambda name: client.quorum(name, LONG, step=1).quorum_id, "ab")
        == [first.quorum_id] * 2
    )
