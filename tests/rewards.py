"""Rewards, judges on loopback, and GRPO written out one sample at a time."""

import json
import random
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers import AutoTokenizer

from regraft.data.rows import short_hash
from regraft.objectives.rl.store import PromptStore

from reference import steps_of_adam, with_adapter
from servers import serve

LETTERS = "def letters(prediction, reference):\n    return sum(map(str.isalpha, prediction)) / 10\n"


def letters(text):
    return sum(map(str.isalpha, text)) / 10


def function(source, name="letters"):
    Path(f"{name}.py").write_text(source)
    return f"{name}.py:{name}"


def prompt_rows(count, start=0):
    return [{"prompt": f"is {n}{' really' * (n % 3)} even?\n"} for n in range(start, start + count)]


@torch.no_grad()
def plain_sample(model, prompt, seed, room, temperature, stop_ids):
    """Token by token, with no cache and no batch."""
    answer = []
    while len(answer) < room and not {*answer[-1:]} & {*stop_ids}:
        sums = (model(torch.tensor([prompt + answer])).logits[0, -1].double() / temperature).softmax(0).cumsum(0)
        answer.append(int((sums <= random.Random(f"{seed}/{len(answer)}").random()).sum()))
    return answer


def token_log_probs(model, prompt, answer, temperature=1.0):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(answer)), answer]


def plain_grpo(run, reward=letters):
    """The weights, each step's loss and gradient norm, and each step's figures. The reference is a second model."""
    model = with_adapter(run.base.folder, run.folder.initial_adapter, is_trainable=True)
    reference, store, rl = (
        with_adapter(run.base.folder, run.folder.initial_adapter),
        PromptStore(run.data.folder),
        run.config.rl,
    )
    decode, stop_ids = (
        AutoTokenizer.from_pretrained(run.folder.initial_adapter).decode,
        run.data.summary.vocabulary.stop_ids,
    )
    order, figures = run.plan.batch_order(store), []

    def loss_at(step):
        samples = []
        for row in order.positions(step):
            prompt, seeds = (
                store[row].input_ids,
                [[run.plan.seed, step, store.row(row).row.id, n] for n in range(rl.group_size)],
            )
            answers = [
                plain_sample(model, prompt, short_hash(seed), rl.max_new_tokens, rl.temperature, stop_ids)
                for seed in seeds
            ]
            scores = [reward(decode([one for one in answer if one not in stop_ids])) for answer in answers]
            samples += [
                (prompt, *one, (one[1] - fmean(scores)) / (stdev(scores) + 1e-4))
                for one in zip(answers, scores, strict=True)
            ]
        own, other = (
            torch.cat([token_log_probs(one, *sample[:2], rl.temperature) for sample in samples])
            for one in (model, reference)
        )
        advantages = torch.tensor([advantage for _, answer, _, advantage in samples for _ in answer])
        divergences = (other.detach() - own).exp() - (other.detach() - own) - 1
        seen = {"reward": fmean(one[2] for one in samples), "length": len(own) / len(samples)}
        figures.append(seen | {"entropy": -own.mean().item(), "kl": divergences.mean().item()})
        return ((own - own.detach()).exp() * (rl.kl * divergences - advantages)).mean()

    return *steps_of_adam(run, model, loss_at), figures


@contextmanager
def serve_judge(decide):
    """`decide(question)` gives a reply's text, or a whole response. Yields the settings, and its requests."""
    requests = []

    def respond(path, request):
        requests.append(body := json.loads(request.body) | {"path": path, "key": request.headers.get("Authorization")})
        reply = decide(json.loads(body["messages"][-1]["content"]))
        choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
        return reply if isinstance(reply, tuple) else (200, {}, json.dumps({"choices": [choice]}).encode())

    with serve(respond) as url:
        settings = {"url": f"{url}/v1", "model": "wise", "rubric": "The answer must be the reference."}
        yield {f"evaluate.judge.{key}": value for key, value in settings.items()}, requests


def by_the_reference(question):
    right = [question[key].strip() == question["reference"] for key in ("answer_a", "answer_b")]
    return f"Let me see.\n**Verdict: {'tie' if right[0] == right[1] else 'AB'[right[1]]}**"
