"""Creates the adapter that training starts from."""

import peft
import torch

from regraft.errors import InputError, first_line
from regraft.models import embeddings
from regraft.models.card import CARD
from regraft.models.jobs import PARAMETER_COUNTS, AdapterJob, ParameterCounts
from regraft.models.loading import Model
from regraft.models.mapped import MappedModel
from regraft.models.tokenizer import load_tokenizer
from regraft.models.trained_rows import TrainedRows, save_trained_rows


def create_adapter(job: AdapterJob) -> None:
    base = job.base
    tokenizer = load_tokenizer(base.folder, base.trust_remote_code, job.card.vocabulary.new_tokens)
    if job.card.prompt_format.chat_template:
        tokenizer.chat_template = job.card.prompt_format.chat_template
    model = MappedModel(base.folder, None, base.trust_remote_code, job.out.parent).model
    embeddings.grow_tables(model, len(tokenizer))
    embeddings.start_rows(model, _old_spellings(job, tokenizer.get_vocab()))
    model = _add_lora(model, job)
    model.save_pretrained(job.out, save_embedding_layers=False)
    (job.out / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    tokenizer.save_pretrained(job.out)
    job.card.save(job.out / CARD)
    # The base may itself be a model that regraft trained.
    save_trained_rows(job.out, TrainedRows(job.data).hashes, TrainedRows(base.folder).hashes)
    trainable, total = model.get_nb_trainable_parameters()
    ParameterCounts(trainable=trainable, total=total).save(job.out / PARAMETER_COUNTS)


def _old_spellings(job: AdapterJob, vocabulary: dict[str, int]) -> dict[int, list[int]]:
    original = load_tokenizer(job.base.folder, job.base.trust_remote_code)
    known = original.get_vocab()
    added = [token for token in job.card.vocabulary.new_tokens if token not in known]
    return {vocabulary[token]: original.encode(token, add_special_tokens=False) for token in added}


def _add_lora(model: Model, job: AdapterJob) -> Model:
    trained_ids = job.card.vocabulary.trained_ids
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=job.lora.rank,
        lora_alpha=int(job.lora.alpha) if job.lora.alpha.is_integer() else job.lora.alpha,  # type: ignore[arg-type]
        lora_dropout=job.lora.dropout,
        target_modules=job.lora.targets,
        exclude_modules=_read_by_kernels(model) if job.lora.targets == "all-linear" else None,
        # Both tables are named: given a plain list, PEFT leaves the rows of an untied head untrained.
        trainable_token_indices=dict.fromkeys(embeddings.table_names(model), trained_ids) if trained_ids else None,
    )
    torch.manual_seed(job.seed)
    try:
        model = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"lora.targets: PEFT cannot adapt these layers: {first_line(error)}. List others.") from None
    saved, pin = model.peft_config["default"], job.base.pin
    saved.base_model_name_or_path = pin.source
    saved.revision = pin.revision if pin.on_hub else None
    return model


def _read_by_kernels(model: Model) -> list[str] | None:
    """Mamba reads these weights without calling their layers, so LoRA on them would do nothing."""
    mixers = [name for name, module in model.named_modules() if type(module).__name__.endswith("Mixer")]
    return [f"{name}.{layer}" for name in mixers for layer in ("out_proj", "dt_proj")] or None
