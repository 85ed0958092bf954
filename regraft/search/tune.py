"""`regraft tune`: times engine settings within a budget, and writes the fastest that fit this machine."""

import json
import logging
import math
import os
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import Any

import regraft
from regraft.config.search_space import DEEPSPEED, ENGINE_KEYS, SWITCHES, Choices, tune_space
from regraft.errors import InputError, RegraftError
from regraft.records import StoredRecord, digest, write_atomically
from regraft.runs.run import Run, ready_for_training
from regraft.search.trials import (
    Search,
    Trial,
    TrialLog,
    all_failed,
    as_sections,
    best_of,
    failure_of,
    recorded,
    write_layer,
)
from regraft.search.tune_candidates import (
    STAGE,
    ZERO,
    Candidate,
    HillClimb,
    configured,
    default_space,
    expand,
    setup_to_survey,
    setup_with,
    speed_of,
)
from regraft.system import hardware
from regraft.system.hardware import main_memory, process_limits
from regraft.system.jobs import JobGroup, without_standby
from regraft.training.launch import MemorySurvey, Timing, TimingJob, survey, time_steps

log = logging.getLogger(__name__)

# "auto" steps: enough for so many tokens on each process, within these bounds.
_TIMED_TOKENS, _FEWEST_STEPS, _MOST_STEPS = {"cpu": 2_000, "cuda": 200_000}, 3, 20
# The rest of the budget is for measuring the leaders again.
_SHARE_FOR_NEW_TRIALS = 0.8
_REMEDY = "Widen tune.space, raise tune.trial_minutes and tune.budget_minutes, or mend the cause. Then run it again."
_JSON = "deepspeed.json"


def find_fastest(run: Run, trial_log: TrialLog) -> Trial:
    """Goes on from the trials in the trial log. A search that has ended within the same limits takes no time."""
    limits = digest(run.config.tune.model_dump(include={"trial_minutes", "budget_minutes", "exhaustive"}))
    if trial_log.entries.concluded_under != limits:
        if trial_log.entries.basis != run.data.summary.tokens_digest:  # Speeds on other rows cannot be compared.
            trial_log.start_afresh(basis=run.data.summary.tokens_digest)
        _Searcher(run.model_copy(update={"place": trial_log.search.workplace("")}), trial_log).search()
    if (best := best_of(trial_log.trials, speed_of)) is None:
        failure = all_failed(trial_log.trials, _REMEDY)
        trial_log.start_afresh()  # Otherwise the next attempt would find them finished, whatever has been mended.
        raise failure
    if trial_log.entries.concluded_under != limits:
        trial_log.amend(concluded_under=limits)
        trial_log.search.clear_workplaces()
    return best


