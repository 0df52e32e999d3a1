"""Which settings each command takes."""

from .api import ApiConfig
from .batch import BatchConfig
from .http import HttpConfig
from .launch import LaunchConfig, LogConfig, RayConfig
from .limits import ServingLimitsConfig
from .router import RouterConfig
from .settings import EngineConfig, LinkConfig, ModelConfig, Settings, WorkerConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

TITLES: dict[type[Settings], str] = {
    ModelConfig: "Model",
    BatchConfig: "Batch",
    LaunchConfig: "Workers",
    RayConfig: "Ray",
    WorkerConfig: "Worker",
    HttpConfig: "HTTP",
    ApiConfig: "API",
    ServingLimitsConfig: "Token limits",
    EngineConfig: "Engine",
    RouterConfig: "Routing",
    LinkConfig: "Links between processes",
    LogConfig: "Logging",
}

_FRONT = (HttpConfig, ApiConfig, ServingLimitsConfig, RouterConfig)
OFFLINE = (ModelConfig, LaunchConfig, EngineConfig, ApiConfig, ServingLimitsConfig, LinkConfig, LogConfig)
COMMANDS: dict[str, tuple[type[Settings], ...]] = {
    "up": (ModelConfig, LaunchConfig, RayConfig, EngineConfig, *_FRONT, LinkConfig, LogConfig),
    "router": (ModelConfig, *_FRONT, LinkConfig, LogConfig),
    "worker": (ModelConfig, WorkerConfig, EngineConfig, LinkConfig, LogConfig),
    "batch": (BatchConfig, *OFFLINE),
}

FIELDS = {name: field for section in TITLES for name, field in section.model_fields.items()}
