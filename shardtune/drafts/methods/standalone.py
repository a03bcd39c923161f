"""A standalone draft: an ordinary small language model, distilled from the target."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from shardtune.data.tokenizer import load_tokenizer
from shardtune.drafts.layers import complete_config
from shardtune.drafts.loss import Lesson, Prediction, Teacher, lose_on_sum
from shardtune.drafts.method import Method, Pick, Propose, Weights, serve_by_llama_cpp, serve_by_sglang, serve_by_vllm
from shardtune.drafts.rows import Rows
from shardtune.drafts.settings import DEFAULTS, DraftSettings
from shardtune.drafts.target import CachedModel, States, Target
from shardtune.errors import UserError
from shardtune.model.load import choose_auto_class, load_config, load_pretrained, override_config
from shardtune.model.parts import find_layers, has_experts
from shardtune.options.model import LoadOptions


class Standalone(Method):
    teachers: ClassVar = ("online", "states", "sparse")
    defaults: ClassVar = DEFAULTS["standalone"]
    engines: ClassVar = {
        "vLLM": serve_by_vllm("draft_model"),
        "SGLang": serve_by_sglang("STANDALONE"),
        "llama.cpp": serve_by_llama_cpp("simple"),
    }

    def __init__(self, model: Any, settings: DraftSettings, target: Target) -> None:
        super().__init__({}, settings, target)
        self.own_model = model
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.requires_grad_(not settings.freeze_embeddings)

    @classmethod
    def build(cls, settings: DraftSettings, target: Target) -> Self:
        path, is_random = settings.draft_model_path, settings.draft_random_init or not settings.draft_model_path
        if settings.freeze_embeddings and (settings.swap_vocabulary or is_random):
            raise UserError("--freeze_embeddings would freeze random rows. Drop it, or start from a trained draft.")
        if path and not is_random:
            return cls.load(path, settings, target)
        if path:
            if "draft_layers" in settings.given:
                raise UserError("--draft_model_path brings its own layers. Change them with --draft_config.")
            config = load_config(LoadOptions(model_name_or_path=path, trust_remote_code=settings.trust_remote_code))
        else:
            config = transformers.LlamaConfig(**complete_config(target.describe_shape()))
            config.num_hidden_layers = settings.draft_layers
        config.get_text_config().pad_token_id = None  # it may lie beyond the target's table
        config = override_config(config, settings.draft_config | {"vocab_size": len(target.head)})
        model = choose_auto_class(config).from_config(config, dtype=torch.float32)
        _take_special_ids(model, target)
        return cls(model, settings, target)

    @classmethod
    def load(cls, path: str, settings: DraftSettings, target: Target) -> Self:
        model = load_pretrained(LoadOptions(model_name_or_path=path, trust_remote_code=settings.trust_remote_code))
        if has_experts(model):
            raise UserError(f"{path} is a mixture of experts. A draft must be a dense model.")
        old, new = load_tokenizer(path, settings.trust_remote_code).get_vocab(), target.tokenizer.get_vocab()
        if old != new and not settings.swap_vocabulary:
            raise UserError(
                f"{path} and the target have different tokenizers: {len(new.items() - old.items()):,} of the target's "
                "tokens have another id or none. Choose another draft, or train this one with --swap_vocabulary."
            )
        if old != new:
            _swap_vocabulary(model, old, target)
            model.config.vocabulary_swapped_from = path
        elif len(model.get_input_embeddings().weight) != len(target.head):  # tables are padded to different sizes
            model.resize_token_embeddings(len(target.head))
            if (getattr(model.config, "pad_token_id", None) or 0) >= len(target.head):  # its row is gone
                _take_special_ids(model, target)
        return cls(model, settings, target)

    def list_layers(self) -> list[nn.Module]:
        return find_layers(self.own_model)

    def list_models(self) -> list[Any]:
        return [self.own_model]

    def name_weights(self) -> Weights:
        return {}

    def predict(self, rows: Rows, teacher: Teacher) -> list[Prediction]:
        places, head = rows.mine[rows.is_label(rows.mine, 1)], self.own_model.get_output_embeddings()
        with self._view().tap(()) as states:
            self.runners[0].run_model(rows.batch)
        terms = [(states["final"][rows.send(places)], head.weight)]
        if head.bias is not None:
            terms.append((head.bias.new_ones(len(places), 1), head.bias[:, None]))

        def lose(parts: Sequence[Tensor], lesson: Lesson) -> tuple[Tensor, Tensor]:
            return lose_on_sum([self.squashes[0].apply(sum(parts[1:], parts[0]))], lesson)

        return [Prediction(terms, places, places + 1, np.zeros_like(places), np.ones(len(places)), lose)]

    def _view(self) -> Target:
        return dataclasses.replace(self.target, model=self.own_model, config=self.own_model.config)

    def start_decoding(self) -> Propose:
        model = CachedModel(self._view(), most_dropped=1)

        def propose(tokens: list[int], states: States, count: int, pick: Pick) -> None:
            if model.length:  # of the guesses that it has read, those before the newest token were accepted
                num_read, num_wrong = count - 1, max(0, model.length - (len(tokens) - 1))
                model.keep(range(num_read - num_wrong), num_read)
            new = tokens[model.length :]
            for _ in range(count):
                new = [pick(model.feed(new)[0][0])]

        return propose


@torch.no_grad()
def _swap_vocabulary(model: Any, old_ids: dict[str, int], target: Target) -> None:
    """Keep the rows of tokens that are spelt alike, and draw the others as the old ones are distributed."""
    shared = [(index, old_ids[token]) for token, index in target.tokenizer.get_vocab().items() if token in old_ids]
    new_rows, old_rows = torch.tensor(shared, dtype=torch.int64).view(-1, 2).T

    def list_tables() -> list[Tensor]:
        head = model.get_output_embeddings()
        return list(
            dict.fromkeys(t for t in (model.get_input_embeddings().weight, head.weight, head.bias) if t is not None)
        )

    earlier = [table.float().clone() for table in list_tables()]
    model.get_input_embeddings().padding_idx = None
    model.resize_token_embeddings(len(target.head), mean_resizing=False)
    for seed, (table, old) in enumerate(zip(list_tables(), earlier, strict=True)):
        noise = torch.randn(table.shape, generator=torch.Generator().manual_seed(seed))
        table.copy_((old.mean(0) + old.std(0) * noise).index_copy_(0, new_rows, old[old_rows]))
    _take_special_ids(model, target)


def _take_special_ids(model: Any, target: Target) -> None:
    """It gets no pad token: that row would not train, and the target's is often also its end of turn."""
    model.get_input_embeddings().padding_idx = None
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = target.tokenizer.bos_token_id, target.tokenizer.eos_token_id
        config.pad_token_id = None
