"""Preference rows, and their losses written out one row at a time."""

import math

import torch
from torch.nn.functional import logsigmoid

from regraft.objectives.preference.store import MISMATCHED, PreferenceStore

from reference import steps_of_adam, with_adapter
from tiny import parity_rows


def pair_rows(count, start=0):
    """The wrong answer is the longer in every other row."""
    other = {"yes": "no, odd", "no, odd": "yes"}
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other[row["completion"]]}
        for row in parity_rows(count, start)
    ]


def thumb_rows(count, start=0):
    """One in three is good."""
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if number % 3 else "chosen"], "label": not number % 3}
        for number, row in enumerate(pair_rows(count, start))
    ]


def log_prob(model, example):
    ids, labels = torch.tensor([example.input_ids]), torch.tensor([example.labels])
    return -model(input_ids=ids, labels=labels).loss * example.label_count


def step_loss(run, model, reference, rows, kto_weights=(1, 1)):
    """`reference` is a second model."""
    store, settings = PreferenceStore(run.data.folder), run.config.preference

    def ratio(example):
        return log_prob(model, example) - log_prob(reference, example).detach()

    answers = [(store.sequence(row, 0), store.sequence(row, 1)) for row in rows]
    by_kto = [row for row, pair in zip(rows, answers, strict=True) if settings.loss == "kto" or not all(pair)]
    kl = max(0, sum(ratio(store.sequence(row, MISMATCHED)).item() for row in by_kto) / max(1, len(by_kto)))
    terms = []
    for row, (good, bad) in zip(rows, answers, strict=True):
        if row not in by_kto:
            terms.append(_pair_loss(settings, model, ratio, good, bad))
            continue
        terms += [kto_weights[0] * (1 - torch.sigmoid(settings.beta * (ratio(good) - kl)))] if good else []
        terms += [kto_weights[1] * (1 - torch.sigmoid(settings.beta * (kl - ratio(bad))))] if bad else []
    goods, weight = [good for good, _ in answers if good], settings.sft_weight or float(settings.loss == "orpo")
    supervised = sum(-log_prob(model, good) for good in goods) / max(1, sum(good.label_count for good in goods))
    return sum(terms) / len(terms) + weight * supervised


def _pair_loss(settings, model, ratio, good, bad):
    beta = settings.beta
    if settings.loss == "dpo":
        return -logsigmoid(beta * (ratio(good) - ratio(bad)))
    if settings.loss == "ipo":
        return (ratio(good) / good.label_count - ratio(bad) / bad.label_count - 1 / (2 * beta)) ** 2
    ours, theirs = (log_prob(model, one) / one.label_count for one in (good, bad))
    if settings.loss == "simpo":
        return -logsigmoid(beta * (ours - theirs) - settings.margin)
    return -beta * logsigmoid(ours - torch.log(1 - math.e**ours) - theirs + torch.log(1 - math.e**theirs))


def plain_preference_training(run, kto_weights=(1, 1)):
    """The weights, and each step's loss and gradient norm."""
    model = with_adapter(run.base.folder, run.folder.initial_adapter, is_trainable=True)
    reference = with_adapter(run.base.folder, run.folder.initial_adapter)
    order = run.plan.batch_order(PreferenceStore(run.data.folder))
    return steps_of_adam(run, model, lambda step: step_loss(run, model, reference, order.positions(step), kto_weights))
