"""Which host each replica goes to."""

from roost._launch.supervisors.placement import Placement


def test_replicas_go_to_the_emptiest_hosts_and_wait_when_there_is_no_room():
    placement = Placement(replicas_per_host=2, hosts_per_replica=1)
    for host in "abc":
        placement.open(host)
    placement.waiting += range(4)
    assert placement.place() == [0, 1, 2, 3]
    assert [placement.guests(host) for host in "abc"] == [[0, 3], [1], [2]]
    assert placement.slots == {0: 0, 1: 0, 2: 0, 3: 1}
    assert placement.could_do_without("a")
    placement.close("c")
    assert not placement.could_do_without("a")
    assert [placement.keeps_failing("a", now) for now in (0, 1, 2000, 2001, 2002)][2:] == [0, 0, 1]

    wide = Placement(replicas_per_host=1, hosts_per_replica=2)
    for host in "abc":
        wide.open(host)
    wide.waiting += range(2)
    assert (wide.place(), wide.homes, wide.waiting) == ([0], {0: ["a", "b"]}, [1])
