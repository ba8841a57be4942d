"""Runs the configs in experiments/, and plots one run against another."""

import math
import shutil

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator

from support import REPOSITORY, Job

CONFIGS = REPOSITORY / "experiments"
RESULTS = REPOSITORY / "build/experiments"
HOUR = 3600


def fresh_folder(name):
    shutil.rmtree(RESULTS / name, ignore_errors=True)
    (RESULTS / name).mkdir(parents=True)
    return RESULTS / name


class Trial(Job):
    """`roost train` with one of the configs. `without` names settings to leave out of it."""

    patience = HOUR

    def __init__(self, folder, out, *flags, without=(), **options):
        lines = (CONFIGS / f"{folder.name}.toml").read_text().splitlines(keepends=True)
        config = folder / f"{out}.toml"
        config.write_text("".join(line for line in lines if line.split(" =")[0] not in without))
        super().__init__(folder, "train", "--config", config, *flags, out=out, **options)

    @property
    def settings(self):
        return self.events("run_started")[0]

    @property
    def result(self):
        return self.events("run_finished")[0]

    def logged(self, name):
        """By step."""
        events = self.events("metrics")
        return {each["step"]: each["values"][name] for each in events if name in each["values"]}

    def held_out_loss(self):
        return self.logged("eval_loss")[self.settings["steps"]]

    def tokens(self):
        """How many the weights held after each step. What had to be repeated counts once."""
        size = self.settings["share_size"] * self.settings["seq_len"]
        total, totals = 0, {}
        for step in self.history():
            total += len(step["shares"]) - len(step["repeated"])
            totals[step["step"]] = total * size * self.settings["procs_per_replica"]
        return totals

    def taking_part(self):
        return [len(step["replicas"]) for step in self.history()]

    def steps_in_a_round(self):
        return 1 if self.settings["sync"] == "step" else self.settings["sync_every"]

    def shares_of_the_last_lost(self):
        """Of the replicas that were lost after the last sync but one. No step is left for them."""
        settings, steps, length = self.settings, self.history(), self.steps_in_a_round()
        before = steps[-length - 1]
        faults = self.events("fault", role="trainer")
        struck = {fault["replica"] for fault in faults if fault["time"] > before["time"]}
        lost = struck.union(before["replicas"]) - set(steps[-1]["replicas"])
        return len(lost) * length * math.ceil(settings["shares"] / settings["replicas"])

    def assert_whole(self):
        self.assert_every_share_once(
            self.settings["shares"],
            still_queued=self.shares_of_the_last_lost(),
            queued_within=4 * self.steps_in_a_round(),  # A share may be lost in several rounds.
        )
        assert len(self.events("run_started")) == 1
        assert not self.events("resumed")


def run_to_its_end(*arguments, **options):
    with Trial(*arguments, **options) as trial:
        trial.finish().assert_whole()
    return trial


def assert_full_size_config_is_accepted(folder, *flags):
    config = CONFIGS / f"{folder.name}-8b.toml"
    with Job(folder, "train", "--config", config, "--dry-run", *flags, out="8b") as job:
        assert "llama3-8b" in job.finish().stderr


def plot(name, title, faulty, *baselines):
    figure, (losses, members) = plt.subplots(
        2, sharex=True, figsize=(7, 4.5), height_ratios=(5, 2), layout="constrained"
    )
    curves = [
        (plain, f"without faults, {plain.settings['replicas']} replicas", colour, "-")
        for plain, colour in zip(baselines, ("0.35", "tab:blue"), strict=False)
    ]
    for trial, label, colour, line in (*curves, (faulty, "with faults", "tab:orange", "--")):
        tokens = {step: count / 1e6 for step, count in trial.tokens().items()}
        steps = [step["loss"] for step in trial.history()]
        losses.plot(tokens.values(), steps, color=colour, alpha=0.35, linewidth=0.7)
        held_out = trial.logged("eval_loss")
        places = [tokens[step] for step in held_out]
        losses.plot(places, held_out.values(), f".{line}", color=colour, label=label)
    members.step(tokens.values(), faulty.taking_part(), color="tab:orange")
    members.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    members.set(xlabel="million tokens", ylabel="replicas")
    losses.set(title=title, ylabel="loss (dots: held out)")
    losses.legend()
    figure.savefig(RESULTS / f"{name}.png", dpi=100)


def compare(faulty, plain):
    """Prints the outcome, and returns by what fraction the faults raised the held-out loss."""
    for name, trial in (("without faults", plain), ("with faults", faulty)):
        part, result = trial.taking_part(), trial.result
        print(
            f"\n{name}: {result['steps']} steps, {max(trial.tokens().values()):,} tokens, "
            f"{min(part)} to {max(part)} replicas, {result['faults']} faults, "
            f"{len(trial.events('healed'))} healed, held-out loss {trial.held_out_loss():.4f}, "
            f"{result['seconds']:.0f} s, weights {result['weights_sha256'][:16]}",
            end="",
        )
    excess = faulty.held_out_loss() / plain.held_out_loss() - 1
    print(f"\nheld-out loss with faults: {excess:+.2%}")
    return excess
