"""Writes docs/settings.md from the settings classes. Run it after changing one."""

from pathlib import Path

from splitserve.configs.commands import COMMANDS, TITLES
from splitserve.configs.settings import Settings
from splitserve.configs.sources import flag, is_list
from splitserve.server.flags import choices, shown_default

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by scripts/settings_doc.py from the classes in configs/. Edit those, then run it. -->

Every setting has three spellings. The first one present wins:

| | A value | A switch | A list |
|---|---|---|---|
| Flag | `--max-model-len 4096` | `--no-prefix-caching` | `--api-key a --api-key b` |
| Variable | `SPLITSERVE_MAX_MODEL_LEN=4096` | `SPLITSERVE_PREFIX_CACHING=false` | `SPLITSERVE_API_KEY=a,b` |
| Key in `--config FILE` | `max_model_len: 4096` | `prefix_caching: false` | `api_key: [a, b]` |

The file is flat YAML. One file can serve every command: each takes the keys that concern it, and refuses a key that
no command has. Sizes take units, such as `512MiB`. Give secrets as variables or in the file, because other users of a
host can read its command lines.

Two variables have no flag. `SPLITSERVE_RUNTIME_DIR` is the private folder for `ipc://` sockets, and
`SPLITSERVE_CACHE_DIR` holds what is compiled or packed once (by default `~/.cache/splitserve`).
"""


def row(section: type[Settings], name: str) -> str:
    field = section.model_fields[name]
    spelling = "MODEL" if name == "model" else flag(f"[no-]{name}" if field.annotation is bool else name)
    values = ", ".join(f"`{choice}`" for choice in choices(name))
    meaning = f"{field.description}." + (f" One of {values}." if values else " Repeatable." if is_list(name) else "")
    default = shown_default(name)
    return f"| `{spelling}` | {f'`{default}`' if default else ''} | {meaning} |\n"


def page() -> str:
    parts = [INTRODUCTION]
    for section, title in TITLES.items():
        commands = ", ".join(f"`{command}`" for command, sections in COMMANDS.items() if section in sections)
        parts.append(f"\n## {title}\n\nFor {commands}.\n\n| Flag | Default | Meaning |\n|---|---|---|\n")
        parts += [row(section, name) for name in section.model_fields]
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
