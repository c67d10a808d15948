"""An assistant behind an OpenAI-compatible server, such as vLLM, SGLang, llama.cpp or Ollama."""

import itertools
import multiprocessing
import os
import random
import re
import time
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

import grpo
from cooper_rl import cooper, runtime
from cooper_rl.assistant.judging import CutOff
from cooper_rl.assistant.rewrites import Assistant, Rewrite, visible

CONCURRENCY = 16  # requests in flight per process
TIMEOUT = 300.0  # seconds with no reply to any request. A step's few calls must fit in runtime.GROUP_TIMEOUT
DOWN_AFTER = 120.0  # seconds with no answer to any request, after which a busy server counts as down
BUSY = 408, 429, 503, 504, 529  # statuses after which waiting helps
REFUSED = 400, 413, 422  # statuses that object to the request itself
NORMAL_ENDS = "stop", "eos", "eos_token", "stop_sequence", "end_turn"
# How chat formats spell their control tokens: "<|im_end|>", "</s>", "[INST]". A server would obey one in our text.
CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}>|<\w+\|>|</?(s|bos|eos|think|\w+_of_turn)>|\[/?(INST|SYSTEM_PROMPT|THINK)\]")

# Thinking is off, as for a local model. vLLM, SGLang and llama.cpp have one switch for that, and Ollama another. vLLM
# would also take a repetition penalty from the model's own settings, and apply it to the text that a rewrite must copy.
_VLLM = {"chat_template_kwargs": {"enable_thinking": False}, "repetition_penalty": 1.0}
_OLLAMA = {"reasoning_effort": "none"}
# The forms of a request, in order of preference: whether it has a temperature, the name of its limit, and its extras.
STYLES = [
    *itertools.product([True, False], ["max_tokens", "max_completion_tokens"], [_VLLM | _OLLAMA, _VLLM, _OLLAMA, {}])
]


