"""What the writer and the teacher are told. A small model follows solved examples, and hardly any instruction."""

from regraft.config import Config
from regraft.models.metadata import PromptFormat
from regraft.objectives.distillation.views import View, read_context
from regraft.objectives.document.passages import ANSWER, PASSAGE, QUESTION, TITLE

UNKNOWN = "unknown"
NAMES_IN_EXAMPLES = {"karsk", "ilse", "brandt"}
SENTENCE, PHRASE = "sentence", "phrase"
_BUILT = "The Karsk lighthouse was built in 1874 by the engineer Ilse Brandt, after two ferries sank on the reef."
_LAMP = "Its lamp burned whale oil until a diesel generator replaced it."
_LEAVE = "Employees get 26 days of paid leave, which they request from their line manager."
_LIGHTHOUSE, _POLICY = "Karsk lighthouse", "Leave policy"
_WRITTEN = [
    (_LIGHTHOUSE, _BUILT, "Ilse Brandt", "Which engineer built the Karsk lighthouse?"),
    (_POLICY, _LEAVE, "26 days", "How much paid leave does an employee get?"),
    (_LIGHTHOUSE, _LAMP, "whale oil", "What fuel did the lamp of the Karsk lighthouse burn at first?"),
    (_LIGHTHOUSE, _BUILT, "1874", "When was the Karsk lighthouse built?"),
]
_ANSWERED = [
    (_LIGHTHOUSE, f"{_BUILT} {_LAMP}", "Who built the Karsk lighthouse?", "Ilse Brandt", "The engineer {} built it."),
    (_POLICY, _LEAVE, "How much paid leave does an employee get?", "26 days", "An employee gets {} of paid leave."),
    (_LIGHTHOUSE, _LAMP, "What replaced whale oil in the lamp?", "a diesel generator", "It was replaced by {}."),
    (_LIGHTHOUSE, _BUILT, "Why was the lighthouse built?", "two ferries sank on the reef", "It was built after {}."),
]
_STYLES = {
    "short": ("with a few words copied from the text", "in a few words"),
    "sentences": ("from the text alone, and without mentioning the text", "in one or two full sentences"),
}


def writers_view() -> View:
    system = "Write a question about the text that has the given answer. Use the language of the text."
    prompt = f"Topic: {{{TITLE}}}\nText: {{{SENTENCE}}}\nAnswer: {{{PHRASE}}}"
    shots = [dict(zip((TITLE, SENTENCE, PHRASE, QUESTION), one, strict=True)) for one in _WRITTEN]
    return View(prompt_format=_chat(system, prompt, QUESTION), shots=shots)


def teachers_view(config: Config) -> View:
    how, length = _STYLES[config.document.answers]
    system = f"Answer each question {how}. If the text does not say, reply: {UNKNOWN}"
    own = _chat(system, f"{{{PASSAGE}}}\n\nQuestion: {{{QUESTION}}}\nAnswer {length}.", ANSWER)
    shots = [
        {
            TITLE: title,
            PASSAGE: text,
            QUESTION: question,
            ANSWER: short if config.document.answers == "short" else whole.format(short),
        }
        for title, text, question, short, whole in _ANSWERED
    ]
    return View(prompt_format=own.model_copy(update={"context": read_context(config)}), shots=shots)


def _chat(system: str, prompt: str, answer: str) -> PromptFormat:
    plainly = {"enable_thinking": False}
    return PromptFormat(
        task="chat", system=system, prompt=prompt, completion=f"{{{answer}}}", chat_template_args=plainly
    )