class _Searcher:
    def __init__(self, run: Run, trial_log: TrialLog) -> None:
        self._run, self._trial_log, self._limits = run, trial_log, run.config.tune
        ready_for_training(run)
        self._survey = self._take_survey()

    def search(self) -> None:
        given = tune_space(self._run.config)
        space = given if given.axes else default_space(self._run, self._survey)
        candidates, pruned = expand(self._run, space, self._survey)
        if not candidates:
            name, reason = next(iter(pruned.items()))
            raise InputError(
                f"tune.space has no combination to try. Add valid ones that need less memory. Of {name}: {reason}"
            )
        log.info("Tuning: %d of %d combinations are valid, distinct and may fit.", len(candidates), space.size)
        self._trial_log.amend(pruned=pruned, trials=self._that_stand())
        while candidate := self._next(candidates):
            self._try(candidate)

    def _take_survey(self) -> MemorySurvey:
        job, job_group = self._run.train_job.model_copy(update={"setup": setup_to_survey(self._run)}), JobGroup()
        minutes = max(self._limits.trial_minutes, self._limits.budget_minutes)
        try:
            with without_standby(), job_group.closing_after(60 * minutes):
                return survey(job)
        except RegraftError:
            if job_group.is_closed:
                raise RegraftError(
                    f"The model did not load in {minutes:g} minutes. Raise tune.budget_minutes."
                ) from None
            raise

    def _that_stand(self) -> list[Trial]:
        """Without those that ran out of time and would now get more."""
        return [
            trial
            for trial in self._trial_log.trials
            if trial.status != "timed_out" or trial.figures["time_limit"] + 1 >= self._time_limit()
        ]

    def _next(self, candidates: list[Candidate]) -> Candidate | None:
        climb, budget = HillClimb(candidates, self._trial_log.trials), 60 * self._limits.budget_minutes
        has_leader = best_of(self._trial_log.trials, speed_of) is not None
        new = climb.next_new(self._limits.exhaustive)
        if new and self._spent() < budget * (_SHARE_FOR_NEW_TRIALS if has_leader else 1):
            return new
        if self._spent() < budget and (again := climb.next_again()):
            return again
        if new or climb.next_again():
            log.warning("tune.budget_minutes is spent before the search's end. With more, it goes on from here.")
        return None

    def _spent(self) -> float:
        return sum(trial.seconds for trial in self._trial_log.trials)

    def _time_limit(self) -> float:
        return min(60 * self._limits.trial_minutes, 60 * self._limits.budget_minutes - self._spent())

    def _try(self, candidate: Candidate) -> None:
        new = Trial(name=candidate.name, choices=candidate.choices)
        before, started = next((one for one in self._trial_log.trials if one.name == new.name), new), monotonic()
        figures = before.figures | {"estimated_memory": candidate.estimate.memory, "time_limit": self._time_limit()}
        trial = self._measured(candidate, before.model_copy(update={"figures": figures}))
        self._trial_log.record(trial.model_copy(update={"seconds": before.seconds + monotonic() - started}))
        log.info("%s: %s", trial.name, trial.cause or f"{trial.measured[-1]:,.0f} tokens/s.")

    def _measured(self, candidate: Candidate, trial: Trial) -> Trial:
        job_group, seconds = JobGroup(), trial.figures["time_limit"]
        try:
            with without_standby(), job_group.closing_after(seconds):
                timing = time_steps(self._job(candidate))
        except RegraftError as error:
            if not job_group.is_closed:
                return trial.ended(*failure_of(error))
            if trial.measured and seconds < 60 * self._limits.trial_minutes:
                return trial  # The budget has ended, and its first measurement stands.
            return trial.ended("timed_out", f"It had not finished after {seconds:,.0f} s, and was ended.")
        return _with_timing(trial, timing, wants_compiling=candidate.estimate.setup.compile is True)

    def _job(self, candidate: Candidate) -> TimingJob:
        """Every trial takes the same batches. The heaviest comes first, so that the peak of memory is the run's."""
        found, steps = self._survey, self._limits.steps
        if steps == "auto":
            wanted = _TIMED_TOKENS[found.device_type] * self._run.setup.ranks / found.step_tokens
            steps = min(_MOST_STEPS, max(_FEWEST_STEPS, math.ceil(wanted)))
        return TimingJob(
            training=self._run.train_job.model_copy(update={"setup": candidate.estimate.setup}),
            warm_up=[found.heaviest_step, *([1] if found.device_type == "cuda" else [])],
            timed=list(range(1, steps + 1)),
        )


def _with_timing(trial: Trial, timing: Timing, wants_compiling: bool) -> Trial:
    if wants_compiling and not timing.engine_settings.compiled:
        return trial.ended("invalid", "This model cannot be compiled here.")
    peak = max(timing.peak_memory, trial.figures.get("peak_memory", 0))
    return trial.having(timing.tokens_per_second, peak_memory=peak, loss=timing.loss).ended("ok")


class TuneResult(StoredRecord):
    tune_dir: Path
    config_file: Path
    deepspeed_file: Path
    mlflow_run_id: str
    reused: bool
    best: dict[str, Any]
    trials: list[dict[str, Any]]
    pruned: list[dict[str, str]]


def tune_of(run: Run) -> Search:
    config, train = run.config, run.config.train
    engine = {key: getattr(train, key.removeprefix("train.")) for key in (*ENGINE_KEYS, *SWITCHES, DEEPSPEED)}
    if train.cuda_graphs:  # Searches from before this setting keep their key.
        del engine["train.cuda_graphs"]
    adapter = {key: value for key, value in config.lora.identity().items() if key not in ("alpha", "lr_ratio")}
    model = run.base.pin.revision, run.plan.precision, config.model.quantization, adapter, config.model.new_tokens
    software = regraft.__version__, *map(metadata.version, ("torch", "transformers", "deepspeed"))
    key = digest(model, _data_shape(run), _hardware(), run.setup.ranks, software, engine, config.tune.space)
    return Search(model=config.name, kind="tune", key=digest(key, config.tune.steps))


