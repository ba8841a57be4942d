import pickle
import random

import numpy as np
import pytest

from roost.actor import Extent, Point, ValueMesh, current_rank


def numbered(**sizes):
    extent = Extent(list(sizes), list(sizes.values()))
    return ValueMesh(extent, list(range(extent.nelements)))


@pytest.mark.parametrize("seed", range(20))
def test_random_reshapings_agree_with_numpy(seed):
    dice = random.Random(seed)
    for _ in range(50):
        mesh = numbered(a=dice.randint(1, 6), b=dice.randint(1, 8), c=dice.choice([4, 6, 12]))
        array = np.arange(len(mesh)).reshape(mesh.extent.sizes)
        for fresh in "uvwxyz":
            if not array.ndim:
                break
            axis = dice.randrange(array.ndim)
            label, size = mesh.extent.labels[axis], array.shape[axis]
            start, step = dice.randrange(size), dice.randint(1, 3)
            pick = dice.choice([start, slice(start, None, step), slice(-size, start + 1), "split"])
            if pick != "split":
                mesh, array = mesh.slice(**{label: pick}), array[(slice(None),) * axis + (pick,)]
            elif size % step == 0:
                mesh = mesh.split(**{label: (label + fresh, fresh), fresh: step})
                array = array.reshape(*array.shape[:axis], -1, step, *array.shape[axis + 1 :])
            mesh = pickle.loads(pickle.dumps(mesh)) if dice.random() < 0.1 else mesh
            assert (mesh.extent.sizes, list(mesh.values())) == (list(array.shape), [*array.flat])


def test_flatten_split_and_rename():
    mesh = numbered(hosts=2, gpus=4)
    assert mesh.flatten("all").slice(all=5).item() == 5
    assert mesh.split(gpus=("dp", "tp"), tp=2).item(hosts=1, dp=1, tp=0) == 6
    assert mesh.rename(hosts="gpus", gpus="hosts").sizes == {"gpus": 2, "hosts": 4}
    assert (mesh.size(["hosts", "gpus"]), mesh.size("gpus"), len(mesh)) == (8, 4, 8)
    assert (str(mesh.extent), str(Point(6, mesh.extent))) == (
        "{hosts: 2, gpus: 4}",
        "{'hosts': 1/2, 'gpus': 2/4}",
    )
    for error, text, action in [
        (ValueError, "sparse", lambda: mesh.slice(gpus=slice(0, 3)).flatten("all")),
        (ValueError, "evenly", lambda: mesh.split(gpus=("a", "b"), b=3)),
        (ValueError, "come to 2", lambda: mesh.split(gpus=("a", "b"), a=1, b=2)),
        (ValueError, "both", lambda: mesh.split(gpus=("a", "b"))),
        (ValueError, "two dimensions", lambda: mesh.split(gpus=("hosts", "b"), b=2)),
        (ValueError, "unused", lambda: mesh.split(gpus=("a", "b"), b=2, c=2)),
        (ValueError, "no dimension", lambda: mesh.rename(cpus="a")),
        (KeyError, "cpus", lambda: mesh.size("cpus")),
    ]:
        with pytest.raises(error, match=text):
            action()


def test_reshaped_meshes_spawn_and_call(spawn_procs, workers):
    pairs = workers.flatten("all").split(all=("pair", "side"), side=2).slice(side=1)
    points = pairs.rename(pair="p").run.call(lambda: str(current_rank())).get()
    assert list(points.values()) == ["{'p': 0/3}", "{'p': 1/3}", "{'p': 2/3}"]
    pairs.add.broadcast(1)
    assert list(workers.add.call(0).get().values()) == [10, 11] * 3
