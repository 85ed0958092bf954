"""How a text becomes a vector: the words around it, its length limit, and the pooling."""

from collections.abc import Sequence

from regraft.config.embedding import INSTRUCTION_SLOT, SolvedExample
from regraft.models.sentence_files import SentenceSettings

IN_CONTEXT_TOKENS = ["<instruct>", "<query>", "<response>"]
IN_CONTEXT_PROMPT, IN_CONTEXT_ENDING = f"<instruct>{INSTRUCTION_SLOT}\n<query>", "\n<response>"


class EmbeddingFormat(SentenceSettings):
    max_length: int
    appends_stop: bool = False
    """Whether a stop token is to end every text. A model made for embedding keeps its tokenizer's own way."""
    instruction: str | None = None
    """For queries that bring none."""
    in_context: bool = False
    examples: list[SolvedExample] = []
    """Before every query that has the usual instruction, outside training."""
    dimensions: list[int] = []
    """To which the vectors were trained to be cut."""

    def before_query(self, instruction: str | None = None, solved: Sequence[str] | None = None) -> str:
        """`solved` takes the place of the fixed examples."""
        if solved is None:
            fixed = self.examples if instruction in (None, self.instruction) else []
            solved = [self.solved(example) for example in fixed]
        words = instruction or self.instruction or ""
        if INSTRUCTION_SLOT in self.query_prompt:
            return "".join(solved) + self.query_prompt.replace(INSTRUCTION_SLOT, words)
        return f"{self.query_prompt}{words} " if words else self.query_prompt

    @property
    def by_cosine(self) -> bool:
        return self.normalize or self.similarity == "cosine"

    @property
    def after_query(self) -> str:
        return IN_CONTEXT_ENDING if self.in_context else ""

    def solved(self, example: SolvedExample, instruction: str | None = None) -> str:
        return f"{self.before_query(instruction, [])}{example.query}{self.after_query}{example.response}\n\n"

    def for_passages(self) -> "EmbeddingFormat":
        """Without what only queries see, so that a corpus is not embedded again when that changes."""
        for_queries = {"query_prompt", "instruction", "in_context", "examples", "dimensions"}
        return EmbeddingFormat(**self.model_dump(exclude=for_queries))

    def for_sentence_transformers(self) -> SentenceSettings:
        shared = self.model_dump(include=set(SentenceSettings.model_fields))
        return SentenceSettings(**shared | {"query_prompt": self.before_query()})
