"""Refuses a run that would learn nothing, or give away rows that the config keeps private."""

from regraft.config import Config
from regraft.data.embedding.groups import GroupStore
from regraft.errors import InputError


def check_trainable(config: Config, store: GroupStore) -> None:
    _require_negatives(config, store)
    _keep_rows_out_of_the_model(config)


def _require_negatives(config: Config, store: GroupStore) -> None:
    settings = config.embedding
    has_own = settings.group_size > 1 and (settings.mine_negatives or store.index["negatives"].any())
    can_share = settings.in_batch_negatives and store.index["shares"].any() and len(store.passages) > 1
    if not (has_own or (can_share and min(config.train.batch_size, max(map(len, store.pools()))) > 1)):
        raise InputError(
            "No query would have a negative, so nothing could be learnt. Give the rows negatives, set "
            "embedding.mine_negatives, or use in-batch negatives with several rows in a file and in a batch."
        )


def _keep_rows_out_of_the_model(config: Config) -> None:
    settings = config.embedding
    if (
        not config.evaluate.log_text
        and settings.in_context
        and settings.examples
        and isinstance(settings.examples, int)
    ):
        raise InputError(
            "evaluate.log_text is false, but the model's fixed examples would be training rows, and go to MLflow with "
            "it. List your own in embedding.examples, or set it to 0."
        )
