"""Who is scored in a run: the candidate, its base, and the champion if there is one."""

import logging

from regraft.errors import InputError, RegraftError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import Exam
from regraft.promotion.candidate import Candidate
from regraft.promotion.locating import Loading, of_published, of_version
from regraft.records import Record
from regraft.tracking.registry import Registry
from regraft.tracking.versions import Version

log = logging.getLogger(__name__)


class Contest(Record):
    champion: Version | None
    """When the contest began."""
    rival: Version | None
    """The version to beat. None stands for the base."""
    contestants: dict[str, Contestant]

    @property
    def titles(self) -> dict[str, str]:
        return {role: contestant.title for role, contestant in self.contestants.items()}


def open_contest(run: Candidate) -> Contest:
    loading = Loading(trust_remote_code=run.base.trust_remote_code)
    candidate = of_published(run.folder.merged, "the candidate", loading)
    untrained = {"title": "the base", "folder": run.base.folder, "content": run.base.pin.revision, "card": None}
    contestants = {"candidate": candidate, "base": candidate.model_copy(update=untrained)}
    standings = Registry(run.origin.name).read()
    rival = champion = standings.champion
    if champion and champion == standings.settled_version(run.origin.run, candidate.content):
        # A repeated run keeps the comparison that made it champion, rather than overwrite it with one against itself.
        rival = standings.versions.get(champion.first_rival or 0)
    if rival:
        try:
            contestants["champion"] = _entered(rival, run.exams, loading)
        except RegraftError as error:
            if rival == champion:
                raise
            log.warning("%s is out of service and left out of the scores: %s", rival.title.capitalize(), error)
            rival = None
    return Contest(champion=champion, rival=rival, contestants=contestants)


def _entered(version: Version, exams: list[Exam], loading: Loading) -> Contestant:
    contestant = of_version(version, loading).model_copy(update={"is_in_service": True})
    for exam in exams:
        usual, *_ = exam.rows.objective.formats_for(contestant, exam).values()
        rows = exam.rows.model_copy(update={"prompt_format": usual})
        try:
            rows.objective.check_references(
                exam.model_copy(update={"rows": rows}), contestant.tokenizer_folder, loading.trust_remote_code
            )
        except InputError as error:
            raise InputError(
                f"In the format of {version.title}, {error.cause}. "
                "Use another metric, or replace the champion without a comparison by 'regraft promote'."
            ) from None
    if not version.model:
        log.warning("What %s was trained on is unknown, so none of its rows can be kept out.", version.title)
    return contestant
