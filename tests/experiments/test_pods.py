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


def delete_pods(trial, space):
    """One and two at a time, in turn, whenever all replicas have been back for a while.

    A pod that is deleted leaves in good order, so the second of two is killed first.
    """
    last, deleted = trial.settings["steps"] - 50, 0

    def is_time():
        steps = trial.events("step")
        latest = [len(step["replicas"]) for step in steps[-WINDOW:]]
        return len(steps) >= last or latest == [32] * WINDOW

    for count in itertools.cycle((1, 2)):
        trial.wait_for(is_time, "all replicas took part")
        if len(trial.events("step")) >= last:
            break
        pods = space.get("pods", "--field-selector=status.phase=Running")
        names = [p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]]
        gone = len(trial.events("placed")) + count
        victims = random.sample(names, count)
        for name in victims[1:]:
            space.signal_host(name, "KILL")
        space.kubectl("delete", "pod", *victims, "--wait=false", "--ignore-not-found")
        deleted += count
        trial.wait_for(
            lambda gone=gone: len(trial.events("placed")) >= gone or trial.events("step")[last:],
            "they were replaced",
        )
    return deleted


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
        faulty.wait_for(lambda: faulty.events("step"), "the first step")
        deleted = delete_pods(faulty, space)
        faulty.finish().assert_whole()
    assert space.leftovers() == []

    # Exact batches give what 32 undisturbed pods would, on any number of replicas.
    plain = run_to_its_end(folder, "plain", "--replicas", 2, without=["on", "batch"])
    plot("kubernetes", "32 Kubernetes pods with elastic batches; pods are deleted", faulty, plain)
    compare(faulty, plain)
    gap = max(abs(a / b - 1) for a, b in zip(smoothed(faulty), smoothed(plain), strict=True))
    print(f"{deleted} pods deleted; means of {WINDOW} steps differ by at most {gap:.2%}")

    assert deleted >= 3
    assert set(faulty.taking_part()) == {30, 31, 32}
    assert all(a > b for a, b in itertools.pairwise(faulty.logged("eval_loss").values()))
    assert gap < 0.05