class ServedModel(Assistant):
    tries_at_once = 1  # a server charges for each request, so ask again only where a try has failed

    def __init__(self, url: str, max_new_tokens: int) -> None:
        """`url` may end in #MODEL."""
        try:
            import openai
        except ImportError:
            raise ValueError("a served assistant needs the openai package: pip install openai") from None
        base, _, self.model = url.partition("#")
        variable = key_variable(base)
        self.key = os.environ.get(variable, "").strip()
        self.client = openai.OpenAI(base_url=base, api_key=self.key or "none", timeout=TIMEOUT, max_retries=0)
        if variable != "OPENAI_API_KEY":  # the client has taken these from the environment
            self.client.organization = self.client.project = self.client.admin_api_key = None
        self.max_new_tokens = max_new_tokens
        self.last_answer = time.monotonic()
        try:
            self.model = self.model or self._only_model(base)
            self._find_style()
        except Exception as error:  # a malformed reply can raise anything
            advice = "" if _status(error) in REFUSED else f". Check the URL (it usually ends in /v1) and {variable}"
            raise ValueError(f"cannot use the server at {base}: {self._describe(error)}{advice}") from None
        # Ollama serves one request at a time, so a request may wait for all the others while the server works.
        self.client.timeout = CONCURRENCY * TIMEOUT

    def check_context(self, tokens: int) -> None:
        """Can the server hold so many tokens? Ollama cuts a prompt in silence, so count those that it has read."""
        try:
            usage = self._response("Reply with OK." + " a" * tokens, 0.0, limit=64).usage
            cause = usage and 0 < usage.prompt_tokens < tokens and f"it read only {usage.prompt_tokens}"
        except Exception as error:
            cause = _status(error) in REFUSED and self._describe(error)
        if cause:
            raise ValueError(
                f"a question, a positive and its rewrite may take {tokens} tokens, which the server cannot hold "
                f"({cause}). Raise its context (for Ollama, set OLLAMA_CONTEXT_LENGTH), or lower --max-new-tokens"
            )

    def ask_for_rewrites(self, positives: Sequence[cooper.Example], seed: int) -> Sequence[str | None]:
        return self.ask(
            [cooper.fill(self.rewrite_prompt, positive) for positive in positives], cooper.TEMPERATURE, seed
        )

    def read_rewrite(self, reply: str | None, positive: cooper.Example) -> Rewrite:
        rewrite = super().read_rewrite(reply, positive)
        return rewrite._replace(flaw="missing") if isinstance(reply, CutOff) else rewrite

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        self.last_answer = time.monotonic()
        replies: list[str | None] = [None] * len(prompts)
        with ThreadPool(CONCURRENCY) as pool:  # its threads are daemons, so Ctrl-C need not wait for them
            coming = pool.imap_unordered(lambda i: (i, self._reply(prompts[i], temperature)), range(len(prompts)))
            try:
                for _ in grpo.progress(prompts, "requests"):
                    i, reply = coming.next(TIMEOUT)
                    replies[i] = reply
            except multiprocessing.TimeoutError:
                self.last_error = f"it has answered no request for {TIMEOUT:.0f} seconds"
        self.failures += replies.count(None)
        return replies

    def _reply(self, prompt: str, temperature: float) -> str | None:
        """None if the server fails, refuses the prompt or replies with nothing. `last_error` then says which."""
        for limit in self.max_new_tokens, None:  # a refused prompt may fit without our limit on the reply
            if self._is_down():
                break
            try:
                choice = self._response(prompt, temperature, limit).choices[0]
                text, ending = choice.message.content or "", choice.finish_reason
            except Exception as error:
                self.last_error = self._describe(error)
                if _status(error) in REFUSED:
                    continue
                break
            if text.strip() or ending == "length":  # a model may use up its limit on hidden reasoning
                return visible(text, ended=ending in NORMAL_ENDS)
            self.last_error = "its reply is empty"
            break
        return None

    def _only_model(self, base: str) -> str:
        served = [model.id for model in self._with_retries(self.client.models.list)]
        if len(served) != 1:
            raise ValueError(f"name the model as {base}#MODEL; the server lists {served[:10]}")
        return served[0]

    def _find_style(self) -> None:
        """Take the first of STYLES that the server accepts.

        A server with a short context refuses a large limit, and a reasoning model refuses a small one, so try several.
        """
        for limit, self.style in itertools.product([self.max_new_tokens, 64, None], STYLES):  # noqa: B020
            try:
                self._response("Reply with OK.", cooper.TEMPERATURE, limit).choices[0]
                return
            except Exception as error:
                if _status(error) not in REFUSED:
                    raise
                refusal = error
        raise refusal

    def _response(self, prompt: str, temperature: float, limit: int | None) -> Any:
        takes_temperature, limit_name, extras = self.style
        prompt = CONTROL.sub(lambda token: f"{token[0][0]} {token[0][1:]}", prompt)
        options: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt}], "n": 1}
        if takes_temperature:
            options["temperature"] = temperature
        if limit:
            options[limit_name] = limit
        return self._with_retries(self.client.chat.completions.create, **options, extra_body=extras)

    def _with_retries(self, call: Any, **options: Any) -> Any:
        """Wait for a busy server for as long as it answers any request. After another server error, try twice more."""
        for attempt in itertools.count():
            try:
                result = call(**options)
                self.last_answer = time.monotonic()
                return result
            except Exception as error:
                is_busy = _status(error) in BUSY or "Timeout" in type(error).__name__
                may_pass = is_busy or (_status(error) >= 500 and attempt < 2)
                if self._is_down() or not may_pass:
                    raise
            time.sleep(min(2 ** (attempt - 1), 8) * random.uniform(0.5, 1))  # back off, for up to 8 seconds

    def _is_down(self) -> bool:
        return time.monotonic() - self.last_answer > DOWN_AFTER

    def _describe(self, error: Exception) -> str:
        text = runtime.first_line(error)
        return (text.replace(self.key, "***") if self.key else text)[:300]


def key_variable(url: str) -> str:
    """The environment variable with this server's key. OPENAI_API_KEY goes only to OpenAI, or to OPENAI_BASE_URL."""
    home = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com"
    same_scheme_and_host = urlsplit(url.lower())[:2] == urlsplit(home.lower())[:2]
    return "OPENAI_API_KEY" if same_scheme_and_host else "COOPER_API_KEY"


def _status(error: Exception) -> int:
    """The HTTP status. An error with none, such as a broken connection, counts as the server's."""
    return getattr(error, "status_code", 500)
