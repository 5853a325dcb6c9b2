"""An HTTP client for an OpenAI-compatible server, which guards the user's key and trusts no reply."""

import json
import os
from dataclasses import dataclass, field
from time import monotonic, sleep
from urllib.parse import SplitResult, urlsplit

import httpx2

from gptqkit.formats.containers.json_file import Json, as_int, as_object
from gptqkit.formats.faults import CannotRunError

# Not OPENAI_API_KEY: a key that was set for another service must not travel to this address.
KEY_VARIABLE = "GPTQKIT_API_KEY"
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

_OK = 200
_REDIRECTED = range(300, 400)
_UNAUTHORIZED = (401, 403)
_DECLINED = (400, 422, 500, 501)
_BUSY = (429, 502, 503, 504)

_ATTEMPTS = 4
_LONGEST_WAIT = 30.0  # seconds between attempts
_LARGEST_REPLY = 64 << 20  # bytes
_QUOTED_CHARACTERS = 300


class DeclinedError(CannotRunError):
    """The server will not answer this request, though it may answer a plainer one."""


class _NotFoundError(CannotRunError):
    """No such route or model, or any other status without a meaning of its own here."""


@dataclass(frozen=True)
class ServedModel:
    """The model to ask for, and the most tokens that the server takes, if it says."""

    name: str
    longest_input: int | None


@dataclass(frozen=True)
class _Reply:
    """The parts of an HTTP response that matter here."""

    status: int
    retry_after: str
    body: bytes


