"""An embedder behind `regraft serve`. Only children import this."""

from regraft.errors import InputError
from regraft.inference.loading import LoadedModel
from regraft.inference.scheduling import Pooled
from regraft.objectives.embedding.evaluation import own_embedding_format
from regraft.objectives.embedding.forward import Embedder
from regraft.objectives.embedding.layouts import Text
from regraft.serving.responding import ACCEPTED, Answer, Call, Events, Responder, finished


def responder(loaded: LoadedModel) -> Responder:
    embedder = Embedder(loaded, own_embedding_format(loaded.eval_model))
    width = loaded.model.config.get_text_config().hidden_size

    @Pooled
    def embed(asked: list[tuple[Text, int | None]]) -> list[Answer]:
        tokens = [embedder.tokens(text) for text, _ in asked]
        return [
            Answer(vector=embedder.shortened(vector[None], dimensions)[0].tolist(), prompt_tokens=len(own))
            for vector, own, (_, dimensions) in zip(embedder.embed(tokens).cpu(), tokens, asked, strict=True)
        ]

    def respond(call: Call) -> Events:
        if (call.dimensions or 0) > width:
            raise InputError(f"dimensions: the model's vectors have only {width}. Ask for fewer.")
        yield ACCEPTED
        yield finished(*embed([(Text(str(text), call.as_queries), call.dimensions) for text in call.inputs]))

    return Responder(("embeddings",), respond, Call(route="embeddings", inputs=["Hello"]))