def _data_shape(run: Run) -> list[object]:
    """To the nearest power of two, so that a night's new rows seldom call for a new search."""
    counts, longest = run.data.summary.counts, run.row_sizes.longest
    lengths = counts.train_tokens / counts.train_sequences, counts.label_tokens / counts.train_sequences, longest
    return [
        run.plan.batch_size,
        [round(math.log2(length or 1)) for length in lengths],
        run.objective.stated_settings(run.config),
    ]


def _hardware() -> list[object]:
    if hardware.gpu_count():
        return [hardware.device_names(), round(hardware.gpu_memory() / 2**30)]
    threads = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
    return [hardware.device_names(), threads, round(main_memory() / 2**29), process_limits()]


def tune(run: Run, again: bool = False) -> TuneResult:
    search = tune_of(run)
    with recorded(search, _metrics, again) as (trial_log, recorder):
        before = trial_log.entries.revision
        best = find_fastest(run, trial_log)
        _write_winner(search, run, best)
        result = TuneResult(
            tune_dir=search.folder,
            config_file=search.best,
            deepspeed_file=search.folder / _JSON,
            mlflow_run_id=recorder.tracker.run_id,
            reused=trial_log.entries.revision == before,
            best=_shown(best),
            trials=list(map(_shown, trial_log.trials)),
            pruned=[{"name": name, "reason": reason} for name, reason in trial_log.entries.pruned.items()],
        )
        result.save(search.folder / "result.json")
        recorder.name_best(best, [result.config_file, result.deepspeed_file])
    log.info("The fastest settings are %s, at %s tokens/s.", best.name, f"{speed_of(best):,.0f}")
    return result


def with_settings(run: Run, choices: Choices) -> Run:
    return run.model_copy(update={"setup": setup_with(run, choices)})


def _write_winner(search: Search, run: Run, best: Trial) -> None:
    train = configured(run.config, best.choices).shareable()["train"]
    present, removed = _apart_from_nulls(train["deepspeed"] or {}, "deepspeed")
    write_atomically(search.folder / _JSON, json.dumps(present, indent=2) + "\n")
    chosen = {key for key in best.choices if not key.startswith(DEEPSPEED)} | (
        {ZERO} if STAGE in best.choices else set()
    )
    own = as_sections({key: train[key.removeprefix("train.")] for key in sorted(chosen)}).get("train", {})
    # A layer leaves the keys that it does not name, so those that the winner goes without are named.
    sections = {"train": own | {"tune": False, "deepspeed": _JSON} | dict.fromkeys(removed)}
    write_layer(search.best, sections, f"The fastest of regraft tune on {hardware.device_names()[0]}: {best.name}")


def _apart_from_nulls(settings: dict[str, Any], prefix: str) -> tuple[dict[str, Any], list[str]]:
    """The settings without their nulls, and the dotted keys of those."""
    present, removed = {}, []
    for name, value in settings.items():
        if value is None:
            removed.append(f"{prefix}.{name}")
        elif isinstance(value, dict):
            present[name], inner = _apart_from_nulls(value, f"{prefix}.{name}")
            removed += inner
        else:
            present[name] = value
    return present, removed


def _shown(trial: Trial) -> dict[str, Any]:
    memory = {name: trial.figures.get(name) for name in ("peak_memory", "estimated_memory")}
    return {
        **trial.model_dump(include={"name", "status", "cause", "seconds"}),
        "tokens_per_second": speed_of(trial) if trial.status == "ok" else None,
        **{name: size and round(size) for name, size in memory.items()},
        "measurements": trial.measured,
        "loss": trial.figures.get("loss"),
        "settings": trial.choices,
    }


def _metrics(trial: Trial) -> dict[str, float]:
    memory = {f"{name}_gib": size / 2**30 for name, size in trial.figures.items() if name.endswith("_memory")}
    return memory | ({"tokens_per_second": speed_of(trial)} if trial.status == "ok" else {})
