"""A contestant in memory. Only child processes import this."""

from functools import cached_property

from regraft.config.schema import Dtype
from regraft.data.encoding import Encoder
from regraft.evaluation.contestant import Contestant
from regraft.models.card import PromptFormat
from regraft.models.loading import Model, attach_whole_adapter, best_device, load_model, max_positions
from regraft.models.precision import best_precision
from regraft.models.tokenizer import declared_stop_ids, load_tokenizer


class LoadedModel:
    def __init__(self, contestant: Contestant) -> None:
        self.contestant = contestant
        self.dtype: Dtype = best_precision() if contestant.dtype == "auto" else contestant.dtype
        self.tokenizer = load_tokenizer(contestant.tokenizer_folder, contestant.trust_remote_code)

    @cached_property
    def model(self) -> Model:
        contestant = self.contestant
        model = load_model(contestant.folder, self.dtype, contestant.trust_remote_code, best_device())
        if contestant.adapter is None:
            return model
        adapted = attach_whole_adapter(model, contestant.adapter, len(self.tokenizer), str(contestant.folder))
        return adapted.get_base_model()  # with the LoRA layers in it, and without PEFT's own generation settings

    def encoder(self, prompt_format: PromptFormat, max_length: int) -> Encoder:
        max_length = min(max_length, max_positions(self.model) or max_length)
        return Encoder(self.tokenizer, prompt_format, max_length, self.contestant.new_tokens)

    def stop_ids(self, encoder: Encoder) -> list[int]:
        card = self.contestant.card
        return encoder.stop_ids(card.vocabulary.stop_ids if card else declared_stop_ids(self.contestant.folder))
