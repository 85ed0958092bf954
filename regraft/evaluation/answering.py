"""Answers rows that have no reference, in the format that the model was trained on. The child's side."""

from collections.abc import Iterator

from regraft.data.asking import Asker
from regraft.evaluation.generation import generate
from regraft.evaluation.jobs import Advance
from regraft.evaluation.loaded import LoadedModel
from regraft.evaluation.path_check import choose_path
from regraft.evaluation.predicting import Prediction, PredictionJob, Predictions
from regraft.models.card import PromptFormat


def answer_all(job: PredictionJob) -> Iterator[Advance]:
    loaded, card = LoadedModel(job.contestant), job.contestant.card
    untrained = PromptFormat(task="chat" if loaded.tokenizer.chat_template else "completion")
    asker = Asker(card.prompt_format if card else untrained, lambda asked: loaded.encoder(asked, max_length=2**62))
    prompts = [asker.prompt_ids(question.given, question.origin) for question in job.questions]
    found: dict[int, Prediction] = {}
    for batch in generate(
        choose_path(loaded.model, prompts), prompts, job.max_new_tokens, loaded.stop_ids(asker.encoder)
    ):
        for position, answer in batch.items():
            text = asker.encoder.codec.decode(answer.ids)
            found[position] = Prediction(
                input=job.questions[position].given, prediction=text, cut_short=answer.cut_short
            )
        yield Advance(done=len(found), total=len(prompts), note="answers")
    Predictions(predictions=[found[position] for position in range(len(prompts))]).save(job.out)
