"""An OpenAI-compatible server on loopback, around a transformers model."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from probe_support import log_probabilities


@dataclass
class Reply:
    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)


class MockServer(ThreadingHTTPServer):
    """`intercept` sees each request's body first, and may give a Reply of its own."""

    def __init__(self, model, tokenizer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.tokenizer, self.url = model, tokenizer, f"http://127.0.0.1:{self.server_port}/v1"
        self.listing = Reply(body={"data": [{"id": "toy"}]})
        self.gives_logprobs, self.is_wrong_at, self.intercept = True, lambda length: False, lambda body: None
        self.requests, self.closing = [], threading.Event()

    def complete(self, body):
        ids = self.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        wrong, tokens = self.is_wrong_at(len(ids)), list(ids)
        for _ in range(body["max_tokens"]):
            rows = self._predict(tokens, wrong)
            tokens.append(int(rows[-1].argmax()))
        choice = {"text": self.tokenizer.decode(tokens[len(ids) :], skip_special_tokens=True)}
        if self.gives_logprobs and body.get("echo"):
            choice["logprobs"] = {"token_logprobs": [None, *rows[range(len(rows)), tokens[1:]].tolist()]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}

    def _predict(self, tokens, wrong):
        if not wrong:
            return log_probabilities(self.model, tokens)
        # As a faulty attention module does, it hands on another position's result.
        attention = self.model.model.layers[0].self_attn
        with attention.register_forward_hook(lambda _, __, output: (torch.roll(output[0], 7, 1) * 8, *output[1:])):
            return log_probabilities(self.model, tokens)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None, lambda: self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(body, lambda: self.server.intercept(body) or Reply(body=self.server.complete(body)))

    def _answer(self, body, make):
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        reply = make()
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        if not self.server.closing.is_set():
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(data)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
