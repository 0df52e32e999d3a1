"""The router process from start to exit. Under `splitserve up` it also supervises the workers."""

import logging
import resource
from contextlib import ExitStack, suppress
from importlib.util import find_spec

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...configs.folders import local_router_address
from ...configs.http import HttpConfig
from ...configs.launch import RayConfig
from ...configs.router import RouterConfig
from ...configs.settings import ModelConfig
from ...configs.sources import Sources
from .listener import dialable, is_loopback, open_listener
from .supervisor import Supervisor

log = logging.getLogger(__name__)


def run(sources: Sources, with_workers: bool) -> None:
    _allow_many_connections()
    http, ray_address = sources.build(HttpConfig), sources.build(RayConfig).ray if with_workers else None
    if ray_address and find_spec("ray") is None:
        raise StartupError('--ray needs the ray extra: run pip install ".[ray]" in the clone')
    with ExitStack() as stack:
        listener = stack.enter_context(open_listener(http))
        http = http.model_copy(update={"port": listener.getsockname()[1]})
        checkpoint = Checkpoint.open(sources.build(ModelConfig))
        log.info("starting %s, for up to %d tokens a request", checkpoint.settings.model, checkpoint.max_model_len)
        if not http.api_key and not is_loopback(http.host):
            log.warning("anyone who can reach %s may use this server; set --api-key", http.host)
        if ray_address:
            from .on_ray import RaySupervisor, connect

            sources = connect(ray_address, sources)
            routing = sources.build(RouterConfig)
            supervisor = stack.enter_context(RaySupervisor(sources, str(routing.listen)))
        else:
            routing = sources.build(RouterConfig)
            address = routing.listen or local_router_address(http.port)
            routing = routing.model_copy(update={"listen": address})
            supervisor = stack.enter_context(Supervisor(sources, dialable(address))) if with_workers else None

        from .service import Service  # the web stack loads while the workers do

        Service(sources, checkpoint, http, routing, supervisor).run(listener)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is fewer than the clients that one router can serve."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
