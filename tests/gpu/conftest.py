import pytest

from gpus import DEVICE, needs_torch_double


def pytest_itemcollected(item):
    if DEVICE == "double":
        item.add_marker(needs_torch_double)


@pytest.fixture(autouse=True)
def _show_what_the_commands_said(tmp_path):
    """Pytest shows it only for a test that fails. There may be no second visit to the machine."""
    yield
    for pattern in ("*.out", "*.err", "*.log", "events.jsonl"):
        for file in sorted(tmp_path.rglob(pattern)):
            lines = file.read_text(errors="replace").splitlines()
            if kept := [line for line in lines if '"event": "step"' not in line][-60:]:
                print(f"--- {file.relative_to(tmp_path)}", *kept, sep="\n")
