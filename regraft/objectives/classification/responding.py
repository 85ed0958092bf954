"""A classifier behind `regraft serve`. On the routes for text it gives its label, as a completion model would."""

from regraft.errors import InputError
from regraft.inference.loading import LoadedModel
from regraft.inference.prediction import Asked
from regraft.inference.scheduling import Pooled
from regraft.objectives.classification.layout import LabelLayout
from regraft.objectives.classification.scoring import Runner
from regraft.objectives.classification.serving import Label, texts_of
from regraft.serving.responding import ACCEPTED, ORIGIN, Answer, Call, Events, Responder, finished


def responder(loaded: LoadedModel) -> Responder:
    layout, runner = LabelLayout(loaded.prompt_format, "the model's data"), Runner(loaded)

    @Pooled
    def classify(rows: list[list[str]]) -> list[Answer]:
        answers = []
        for probabilities, tokens in (row for found, _ in runner.run(rows) for row in found):
            label = Label.of(runner.classifier.decide(probabilities), runner.classifier.is_multi_label)
            stated = label.model_dump(include={"label", "confidence", "scores"})
            answers.append(Answer(text=label.prediction, prompt_tokens=len(tokens), **stated))
        return answers

    def respond(call: Call) -> Events:
        if call.tools:
            raise InputError("A classifier calls no tools. Remove 'tools'.")
        rows = [texts_of(layout, Asked(given=given, origin=ORIGIN)) for given in call.texts]
        yield ACCEPTED
        answers = classify(rows)
        yield {"text": answers[0].text}
        yield finished(*answers)

    probe = Call(route="classify", inputs=[dict.fromkeys(layout.columns, "Hello")])
    return Responder(("classify", "chat/completions", "completions"), respond, probe)
