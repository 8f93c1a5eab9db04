"""`lora-ens serve`."""

import ipaddress
import logging
import os
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lora_ens.cli.loading import Loading
from lora_ens.errors import LoraEnsError
from lora_ens.settings import AnswerSettings, Settings

logger = logging.getLogger(__name__)

KEY_VARIABLE = "LORA_ENS_API_KEY"
MIN_KEY_CHARACTERS = 16


@dataclass(frozen=True)
class Serve(Settings):
    """What to serve, and where.

    Args:
        ensemble: Its folder or Hub id. It goes by its last part, or by NAME if given as NAME=folder.
        also: Further ensembles, such as adapters/b,adapters/c. Those of one backbone share it.
        host: The address to listen on. Any but loopback needs a key in LORA_ENS_API_KEY.
        port: The port; 0 takes a free one.
        max_body_bytes: A larger request gets 413.
        max_queue: Most prompts waiting or being answered. Past it, a request gets 429.
    """

    ensemble: str
    also: list[str] = field(default_factory=list)
    host: str = "127.0.0.1"
    port: int = 8000
    max_body_bytes: int = 4_000_000
    max_queue: int = 1024

    def __post_init__(self) -> None:
        self._number("port", 0, 65535, whole=True)
        self._number("max_body_bytes", 1, whole=True)
        self._number("max_queue", 1, whole=True)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _named(given: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for own in given:
        name, _, path = (
            own.partition("=")
            if "=" in own and not Path(own).exists()
            else (Path(own).resolve().name, "", own)
        )
        if name in paths:
            raise LoraEnsError(f"Two ensembles would be named {name!r}. Give one as NAME=folder.")
        paths[name] = path
    return paths


def main(plan: Serve, answering: AnswerSettings, loading: Loading) -> None:
    """Answer over HTTP. Requests that arrive together share a batch. The API is described at /docs."""
    key, paths = os.environ.get(KEY_VARIABLE), _named([plan.ensemble, *plan.also])
    if (key or not _is_loopback(plan.host)) and len(key or "") < MIN_KEY_CHARACTERS:
        raise LoraEnsError(
            f"Set {KEY_VARIABLE} to a key of {MIN_KEY_CHARACTERS} or more characters. "
            "Only a loopback --host can do without one."
        )
    try:
        listener = socket.create_server(
            (plan.host, plan.port), family=socket.AF_INET6 if ":" in plan.host else socket.AF_INET
        )
    except OSError as error:
        raise LoraEnsError(
            f"Cannot listen on {plan.host}:{plan.port}: {error.strerror}. Pass another --port."
        ) from error

    # asyncio sets this only on sockets of its own making. Without it, a kept-alive reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    import uvicorn

    from lora_ens.engine.matmul import CACHE_LIMITS
    from lora_ens.server.app import create_app

    os.environ.update(CACHE_LIMITS | os.environ)  # once, and not by each batch's thread
    with listener:
        app = create_app(
            paths, loading.any_kind, asdict(answering), key, plan.host, plan.max_body_bytes, plan.max_queue
        )
        host = f"[{plan.host}]" if ":" in plan.host else plan.host
        logger.info("Serving %s at http://%s:%d", ", ".join(paths), host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
