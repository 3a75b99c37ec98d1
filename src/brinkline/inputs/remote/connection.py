"""HTTP to one address: time-outs, retries, a rate limit and a token that is never shown."""

import calendar
import ipaddress
import json
import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import orjson
import tenacity

from brinkline.core.errors import InputError
from brinkline.inputs.arguments import read_count

TOKEN_VARIABLE = "BRINKLINE_TOKEN"
_JSON = {"Content-Type": "application/json"}
_PASSING = {408, 425, 429, 500, 502, 503, 504}
_LONGEST_WAIT = 300.0  # seconds that a Retry-After may ask for
_LARGEST_REPLY = 256 << 20
_SHOWN = 300  # characters of the service's own words


@dataclass(frozen=True)
class Limits:
    timeout: float  # seconds for one request
    retries: int
    backoff: float  # seconds before the first retry; it doubles
    rate: float | None  # requests a second

    @classmethod
    def read(cls, timeout: Any, retries: Any, backoff: Any, rate: Any) -> "Limits":
        """What is None comes from the environment."""
        retries = os.environ.get("BRINKLINE_RETRIES", 5) if retries is None else retries
        retries = read_count(int(retries) if str(retries).isdecimal() else retries, "retries", 0)
        seconds, first_wait = _positive("timeout", timeout) or 30, _positive("backoff", backoff)
        return cls(seconds, retries, first_wait or 0, _positive("rate", rate))


class Refused(InputError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Passing(Exception):
    """A failure that a later try may not meet."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class Connection:
    def __init__(self, address: httpx.URL, limits: Limits, token_over_http: bool) -> None:
        self._address, self._limits, self._next_turn = address, limits, 0.0
        token = _read_token(address, token_over_http)
        # Proxies from the environment, and redirects, would each contact another address.
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=limits.timeout,
            trust_env=False,
            follow_redirects=False,
            verify=httpx.create_ssl_context(),
        )

    def close(self) -> None:
        self._client.close()

    def request(self, path: str, body: Any = None) -> Any:
        """The JSON reply to a GET, or to a POST of `body`."""
        first = self._limits.backoff
        backoff = tenacity.wait_exponential(first, max=30) + tenacity.wait_random(0, first)

        def wait(state: tenacity.RetryCallState) -> float:
            failure = state.outcome and state.outcome.exception()
            return max(backoff(state), failure.wait if isinstance(failure, _Passing) else 0)

        # Twenty times as fast as `json`, and in half the digits, since it knows float32.
        content = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        tries = self._limits.retries + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            stop=tenacity.stop_after_attempt(tries),
            wait=wait,
            reraise=True,
        )
        try:
            return retrying(self._once, path, content)
        except _Passing as failure:
            cause = str(failure)
        raise InputError(f"{self._address} failed {tries} times in a row, at last with {cause}")

    def harmless(self, text: str) -> str:
        """Words of the service, which may repeat the token or hold control characters."""
        if token := self._client.headers.get("Authorization", "").removeprefix("Bearer "):
            for form in (token, json.dumps(token)[1:-1], token.replace("/", "\\/")):
                text = text.replace(form, "<token>")
        return " ".join("".join(c if c.isprintable() else " " for c in text[:_SHOWN]).split())

    def _once(self, path: str, body: bytes | None) -> Any:
        if self._limits.rate is not None:
            time.sleep(max(self._next_turn - time.monotonic(), 0))
            self._next_turn = time.monotonic() + 1 / self._limits.rate
        method, headers = ("GET", {}) if body is None else ("POST", _JSON)
        url, deadline = f"{self._address}{path}", time.monotonic() + self._limits.timeout
        try:
            with self._client.stream(method, url, content=body, headers=headers) as reply:
                content = _read(reply, deadline)
        except httpx.RequestError as error:
            raise _Passing(self.harmless(f"{type(error).__name__}: {error}")) from None
        if not reply.is_success:
            raise self._failure(reply, content.decode(errors="replace"))
        try:
            return json.loads(content)  # which takes NaN, as some services write it
        except (ValueError, RecursionError):
            raise _Passing("a reply that is not JSON") from None

    def _failure(self, reply: httpx.Response, text: str) -> Exception:
        status = reply.status_code
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            text = str(json.loads(text)["error"])
        said = f"status {status}" + (f" ({self.harmless(text)})" if text.strip() else "")
        if status in _PASSING:
            wait = _seconds(reply.headers.get("Retry-After", ""))
            if wait <= _LONGEST_WAIT:
                return _Passing(said, wait)
            said += f", and asked for a pause of {wait:,.0f} seconds. Run again then"
        elif 300 <= status < 400:
            said += ", a redirect, which is never followed. Give the final address"
        elif status in (401, 403):
            said += f". It needs a valid token in the environment variable {TOKEN_VARIABLE}"
        return Refused(f"{self._address} answered with {said}", status)


def _read(reply: httpx.Response, deadline: float) -> bytearray:
    """The client's own time-out is for each read, which a slow trickle never meets."""
    content = bytearray()
    for chunk in reply.iter_bytes():
        content += chunk
        if len(content) > _LARGEST_REPLY:
            raise InputError(f"the service's reply is larger than {_LARGEST_REPLY >> 20} MB")
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("the reply took too long")
    return content


def _seconds(retry_after: str) -> float:
    """Whole seconds or a date (RFC 9110, 10.2.3), though some services send fractions."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        # One of HTTP's three forms names no zone, and is in UTC too.
        return calendar.timegm(parsedate_to_datetime(retry_after).utctimetuple()) - time.time()
    return 0.0


def _positive(name: str, given: Any) -> float | None:
    value = os.environ.get(f"BRINKLINE_{name.upper()}") if given is None else given
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise InputError(f"{name} must be a number above zero, not {value!r}")


def _read_token(address: httpx.URL, over_http: bool) -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch("[!-~]*", token):
        raise InputError(f"{TOKEN_VARIABLE} holds a space or a character that no token has")
    if token and address.scheme == "http" and not over_http and not _is_local(address.host):
        raise InputError(
            f"{TOKEN_VARIABLE} is set, and would cross the network unencrypted. Use https, unset "
            "it, or pass RemoteModel(address, token_over_http=True)"
        )
    return token


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