@dataclass(frozen=True)
class Endpoint:
    """A server's address, and how to talk to it."""

    url: str  # up to and including /v1
    model: str | None
    timeout: float
    key: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, model: str | None, timeout: float) -> "Endpoint":
        """Check the address and read the key. No error repeats the address, since it may hold a secret."""
        parts = _split_address(url)
        if parts is None:
            raise CannotRunError("--endpoint is not an http or https address.", "Give one such as http://HOST:8000/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise CannotRunError("--endpoint holds a login or a query.", f"Remove it. A key goes in {KEY_VARIABLE}.")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CannotRunError(f"{KEY_VARIABLE} has characters that no header can carry.", "Set it again.")
        # People paste the address of a route as often as that of the API.
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        return cls(f"{parts.scheme}://{parts.netloc}{path}", model, timeout, key)

    def served_model(self) -> ServedModel:
        """The model that the user named, or else the only one that the server lists."""
        limits = self._listed_models()
        if self.model:
            return ServedModel(self.model, limits.get(self.model))
        if len(limits) != 1:
            shown = f": {self._quote(', '.join(limits))}" if limits else ""
            raise CannotRunError(f"{self.url} lists {len(limits)} models{shown}.", "Name one with --served-model.")
        (name,) = limits
        return ServedModel(name, limits[name])

    def request(self, route: str, body: Json | None = None) -> Json:
        """POST `body` to a route, or GET the route if there is none. A busy server is asked again."""
        reply = self._exchange(route, body)
        for retry in range(_ATTEMPTS - 1):
            if reply.status not in _BUSY:
                break
            sleep(_seconds_to_wait(reply, retry))
            reply = self._exchange(route, body)
        if reply.status != _OK:
            raise self._refusal(route, reply)
        try:
            parsed = json.loads(reply.body)
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise self.malformed(route, "is not a JSON object")
        return parsed

    def malformed(self, route: str, problem: str) -> CannotRunError:
        """The error to raise for a reply that no OpenAI-compatible server would give."""
        return CannotRunError(f"The reply of {self.url}/{route} {problem}.", "Check that it is OpenAI-compatible.")

    def _listed_models(self) -> dict[str, int | None]:
        """Each listed model's longest input. A server need not list any if the user named one."""
        try:
            listed = self.request("models").get("data")
        except (DeclinedError, _NotFoundError):
            if self.model:
                return {}
            raise
        if not isinstance(listed, list):
            return {}
        return {str(entry.get("id")): as_int(entry.get("max_model_len")) for entry in map(as_object, listed)}

    def _quote(self, text: str) -> str:
        """The server's words, made safe to print: some servers repeat the key that they were sent."""
        if self.key:
            escaped_key = json.dumps(self.key)[1:-1]
            text = text.replace(self.key, "***").replace(escaped_key, "***")
        return " ".join(text.split())[:_QUOTED_CHARACTERS]

    def _refusal(self, route: str, reply: _Reply) -> CannotRunError:
        """The error to raise for a status other than OK."""
        url = f"{self.url}/{route}"
        status = reply.status
        if status in _UNAUTHORIZED:  # not quoted, since these replies often hold a part of the key
            return CannotRunError(f"{url} answered {status}.", f"Set {KEY_VARIABLE} to a key that it accepts.")
        if status in _BUSY:
            return CannotRunError(f"{url} answered {status} to {_ATTEMPTS} attempts.", "Try when it is less busy.")
        if status in _REDIRECTED:
            return CannotRunError(f"{url} redirects ({status}), which is not followed.", "Give the final address.")
        message = f"{url} answered {status}: {self._quote(reply.body.decode(errors='replace'))}"
        if status in _DECLINED:
            fix = "Look at its log. If the prompt is too long for it, choose shorter ones with --length."
            return DeclinedError(message, fix)
        return _NotFoundError(message, "Check --endpoint and --served-model.")

    def _exchange(self, route: str, body: Json | None) -> _Reply:
        """Send one request, and read its reply."""
        url = f"{self.url}/{route}"
        method = "GET" if body is None else "POST"
        try:
            with self._client() as client:
                deadline = monotonic() + self.timeout
                with client.stream(method, url, json=body) as response:
                    return self._read(route, response, deadline)
        except (httpx2.TimeoutException, TimeoutError):
            raise CannotRunError(f"{url} gave no answer in {self.timeout:g} s.", "Raise --timeout.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            message = f"{url} cannot be reached ({self._quote(str(error))})."
            raise CannotRunError(message, "Check --endpoint, and that the server is up.") from None

    def _client(self) -> httpx2.Client:
        """A client that uses the environment's proxies, unless the server is on this machine."""
        headers = {"Accept-Encoding": "identity"}  # a compressed reply could unpack to any size
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        is_local = urlsplit(self.url).hostname in _LOOPBACK_HOSTS
        try:
            return httpx2.Client(
                headers=headers,
                timeout=self.timeout,
                follow_redirects=False,  # a redirect would carry the key to an address that the user never named
                transport=httpx2.HTTPTransport() if is_local else None,  # a given transport uses no proxy
            )
        except (ImportError, ValueError, httpx2.InvalidURL):
            # The cause is not quoted, since a proxy's address may hold a login.
            fix = "Correct or unset HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY. A SOCKS proxy needs `socksio`."
            raise CannotRunError("The environment's proxy settings cannot be used.", fix) from None

    def _read(self, route: str, response: httpx2.Response, deadline: float) -> _Reply:
        """Read a reply of bounded size in bounded time. The client's own timeout covers only each wait for data."""
        body = bytearray()
        for chunk in response.iter_raw():
            body += chunk
            if monotonic() > deadline:
                raise TimeoutError
            if len(body) > _LARGEST_REPLY:
                raise self.malformed(route, f"is over {_LARGEST_REPLY >> 20} MB")
        return _Reply(response.status_code, response.headers.get("Retry-After", ""), bytes(body))


def _split_address(url: str) -> SplitResult | None:
    """The parts of an http or https address, or None if it is not one."""
    if not url.isascii() or not url.isprintable() or " " in url:
        return None
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in ("http", "https") or not parts.hostname or port == 0:
        return None
    return parts


def _seconds_to_wait(reply: _Reply, retries_so_far: int) -> float:
    """As long as the server asks, or else twice as long each time."""
    seconds = float(reply.retry_after) if reply.retry_after.isdecimal() else 2.0**retries_so_far
    return min(seconds, _LONGEST_WAIT)
