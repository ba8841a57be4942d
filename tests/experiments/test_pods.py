"""Experiment 3: `make experiment-kubernetes`."""

import itertools
import random
import statistics

import yaml
from pods import Namespace, require_the_rig, template
from trials import (
    Trial,
    assert_full_size_config_is_accepted,
    compare,
    fresh_folder,
    plot,
    run_to_its_end,
)

WINDOW = 20  # Steps.


def delete_pods(trial, space, count):
    """Once all replicas have been back for a while, and until these pods are replaced.

    A pod that is deleted leaves in good order, so the second of two is killed first.
    """

    def latest():
        return [len(step["replicas"]) for step in trial.events("step")[-WINDOW:]]

    trial.wait_for(lambda: latest() == [32] * WINDOW, "all replicas took part")
    pods = space.get("pods", "--field-selector=status.phase=Running")
    names = [p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]]
    placed = len(trial.events("placed")) + count
    victims = random.sample(names, count)
    for name in victims[1:]:
        space.signal_host(name, "KILL")
    space.kubectl("delete", "pod", *victims, "--wait=false", "--ignore-not-found")
    trial.wait_for(lambda: 32 - count in latest(), "they were missed")
    trial.wait_for(lambda: len(trial.events("placed")) >= placed, "they were replaced")


def smoothed(trial):
    losses = [step["loss"] for step in trial.history()]
    return [statistics.mean(losses[n : n + WINDOW]) for n in range(0, len(losses), WINDOW)]


def test_the_loss_falls_smoothly_as_pods_are_deleted():
    require_the_rig()
    folder = fresh_folder("kubernetes")
    assert_full_size_config_is_accepted(folder, "--image", "roost")
    space = Namespace(folder)
    (folder / "pod.yaml").write_text(yaml.safe_dump(template()))
    with Trial(folder, "faulty", "--pod-template", "pod.yaml", env=space.env) as faulty:
        for count in (1, 2):
            delete_pods(faulty, space, count)
        faulty.finish().assert_whole()
    assert space.leftovers() == []

    # Exact batches give what 32 undisturbed pods would, on any number of replicas.
    plain = run_to_its_end(folder, "plain", "--replicas", 2, without=["on", "batch"])
    plot("kubernetes", "32 Kubernetes pods with elastic batches; pods are deleted", faulty, plain)
    excess = compare(faulty, plain)
    gap = max(abs(a / b - 1) for a, b in zip(smoothed(faulty), smoothed(plain), strict=True))
    print(f"means of {WINDOW} steps differ by at most {gap:.2%}")

    assert set(faulty.taking_part()) == {30, 31, 32}
    assert faulty.taking_part()[-1] == 32
    assert all(a > b for a, b in itertools.pairwise(faulty.logged("eval_loss").values()))
    assert gap < 0.05
    assert abs(excess) < 0.02
