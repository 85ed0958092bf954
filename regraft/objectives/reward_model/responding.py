"""A reward model behind `regraft serve`."""

from regraft.inference.loading import LoadedModel
from regraft.inference.prediction import Asked
from regraft.inference.scheduling import Pooled
from regraft.objectives.reward_model.scoring import Runner
from regraft.objectives.reward_model.serving import as_a_row
from regraft.serving.responding import (
    ACCEPTED,
    ORIGIN,
    Answer,
    Call,
    Events,
    Hosting,
    Responder,
    TooLongError,
    finished,
)


def responder(loaded: LoadedModel, hosting: Hosting) -> Responder:
    runner = Runner(loaded)

    @Pooled
    def score(rows: list[Asked]) -> list[Answer]:
        sequences = [runner.tokens_of_row(as_a_row(one), ORIGIN) for one in rows]
        if (longest := max(map(len, sequences))) > hosting.most_tokens:
            raise TooLongError(f"It has {longest:,} tokens, but this server takes {hosting.most_tokens:,}. Shorten it.")
        found = zip(sequences, runner.head(sequences), strict=True)
        return [Answer(scores={"reward": reward}, prompt_tokens=len(tokens)) for tokens, reward in found]

    def respond(call: Call) -> Events:
        answers = score([Asked(given=given, origin=ORIGIN) for given in call.inputs])
        yield ACCEPTED
        yield finished(*answers)

    return Responder(("classify",), respond, Call(route="classify", inputs=[runner.example]))
