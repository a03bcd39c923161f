"""What `infer.py regenerate` does to its rows: answer a chat turn by turn, or choose among the replies to a prompt."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import peft

from shardtune.data.pictures import Picture
from shardtune.data.template import Message
from shardtune.data.tokenizer import ChatFormat
from shardtune.errors import UserError
from shardtune.files.faults import BadRow
from shardtune.inference.decoding import Reply
from shardtune.inference.load import choose_device, load_trained, unwrap_adapter
from shardtune.inference.prompts import Prompt
from shardtune.inference.regenerate_options import RegenerateOptions
from shardtune.inference.regenerate_rows import Chat
from shardtune.inference.rewards import Rewards
from shardtune.inference.sampler import Sampler
from shardtune.model.fast_path import prove_for_inference
from shardtune.model.parts import count_positions
from shardtune.model.token_losses import TokenLosses
from shardtune.world import World

NOTES = {
    "written": "replies written",
    "cut": "of them cut at --max_new_tokens or the model's last position, and marked is_cut",
    "kept": "kept as they were: tool calls, untrained turns, and those beyond the model's positions",
    "unended": "kept as they were, since the model's own did not end within --max_new_tokens",
    "alike": "rows whose replies all have one reward, so that the best is no better than the others",
    "tied": "rows make no pair, since their replies tie",
    "unscored": "rows left out, since no reward applies to them",
    "unanswered": "prompts left out, since they fill the model's positions or have a weight of 0",
    "bad": "rows skipped as bad",
}
_MICRO_BATCH_TOKENS = 8192


def load_sampler(options: RegenerateOptions, chat_format: ChatFormat, picture: Picture | None) -> Sampler:
    """`picture` is any of the data's. An adapter that acts on its prompt answers through peft's own `generate`."""
    world = World(device=choose_device())
    inner = unwrap_adapter(load_trained(options.replace(has_images=picture is not None)))
    model = TokenLosses(inner.requires_grad_(False), None, options.compute_dtype(world.device), world)
    if model.tower:
        model.tower.largest = picture
    if not isinstance(inner, peft.PeftModel):
        prove_for_inference(model, _MICRO_BATCH_TOKENS)
    return Sampler(model, chat_format, options.max_new_tokens, options.temperature, options.top_p, options.batch_size)


class Rewriter:
    """Adds to `counts` what `NOTES` names."""

    def __init__(
        self, sampler: Sampler, rewards: Rewards | None, options: RegenerateOptions, counts: collections.Counter[str]
    ) -> None:
        self._sampler, self._rewards, self._options, self._counts = sampler, rewards, options, counts
        self._num_positions = count_positions(sampler.model.model) or sys.maxsize

    def rewrite(self, chats: list[Chat], first_row: int) -> list[dict[str, Any]]:
        """Return the rows to write. A row's number fixes its random numbers."""
        numbered = dict(enumerate(chats, first_row))
        return list(self._choose(numbered, self._rewards) if self._rewards else self._answer_turns(numbered))

    def _answer_turns(self, chats: dict[int, Chat]) -> Iterator[dict[str, Any]]:
        """Each turn is answered in the light of the replies that were rewritten before it."""
        turns = {row: self._make_prompts(chat, row, self._list_turns(chat)) for row, chat in chats.items()}
        queue = collections.deque(prompt for own in turns.values() if (prompt := next(own, None)))
        for prompt, (reply,) in self._sampler.stream(queue, 1, self._options.seed):
            row, turn = prompt.key
            self._replace(chats[row], turn, reply)
            if following := next(turns[row], None):
                queue.appendleft(following)  # while the cache still holds the chat
        for chat in chats.values():
            if any(message["role"] == "assistant" for message in chat.messages):
                yield chat.spell()
            else:
                self._counts["unanswered"] += 1

    def _list_turns(self, chat: Chat) -> list[int]:
        """A tool call stays, since the results that follow it answer that call."""
        replies = {turn: own for turn, own in enumerate(chat.messages) if turn and own["role"] == "assistant"}
        if chat.messages[-1]["role"] in ("user", "tool"):
            replies[len(chat.messages)] = {}
        wanted = list(replies)[-1:] if self._options.last_turn_only else list(replies)
        turns = [turn for turn in wanted if not replies[turn].get("tool_calls") and replies[turn].get("weight") != 0]
        self._counts["kept"] += len(wanted) - len(turns)
        return turns

    def _make_prompts(self, chat: Chat, row: int, turns: list[int]) -> Iterator[Prompt]:
        """Yield the prompts that can be answered, each made only when it is asked for."""
        for turn in turns:
            try:
                prompt = chat.make_prompt(turn, self._sampler.chat_format) if chat.record.weight else None
            except BadRow as error:
                raise UserError(f"{chat.where}: {error}") from None
            if prompt and len(prompt.token_ids) < self._num_positions:
                yield prompt._replace(key=(row, turn))
            elif turn < len(chat.messages):
                self._counts["kept"] += 1

    def _replace(self, chat: Chat, turn: int, reply: Reply) -> None:
        """A whole reply of the data gives way to a cut one only under a user's own limit."""
        old = chat.messages[turn] if turn < len(chat.messages) else {}
        if old and not reply.is_whole and "max_new_tokens" not in self._options.given:
            self._counts["unended"] += 1
            return
        weight = {"weight": old["weight"]} if "weight" in old else {}
        chat.messages[turn : turn + 1] = [self._write_reply(chat, reply) | weight]

    def _write_reply(self, chat: Chat, reply: Reply) -> Message:
        self._counts.update(written=1, cut=int(not reply.is_whole))
        message = {"role": "assistant", "content": chat.cutter.opened_reasoning + reply.text}
        return message if reply.is_whole else message | {"is_cut": True}

    def _choose(self, chats: dict[int, Chat], rewards: Rewards) -> Iterator[dict[str, Any]]:
        options = self._options
        queue = collections.deque(
            prompt for row, chat in chats.items() for prompt in self._make_prompts(chat, row, [len(chat.messages)])
        )
        found = {
            prompt.key[0]: group for prompt, group in self._sampler.stream(queue, options.num_generations, options.seed)
        }
        self._counts["unanswered"] += len(chats) - len(found)
        answered, groups = [chats[row] for row in sorted(found)], [found[row] for row in sorted(found)]
        scores = rewards.score([chat.for_rewards for chat in answered if chat.for_rewards], groups).total
        for chat, group, own in zip(answered, groups, scores.tolist(), strict=True):
            scored = [(score, reply) for score, reply in zip(own, group, strict=True) if not np.isnan(score)]
            if not scored:
                self._counts["unscored"] += 1
                continue
            high, best = max(scored, key=lambda pair: (pair[0], pair[1].is_whole))
            low, worst = min(scored, key=lambda pair: (pair[0], not pair[1].is_whole))
            if not options.pairs:
                self._counts["alike"] += high == low and len(group) > 1
                chat.messages.append(self._write_reply(chat, best))
                yield chat.spell() | {"reward": high}
            elif high == low or best.text == worst.text:
                self._counts["tied"] += 1
            else:
                sides = {"chosen": [self._write_reply(chat, best)], "rejected": [self._write_reply(chat, worst)]}
                yield chat.spell("prompt") | sides | {"chosen_reward": high, "rejected_reward": low}
