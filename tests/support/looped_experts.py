"""A model with code of its own, in the older style of mixture: a list of experts, of which only the chosen ones run."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class LoopedConfig(LlamaConfig):
    model_type = "looped_experts"


class LoopedMixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.hidden_size, 16, bias=False)
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(16))

    def forward(self, hidden):
        share, chosen = self.router(hidden).softmax(-1).max(-1)
        output = torch.zeros_like(hidden)
        for number in chosen.unique().tolist():
            output[chosen == number] = self.experts[number](hidden[chosen == number]) * share[chosen == number, None]
        return output


class LoopedForCausalLM(LlamaForCausalLM):
    config_class = LoopedConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = LoopedMixture(config)
        self.post_init()
