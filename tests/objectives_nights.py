"""Two nights of each objective on a tiny model, as overrides of the small experiment. The second has more rows."""

import re
from contextlib import contextmanager
from pathlib import Path

from classifiers import kind_rows
from embedders import save_sentence_model, topic_rows
from pictures import question_rows, save_image_model
from preferences import pair_rows
from rewards import LETTERS, function, prompt_rows
from teachers import save_teacher, serve_teacher
from tiny import parity_rows, write_jsonl

LABELLED = {"data.prompt": "{text}", "data.completion": "{label}"}
# Six steps teach little, and each night is to end in a promotion.
ANY_MODEL = {"gate.min_gain": -1000, "gate.check_answers": False, "gate.hold_suspicious": False}


def nights_of(rows, settings):
    held_out = {"data.eval": str(write_jsonl(Path("held-out.jsonl"), rows(24, start=100)))}
    files = [write_jsonl(Path(f"night-{count}.jsonl"), rows(count)) for count in (24, 30)]
    return [ANY_MODEL | held_out | settings | {"data.train": str(file)} for file in files]


def encoder():
    return {"model.base": str(save_sentence_model(Path("encoder").absolute()))}


def with_images():
    settings = {"model.base": str(save_image_model(Path("with-images").absolute(), "idefics3"))}
    settings |= {"data.prompt": "{question}", "data.completion": "{answer}", "data.images": "image"}
    return nights_of(lambda count, start=0: question_rows(count // 2, 2, start), settings)


def partly_labelled(count, start=0):
    return [row if start or n % 2 else {"text": row["text"]} for n, row in enumerate(kind_rows(count, start))]


def taught():
    return {"distill.teacher": str(save_teacher(Path("teacher").absolute()))}


def about_rooms(asked):
    """As the writer it asks for a sentence's room, and as the teacher it looks that up."""
    if found := re.search(r"Text: (Room\w+).*\nAnswer: (.*)", asked):
        return f"Where is {found[1]}?"
    room = re.search(r"Question: Where is (\w+)\?", asked)[1]
    return re.search(rf"{room} is at (\w+)", asked)[1]


def documents(server):
    questions = [{"question": f"Which floor has Room{n}?", "answer": f"Floor{n}"} for n in range(12)]
    settings = {"task": "document", "data.eval": str(write_jsonl(Path("questions.jsonl"), questions))}
    for count in (24, 30):
        Path(f"rooms-{count}.txt").write_text("\n\n".join(f"Room{n} is at Floor{n}." for n in range(count)))
    return [ANY_MODEL | settings | server | {"data.train": f"rooms-{count}.txt"} for count in (24, 30)]


NIGHTS = {
    "images": with_images,
    "classification": lambda: nights_of(kind_rows, encoder() | LABELLED | {"task": "classification"}),
    "embedding": lambda: nights_of(topic_rows, encoder() | {"embedding.mine_negatives": 2}),
    "preference": lambda: nights_of(pair_rows, {}),
    "reward_model": lambda: nights_of(pair_rows, {"task": "reward_model"}),
    "rl": lambda: nights_of(prompt_rows, {"rl.rewards": function(LETTERS), "rl.max_new_tokens": 8}),
    # A random teacher never ends an answer, which blocks a student that is judged by its loss.
    "distillation": lambda: nights_of(parity_rows, taught() | {"gate.metric": "rouge_l"}),
    "classifier_student": lambda: nights_of(
        partly_labelled, encoder() | LABELLED | taught() | {"task": "classification"}
    ),
}
OBJECTIVES = [*NIGHTS, "document"]


@contextmanager
def two_nights(objective):
    if objective in NIGHTS:
        yield NIGHTS[objective]()
        return
    with serve_teacher(about_rooms) as (server, _):
        yield documents(server)
