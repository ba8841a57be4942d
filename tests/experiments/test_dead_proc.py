"""Experiment 1: `make experiment-dead-proc`."""

import itertools

from trials import assert_full_size_config_is_accepted, compare, fresh_folder, plot, run_to_its_end


def test_a_replica_that_loses_a_proc_heals_from_its_peers():
    folder = fresh_folder("dead-proc")
    assert_full_size_config_is_accepted(folder)
    faulty = run_to_its_end(folder, "faulty")
    plain = run_to_its_end(folder, "plain", without=["inject"])
    plot("dead-proc", "4 replicas of 8 procs under DiLoCo; one proc dies", faulty, plain)
    compare(faulty, plain)

    [fault], [healed] = faulty.events("fault"), faulty.events("healed")
    print(f"healed {healed['time'] - fault['time']:.1f} s after the kill: {healed}")
    assert (fault["replica"], fault["kind"], healed["replica"]) == (0, "crash", 0)
    members = (step["replicas"] for step in faulty.history())
    assert [who for who, _ in itertools.groupby(members)] == [[0, 1, 2, 3], [1, 2, 3], [0, 1, 2, 3]]
    assert [len(faulty.events("proc_started", replica=n)) for n in range(4)] == [16, 8, 8, 8]
    assert not faulty.events("checkpoint")

    # Own and shared weights, the outer momentum, and both of AdamW's moments, in fp32.
    assert healed["bytes"] >= 5 * 4 * faulty.settings["parameters"]
    # The leader, replica 0, logs its rate.
    assert faulty.logged("lr").items() <= plain.logged("lr").items()
    assert faulty.settings["steps"] in faulty.logged("lr")
