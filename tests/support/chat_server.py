"""An OpenAI-compatible server on loopback that runs the scripted model and injects faults."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dspy

from tests.support.scripted import generate_reply

# It has no provider's key format, so it can be redacted only by value.
API_KEY = "q7Zp41vLm09XrTe55bNw"


class ChatServer(ThreadingHTTPServer):
    """`get_fault(request_count, body)` returns None, "hang", "drop", "empty", "truncated", or a status and a code."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ChatHandler)
        self.get_fault = lambda request_count, body: None
        self.lock = threading.Lock()
        self.closing = threading.Event()
        self.request_count = 0
        # The input and output tokens of each reply.
        self.billed = []

    def lm(self, model="openai/gpt-4o-mini", **settings):
        defaults = {"api_key": API_KEY, "cache": False, "num_retries": 0}
        api_base = f"http://127.0.0.1:{self.server_port}/v1"
        return dspy.LM(model, api_base=api_base, model_type="chat", **{**defaults, **settings})


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.request_count += 1
            fault = server.get_fault(server.request_count, body)
        if fault == "hang":
            server.closing.wait()
        elif fault in (None, "empty"):
            self._send_completion(body, is_empty=fault == "empty")
        elif fault == "truncated":
            self._send_text(200, '{"id": "1", "choi')
        elif fault != "drop":
            status, code = fault
            key = self.headers["Authorization"].removeprefix("Bearer ")
            error = {"message": f"{code} for the key {key}", "type": code, "code": code}
            self._send_text(status, json.dumps({"error": error}))

    def _send_completion(self, body, is_empty):
        system, *turns = (_get_text(message["content"]) for message in body["messages"])
        text = "" if is_empty else generate_reply(system, tuple(turns))
        input_tokens = len(system + "".join(turns)) // 4
        output_tokens = len(text) // 4
        self.server.billed.append((input_tokens, output_tokens))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        usage = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }
        self._send_text(200, json.dumps({"id": "1", "model": body["model"], "choices": [choice], "usage": usage}))

    def _send_text(self, status, text):
        data = text.encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def _get_text(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@contextmanager
def start_chat_server():
    with ChatServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
