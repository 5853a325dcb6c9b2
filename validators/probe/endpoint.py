"""A client for the completions route of an OpenAI-compatible server."""

import http.client
import json
import math
import os
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any

from gptqkit.formats.containers.json_file import Json, as_int, as_object
from gptqkit.formats.faults import CannotRunError

# Not OPENAI_API_KEY: a key that was set for another service must not travel to this address.
KEY_VARIABLE = "GPTQKIT_API_KEY"
_BUSY = (429, 502, 503, 504)
_ATTEMPTS, _LONGEST_WAIT = 4, 30.0
_LARGEST_REPLY = 64 << 20


class DeclinedError(CannotRunError):
    """The server will not answer this request, though it may answer a plainer one."""


class _NotFoundError(CannotRunError):
    """No such route or model, or any other status without a meaning of its own here."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to an address that the user never named."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass(frozen=True)
class Endpoint:
    url: str  # up to and including /v1
    model: str | None
    timeout: float
    key: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, model: str | None, timeout: float) -> "Endpoint":
        """The address is not repeated in these errors, since it may hold a secret."""
        try:
            parts = urllib.parse.urlsplit(url)
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not (valid and url.isascii() and url.isprintable() and " " not in url):
            raise CannotRunError("--endpoint is not an http or https address.", "Give one such as http://HOST:8000/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise CannotRunError("--endpoint holds a login or a query.", f"Remove it. A key goes in {KEY_VARIABLE}.")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CannotRunError(f"{KEY_VARIABLE} has characters that no header can carry.", "Set it again.")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        return cls(f"{parts.scheme}://{parts.netloc}{path}", model, timeout, key)

    def served_model(self) -> tuple[str, int | None]:
        """Its name, and the most tokens that the server takes, if it says."""
        try:
            listed = self.request("models").get("data")
        except (DeclinedError, _NotFoundError):
            if not self.model:
                raise
            listed = None
        entries = map(as_object, listed if isinstance(listed, list) else [])
        limits = {str(entry.get("id")): as_int(entry.get("max_model_len")) for entry in entries}
        if not self.model and len(limits) != 1:
            shown = f": {self.quote(', '.join(limits))}" if limits else ""
            raise CannotRunError(f"{self.url} lists {len(limits)} models{shown}.", "Name one with --served-model.")
        name = self.model or next(iter(limits))
        return name, limits.get(name)

    def request(self, route: str, body: Json | None = None) -> Json:
        url, attempt = f"{self.url}/{route}", 1
        while True:
            status, retry_after, data = self._exchange(url, body)
            if status not in _BUSY or attempt == _ATTEMPTS:
                break
            sleep(min(float(retry_after) if retry_after.isdecimal() else 2.0 ** (attempt - 1), _LONGEST_WAIT))
            attempt += 1
        if status != 200:
            raise self._refusal(url, status, self.quote(data.decode(errors="replace")))
        try:
            reply = json.loads(data)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise self.malformed(route, "is not a JSON object")
        return reply

    def malformed(self, route: str, problem: str) -> CannotRunError:
        return CannotRunError(f"The reply of {self.url}/{route} {problem}.", "Check that it is OpenAI-compatible.")

    def quote(self, text: str) -> str:
        """The server's words, safe to print: some repeat the key that they were sent."""
        for spelling in (self.key, json.dumps(self.key)[1:-1]) if self.key else ():
            text = text.replace(spelling, "***")
        return " ".join(text.split())[:300]

    def _refusal(self, url: str, status: int, words: str) -> CannotRunError:
        if status in (401, 403):  # these replies often quote part of the key
            return CannotRunError(f"{url} answered {status}.", f"Set {KEY_VARIABLE} to a key that it accepts.")
        if status in _BUSY:
            return CannotRunError(f"{url} answered {status} to {_ATTEMPTS} attempts.", "Try when it is less busy.")
        if 300 <= status < 400:
            return CannotRunError(f"{url} redirects ({status}), which is not followed.", "Give the final address.")
        if status in (400, 422, 500, 501):
            fix = "Look at its log. If the prompt is too long for it, choose shorter ones with --length."
            return DeclinedError(f"{url} answered {status}: {words}", fix)
        return _NotFoundError(f"{url} answered {status}: {words}", "Check --endpoint and --served-model.")

    def _exchange(self, url: str, body: Json | None) -> tuple[int, str, bytes]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
        local = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if local else None))
        deadline, data = monotonic() + self.timeout, bytearray()
        try:
            try:
                response = opener.open(request, timeout=self.timeout)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                while chunk := response.read1(1 << 16):
                    data += chunk
                    if monotonic() > deadline:
                        raise TimeoutError
                    if len(data) > _LARGEST_REPLY:
                        raise self.malformed(url.rpartition("/")[2], f"is over {_LARGEST_REPLY >> 20} MB")
                return response.status, response.headers.get("Retry-After", ""), bytes(data)
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise CannotRunError(f"{url} gave no answer in {self.timeout:g} s.", "Raise --timeout.") from None
            message = f"{url} cannot be reached ({self.quote(str(cause))})."
            raise CannotRunError(message, "Check --endpoint, and that the server is up.") from None


def as_score(value: object) -> float | None:
    """None if it is no number. JSON has no NaN, so servers write null for one."""
    if value is None:
        return math.nan
    return float(str(value)) if type(value) in (int, float) else None
