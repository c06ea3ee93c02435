"""Counting LM calls below every optimizer, and storing the replies so that an interrupted run resumes quickly."""

import hashlib
import json
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from dspy import lm15

from dspy_hbbops.local_model.engine import LocalEngine


class ReplyStore:
    """Replies by request key, in a JSON Lines file that all runs share."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.replies: dict[str, Any] = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def add_reply(self, key: str, reply: dict[str, Any]) -> None:
        with self._lock, self._path.open("a") as file:
            self.replies[key] = reply
            file.write(json.dumps([key, reply]) + "\n")


class RecordingEngine:
    """Counts a repeated greedy request once, as DSPy's cache would. A stored reply counts like a new one."""

    supports_response_schema = LocalEngine.supports_response_schema
    supported_params = LocalEngine.supported_params

    def __init__(self, engine: LocalEngine, store: ReplyStore, seed: int) -> None:
        self._engine = engine
        self._store = store
        self._seed = seed
        self._lock = threading.Lock()
        self._sample_counts: Counter[str] = Counter()
        self._used_keys: set[str] = set()

    @property
    def context_window(self) -> int | None:
        return self._engine.context_window

    def complete(self, request: lm15.Request) -> lm15.Response:
        key = hashlib.sha256(repr((self._engine, request)).encode()).hexdigest()
        if request.config.temperature:
            with self._lock:
                self._sample_counts[key] += 1
                key = f"{key}-{self._seed}-{self._sample_counts[key]}"
        if key not in self._store.replies:
            response = self._engine.complete(request)
            usage = {"input_tokens": response.usage.input_tokens, "output_tokens": response.usage.output_tokens}
            self._store.add_reply(key, {"text": response.text, "finish_reason": response.finish_reason, "usage": usage})
        self._used_keys.add(key)
        reply = self._store.replies[key]
        return lm15.Response(
            id=None,
            model=request.model,
            message=lm15.Message.assistant(reply["text"] or ""),
            finish_reason=reply["finish_reason"],
            usage=lm15.Usage(**reply["usage"]),
        )

    def pop_usage(self) -> dict[str, int]:
        """Return the usage since the previous call."""
        usages = [self._store.replies[key]["usage"] for key in self._used_keys]
        self._used_keys.clear()
        totals = {name: sum(usage[name] for usage in usages) for name in ("input_tokens", "output_tokens")}
        return {"lm_calls": len(usages), **totals}

    def dump_state(self) -> dict[str, Any]:
        return self._engine.dump_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RecordingEngine":
        return self
