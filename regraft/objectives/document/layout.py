"""Reads a question with its answer, or a passage that has not been asked about yet."""

from regraft.data.formats import Pair
from regraft.data.rows import Cells, Fields, RowError, as_text, with_plain_names
from regraft.objectives.document.passages import ANSWER, PASSAGE, QUESTION


class QuestionLayout:
    def read(self, fields: Fields, /) -> Pair:
        inputs, answer = self.cells(fields)
        return Pair(list(inputs.values()), "".join(inputs.values()), answer or "")

    def cells(self, fields: Fields, /) -> Cells:
        plain = with_plain_names(fields)
        if not (column := next((name for name in (QUESTION, PASSAGE) if name in plain), None)):
            raise RowError(f"beside documents, a row needs a '{QUESTION}' and an '{ANSWER}'. Add them, or remove it")
        return Cells({column: as_text(plain[column])}, as_text(plain.get(ANSWER)))
