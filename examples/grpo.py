"""Reinforcement learning in one script: GRPO teaches a tiny Llama to repeat a string of digits.

python examples/grpo.py           # from random weights, and from the reward alone
python examples/grpo.py --kill    # a learner and a generator are killed on the way

docs/actors/rl.md explains it.
"""

import argparse
import asyncio
import contextlib
import os
import signal
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import roost.ft
import roost.tensor
from roost.actor import Actor, Future, Restart, SupervisionError, current_rank, endpoint, this_host

DIGITS, EQUALS = 4, 10  # A prompt is so many digits, and then this token.
HELD_OUT = 500
LEARNERS, GENERATORS = 2, 2
PROMPTS, GROUP = 8, 8  # A share has so many prompts, and so many answers to each.
CLIP, ENTROPY_BONUS = 0.2, 0.2
MAX_LAG = 3  # By how many steps the weights behind a sample may trail.


def make_model() -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=EQUALS + 1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        initializer_range=0.05,
        rope_parameters={"rope_type": "default", "rope_theta": 10.0},  # For so short a context.
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def split_prompts() -> tuple[torch.Tensor, torch.Tensor]:
    """All there are: those for training, and those that only the evaluator sees."""
    digits = torch.cartesian_prod(*[torch.arange(10)] * DIGITS)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    prompts = torch.nn.functional.pad(digits[order], (0, 1), value=EQUALS)
    return prompts[HELD_OUT:], prompts[:HELD_OUT]


@torch.no_grad()
def sample(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The prompts followed by answers, and the log-probability of each token of the answers."""
    log_probs = []
    for _ in range(DIGITS):
        choices = model(tokens, logits_to_keep=1).logits[:, 0].log_softmax(-1)
        chosen = choices.exp().multinomial(1)
        tokens = torch.cat([tokens, chosen], 1)
        log_probs.append(choices.gather(1, chosen))
    return tokens, torch.cat(log_probs, 1)


class Rollout(NamedTuple):
    version: int  # Of the weights that it was sampled from.
    tokens: torch.Tensor
    log_probs: torch.Tensor
    rewards: torch.Tensor


def grpo_loss(model: torch.nn.Module, rollout: Rollout) -> torch.Tensor:
    groups = rollout.rewards.view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    advantages = advantages.view(-1, 1)
    choices = model(rollout.tokens[:, :-1], logits_to_keep=DIGITS).logits.log_softmax(-1)
    log_probs = choices.gather(2, rollout.tokens[:, -DIGITS:, None])[..., 0]
    entropies = -(choices.exp() * choices).sum(-1)
    ratios = (log_probs - rollout.log_probs).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss: torch.Tensor = -(gains + ENTROPY_BONUS * entropies).mean()
    return loss


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class Scorer(Actor):
    @endpoint
    def score(self, tokens: torch.Tensor) -> torch.Tensor:
        """For each answer, the part of its digits that are right."""
        return (tokens[:, -DIGITS:] == tokens[:, :DIGITS]).float().mean(1)


class Generator(Actor):
    def __init__(self, weights: roost.tensor.Weights, scorer: Scorer) -> None:
        self.weights, self.scorer = weights, scorer
        self.model, self.prompts = make_model(), split_prompts()[0]

    @endpoint
    def generate(self) -> Rollout:
        version = self.weights.pull(self.model.state_dict())
        prompts = self.prompts[torch.randint(len(self.prompts), (PROMPTS,))]
        tokens, log_probs = sample(self.model, prompts.repeat_interleave(GROUP, 0))
        return Rollout(version, tokens, log_probs, self.scorer.score.call_one(tokens).get())

    @endpoint
    def crash(self) -> None:
        die()


class Evaluator(Actor):
    def __init__(self, weights: roost.tensor.Weights, scorer: Scorer) -> None:
        self.weights, self.scorer = weights, scorer
        self.model, self.prompts = make_model(), split_prompts()[1]

    @endpoint
    def evaluate(self, at_least: int) -> tuple[int, float]:
        version = self.weights.pull(self.model.state_dict(), at_least=at_least, timeout=120)
        tokens, _ = sample(self.model, self.prompts)
        return version, self.scorer.score.call_one(tokens).get().mean().item()


class Learner(Actor):
    def __init__(self, weights: roost.tensor.Weights, generators: Generator, seed: int) -> None:
        self.weights, self.generators = weights, generators
        self.number = current_rank().rank
        self.ordered: Future[Rollout] | None = None
        torch.manual_seed(seed)
        self.model = make_model()
        weights.publish(self.model.state_dict(), version=0)  # After a restart it is ignored.

    @endpoint
    def train(self, lighthouse: roost.ft.Lighthouse, steps: int, die_at: int | None) -> None:
        model = self.model
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.99))
        with lighthouse.join(self.number):
            state = {"optimizer": optimizer}
            replica = roost.ft.Replica(model, state, shares=LEARNERS, batch="elastic")
            for step in replica.steps(steps):
                for share in step.shares():
                    if step.number == die_at:
                        die()
                    share.backward(grpo_loss(model, self.next_rollout(replica.completed)))
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                if not step.replaying:
                    self.weights.publish(model.state_dict(), version=step.number)

    def next_rollout(self, version: int) -> Rollout:
        """One more is always on order, so that a generator works while this learner does."""
        while True:
            due, self.ordered = self.ordered, self.generators.generate.choose()
            with contextlib.suppress(SupervisionError):  # Its generator has died.
                if due is not None and (rollout := due.get()).version >= version - MAX_LAG:
                    return rollout


def main(steps: int, seed: int, kill: bool) -> None:
    procs = this_host().spawn_procs(
        {"n": LEARNERS + GENERATORS + 1},
        preload=["roost.ft", "roost.tensor", "transformers.models.llama.modeling_llama"],
        env={"OMP_NUM_THREADS": "1"},
        restart=Restart(),
    )
    weights, lighthouse = roost.tensor.Weights(), roost.ft.Lighthouse(LEARNERS)
    last = procs.slice(n=LEARNERS + GENERATORS)
    scorer = last.spawn("scorer", Scorer)
    evaluator = last.spawn("evaluator", Evaluator, weights, scorer)
    middle = procs.slice(n=slice(LEARNERS, LEARNERS + GENERATORS))
    generators = middle.spawn("generators", Generator, weights, scorer)
    learners = procs.slice(n=slice(LEARNERS)).spawn("learners", Learner, weights, generators, seed)

    async def report(at_least: int) -> None:
        version, reward = await evaluator.evaluate.call_one(at_least)
        print(f"step {version}: held-out reward {reward:.3f}", flush=True)

    async def watch() -> None:
        for eighth in range(1, 9):
            await report(steps * eighth // 8)
            if kill and eighth == 3:
                generators.slice(n=0).crash.broadcast()

    async def keep_training(n: int) -> None:
        die_at = steps // 5 if kill and n == 0 else None
        while True:
            try:
                return await learners.slice(n=n).train.call_one(lighthouse, steps, die_at)
            except SupervisionError:  # The next call waits for the restart.
                die_at = None

    async def run() -> None:
        await report(0)
        await asyncio.gather(watch(), *map(keep_training, range(LEARNERS)))

    asyncio.run(run())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="GRPO with fault-tolerant learners.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    parser.add_argument("--kill", action="store_true", help="kill a learner and a generator")
    main(**vars(parser.parse_args()))
