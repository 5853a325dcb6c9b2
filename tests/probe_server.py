"""An OpenAI-compatible server on loopback, around a transformers model."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from probe_support import log_probabilities


@dataclass
class Reply:
    """What to answer. A body that is neither text nor bytes is sent as JSON."""

    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)

    def encoded(self):
        if isinstance(self.body, bytes):
            return self.body
        if isinstance(self.body, str):
            return self.body.encode()
        return json.dumps(self.body).encode()


@dataclass
class Request:
    """What the server was sent."""

    path: str
    authorization: str | None
    body: dict | None


def scored(token_logprobs):
    """A reply with these log-probabilities."""
    return Reply(body={"choices": [{"text": "", "logprobs": {"token_logprobs": token_logprobs}}]})


class MockServer(ThreadingHTTPServer):
    """A healthy server, until a test changes one of its attributes."""

    def __init__(self, model, tokenizer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = model
        self.tokenizer = tokenizer
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.listing = Reply(body={"data": [{"id": "toy"}]})
        self.gives_logprobs = True
        self.is_wrong_at = lambda length: False
        self.intercept = lambda body: None  # sees each completion's body first, and may give a Reply of its own
        self.requests = []
        self.closing = threading.Event()

    def complete(self, body):
        """The body of a greedy completion."""
        prompt = body["prompt"]
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        tokens = list(prompt)
        for _ in range(body["max_tokens"]):
            rows = self._predict(tokens, wrong=self.is_wrong_at(len(prompt)))
            tokens.append(int(rows[-1].argmax()))
        choice = {"text": self.tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)}
        if self.gives_logprobs and body.get("echo"):
            choice["logprobs"] = {"token_logprobs": [None, *rows[range(len(rows)), tokens[1:]].tolist()]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}

    def _predict(self, tokens, wrong):
        if not wrong:
            return log_probabilities(self.model, tokens)
        with self.model.model.layers[0].self_attn.register_forward_hook(_mix_up_positions):
            return log_probabilities(self.model, tokens)


def _mix_up_positions(_module, _inputs, output):
    """Hand on another position's result, as a faulty attention kernel does."""
    activations, *rest = output
    return (torch.roll(activations, shifts=7, dims=1) * 8, *rest)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(Request(self.path, self.headers["Authorization"], None))
        self._send(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(Request(self.path, self.headers["Authorization"], body))
        self._send(self.server.intercept(body) or Reply(body=self.server.complete(body)))

    def _send(self, reply):
        if self.server.closing.is_set():
            return
        data = reply.encoded()
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(data)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
