"""From a request to the pieces of its answer."""

import asyncio
import contextlib
import functools
import hashlib
import json
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openvino_genai as genai

from .chat import Chat
from .deployment import Deployment
from .grammar import Grammar, require_heeded
from .protocol import ChatRequest, CompletionRequest, Refusal, Request
from .text import Cutter, Detokenizer
from .worker import Failed, Worker

_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_LEAST_TEMPERATURE = 1e-3  # Below it, the sampler's exponentials overflow.
_GRAMMAR_SECONDS, _REMEMBERED_GRAMMARS = 5, 1024


@dataclass
class Answer:
    """It is filled in as the text comes."""

    request: Request
    prompt: list[int]
    settings: dict[str, Any]  # GenAI's.
    grammar: Grammar | None
    tokens: int = 0
    finish_reason: str = "length"
    calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def usage(self) -> dict[str, int]:
        prompt = len(self.prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.tokens,
            "total_tokens": prompt + self.tokens,
        }


class Model:
    def __init__(self, folder: Path, deployment: Deployment) -> None:
        self.deployment, self.names = deployment, (deployment.name, folder.name)
        self._tokenizer = genai.Tokenizer(folder, INFERENCE_NUM_THREADS=1)
        self.chat, stored = Chat(self._tokenizer), folder / "generation_config.json"
        self._usual = genai.GenerationConfig(stored) if stored.exists() else genai.GenerationConfig()
        self._ends = sorted(self._usual.stop_token_ids or {self._tokenizer.get_eos_token_id()} - {-1})
        self.worker, self._checker = (Worker(role, folder, deployment) for role in ("model", "grammars"))
        self._sound_grammars: dict[bytes, None] = {}
        self._checking = asyncio.Lock()

    async def stop(self) -> None:
        await asyncio.gather(self.worker.stop(), self._checker.stop())

    def require_name(self, name: str | None) -> None:
        if name not in (None, *self.names):
            raise Refusal(
                f"This server has only the model `{self.names[0]}`.", "model", "model_not_found", 404
            )

    async def prepare(self, request: ChatRequest | CompletionRequest) -> Answer:
        """Raises Refusal for all that can be known before the first token."""
        self.require_name(request.model)
        grammar, most = None, request.max_tokens
        if (schema := request.answer_schema) is not None:
            require_heeded(schema, "response_format")
            grammar = Grammar(schema=schema)
        if isinstance(request, ChatRequest):
            prompt = self._encoded(self.chat.prompt(request), add_special_tokens=False)
            grammar, most = self.chat.grammar(request, grammar), request.max_completion_tokens or most
        else:
            prompt = self._tokens_of(request)
        answer = Answer(
            request, prompt, self._settings(request, self._room(request, len(prompt), most)), grammar
        )
        if grammar:
            await self._require_sound(grammar, answer)
        return answer

    async def text_of(self, answer: Answer) -> AsyncGenerator[str, None]:
        request, may_call = answer.request, "calls" in (answer.grammar or ())
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=not may_call)
        text = Detokenizer(decode, answer.prompt if isinstance(request, CompletionRequest) else ())
        stops, calls = Cutter(request.stops), Cutter([self.chat.form.trigger] * may_call)
        async with contextlib.aclosing(self._tokens(answer)) as stream:
            async for tokens in stream:
                answer.tokens += len(tokens)
                if tokens and tokens[-1] in self._ends and not request.ignore_eos:
                    answer.finish_reason, tokens = "stop", tokens[:-1]
                yield calls.add(stops.add(text.add(tokens)))
                if stops.has_cut:
                    break
        rest = calls.add(stops.add(text.add([], is_last=True), is_last=True), is_last=True)
        answer.calls = self.chat.form.calls_in(calls.held)
        if stops.has_cut or answer.finish_reason == "stop":
            answer.finish_reason = "tool_calls" if answer.calls else "stop"
        yield rest + calls.held * (not answer.calls)  # A call that was cut short stays text.

    async def _tokens(self, answer: Answer) -> AsyncGenerator[list[int], None]:
        settings, sequence, switch = answer.settings, list(answer.prompt), self.deployment.rope_switch
        if answer.request.seed is not None and settings["do_sample"]:
            # A prompt from the cache rounds otherwise than a new one, which would change what a seed draws.
            known = sequence if self.deployment.has_prefix_cache else sequence[:1]
            async for _ in self.worker.generate(known, self._settings(Request(), 1)):
                pass
        end = len(sequence) + settings["max_new_tokens"]
        # Past the switch of long rope, all is read again. A grammar cannot go on from there.
        ends = (
            [switch + 1, *[end] * (not answer.grammar)]
            if switch and len(sequence) <= switch < end - 1
            else [end]
        )
        for goal in ends:
            least = len(answer.prompt) + settings["min_new_tokens"]
            lengths = {
                "max_new_tokens": goal - len(sequence),
                "min_new_tokens": max(0, min(least, goal) - len(sequence)),
            }
            async with contextlib.aclosing(
                self.worker.generate(sequence[:], settings | lengths, answer.grammar)
            ) as stream:
                async for tokens in stream:
                    sequence += tokens
                    yield tokens
            if answer.finish_reason == "stop" or len(sequence) < goal:
                answer.finish_reason = "stop"
                return

    def _encoded(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens).input_ids.data[0].tolist()
        )

    def _tokens_of(self, request: CompletionRequest) -> list[int]:
        given: Any = request.prompt
        given = given[0] if isinstance(given, list) and given and not isinstance(given[0], int) else given
        tokens = self._encoded(given, add_special_tokens=True) if isinstance(given, str) else given
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.deployment.vocabulary:
            raise Refusal(f"Token ids run from 0 to {self.deployment.vocabulary - 1}.", "prompt")
        return tokens

    def _room(self, request: Request, prompt: int, asked: int | None) -> int:
        limit, param = (
            self.deployment.most_tokens,
            "messages" if isinstance(request, ChatRequest) else "prompt",
        )
        if not prompt:
            raise Refusal("The prompt has no tokens.", param)
        if prompt + (asked or 1) > limit:
            raise Refusal(
                f"This server takes {limit:,} tokens for a prompt with its answer. The prompt has {prompt:,}"
                + (f", and the answer may have {asked:,}. Shorten either." if asked else ". Shorten it."),
                param,
                "context_length_exceeded",
            )
        if request.min_tokens > (room := asked or limit - prompt):
            raise Refusal(f"`min_tokens` is past the {room:,} tokens that the answer may have.", "min_tokens")
        return room

    def _settings(self, request: Request, room: int) -> dict[str, Any]:
        """What the request leaves open comes from the model's generation_config.json."""
        names = _PENALTIES + _SAMPLING * self._usual.do_sample
        given = {name: getattr(self._usual, name) for name in names}
        given |= request.model_dump(include={*_PENALTIES, *_SAMPLING}, exclude_none=True)
        samples = given.get("temperature", 1) >= _LEAST_TEMPERATURE
        if not 0 < given.get("top_k", 0) < self.deployment.vocabulary:
            given.pop("top_k", None)
        return {name: value for name, value in given.items() if samples or name in _PENALTIES} | {
            "do_sample": samples,
            "rng_seed": secrets.randbits(32) if request.seed is None else request.seed % 2**32,
            "max_new_tokens": room,
            "min_new_tokens": request.min_tokens,
            "ignore_eos": request.ignore_eos,
            "stop_token_ids": self._ends,
        }

    async def _require_sound(self, grammar: Grammar, answer: Answer) -> None:
        """In a process of its own: one that GenAI cannot compile would end all requests in its pipeline."""
        param = "tools" if "calls" in grammar else "response_format"
        if answer.request.ignore_eos or answer.request.min_tokens:
            raise Refusal(
                f"`{param}` decides where the answer ends. Leave out ignore_eos and min_tokens.", param
            )
        if (key := hashlib.sha256(json.dumps(grammar).encode()).digest()) in self._sound_grammars:
            return
        async with self._checking:
            await self._checker.start()
            try:
                async with asyncio.timeout(_GRAMMAR_SECONDS):
                    async for _ in self._checker.generate(
                        [0], self._settings(Request(temperature=0), 1), grammar
                    ):
                        pass
            except Failed as error:
                raise Refusal(f"This server cannot hold an answer to that schema: {error}", param) from None
            except TimeoutError:
                await self._checker.stop()
                raise Refusal(
                    f"That schema takes over {_GRAMMAR_SECONDS} s to compile. Simplify it.", param
                ) from None
        self._sound_grammars = dict.fromkeys([*self._sound_grammars, key][-_REMEMBERED_GRAMMARS:])
