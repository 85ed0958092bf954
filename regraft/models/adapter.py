"""Creates the adapter that training starts from."""

from dataclasses import replace

from regraft.lora.adapter import Adapter
from regraft.lora.start import START, Start
from regraft.models import embeddings
from regraft.models.blank import WholeModules, add_blank_adapter
from regraft.models.card import CARD
from regraft.models.heritage import Heritage
from regraft.models.jobs import PARAMETER_COUNTS, AdapterJob, ParameterCounts
from regraft.models.loading import Model
from regraft.models.mapped import MappedModel
from regraft.models.starting import Starter
from regraft.models.tokenizer import load_tokenizer
from regraft.models.trained_rows import TrainedRows, save_trained_rows


def create_adapter(job: AdapterJob) -> None:
    base, heritage = job.base, Heritage(job.parents)
    tokenizer = load_tokenizer(job.tokenizer, base.trust_remote_code, job.card.vocabulary.new_tokens)
    job.card.objective.prepare_tokenizer(tokenizer, job.card.prompt_format)
    model = MappedModel.of(base, None, job.out.parent).model
    embeddings.grow_tables(model, len(tokenizer))
    adapter, start = _started(job, model, heritage, _old_spellings(job, tokenizer.get_vocab()))
    replace(adapter, settings=adapter.settings | base.pin.peft_settings).save(job.out)
    if start != Start():
        start.save(job.out / START)
    tokenizer.save_pretrained(job.out)
    job.card.save(job.out / CARD)
    # The base may itself be a model that regraft trained.
    ancestors = job.data, base.folder, *(parent.folder for parent in job.parents.all)
    save_trained_rows(job.out, *(TrainedRows(folder).hashes for folder in ancestors))
    _count_parameters(model, len(start.stacked_ids)).save(job.out / PARAMETER_COUNTS)


def _started(
    job: AdapterJob, model: Model, heritage: Heritage, spellings: dict[int, list[int]]
) -> tuple[Adapter, Start]:
    trained_ids = sorted({*job.card.vocabulary.trained_ids, *heritage.trained_ids})
    stacked_ids = [token_id for token_id in heritage.token_ids if token_id not in trained_ids]
    whole = WholeModules.of(model, job.lora, heritage.whole_modules, has_rows=bool(trained_ids or stacked_ids))
    heritage.write_into(model, whole.hold)
    embeddings.start_rows(model, spellings)
    if any(map(whole.hold, embeddings.table_names(model))):
        trained_ids = stacked_ids = []
    blank = add_blank_adapter(model, job, whole, stacked_ids + trained_ids)
    return Starter(job, model, blank, heritage).start(stacked_ids)


def _old_spellings(job: AdapterJob, vocabulary: dict[str, int]) -> dict[int, list[int]]:
    original = load_tokenizer(job.tokenizer, job.base.trust_remote_code)
    known = original.get_vocab()
    added = [token for token in job.card.vocabulary.new_tokens if token not in known]
    return {vocabulary[token]: original.encode(token, add_special_tokens=False) for token in added}


def _count_parameters(model: Model, frozen_rows: int) -> ParameterCounts:
    """A whole module counts once, although PEFT keeps the base's beside it."""
    weights = dict(model.named_parameters())
    frozen = sum(frozen_rows * weight.shape[1] for name, weight in weights.items() if "trainable_tokens_delta" in name)
    return ParameterCounts(
        trainable=sum(weight.numel() for weight in weights.values() if weight.requires_grad) - frozen,
        total=sum(weight.numel() for name, weight in weights.items() if ".modules_to_save." not in name) - frozen,
    )
