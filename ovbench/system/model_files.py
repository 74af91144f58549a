"""The small files that go with a model's weights: its tokenizer, template, generation settings and code."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovbench.system.checksums import checksum
from ovbench.system.files import hash_json, read_json_object, read_text

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip
TEMPLATE_FILE = "chat_template.jinja"
GENERATION_FILE = "generation_config.json"
NAMED_TEMPLATES = "additional_chat_templates"
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*\)|.*)", re.MULTILINE)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES[:4]) or any(folder.glob("*.tiktoken"))


def description_files(folder: Path) -> list[str]:
    """Those that the folder has, apart from config.json."""
    named = [folder / name for name in (GENERATION_FILE, TEMPLATE_FILE, *TOKENIZER_FILES)]
    found = [*named, *folder.glob("*.tiktoken"), *folder.glob(f"{NAMED_TEMPLATES}/*.jinja"), *_code(folder)]
    return sorted(path.relative_to(folder).as_posix() for path in found if path.is_file())


def description_checksums(folder: Path) -> dict[str, str]:
    return {name: checksum(folder / name) for name in description_files(folder)}


def description_hash(folder: Path) -> str:
    config = folder / "config.json"
    return hash_json([description_checksums(folder), config.exists() and checksum(config)])[:16]


def copy_description(source: Path, destination: Path) -> None:
    """With config.json."""
    for name in ("config.json", *description_files(source)):
        if (source / name).exists():
            (destination / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, destination / name)


def _code(folder: Path) -> set[Path]:
    """The modules that the config and the tokenizer name, and those that they import."""
    found: set[Path] = set()
    waiting = list(_named_modules(folder))
    while waiting:
        if (path := folder / f"{waiting.pop()}.py").is_file() and path not in found:
            found.add(path)
            for module, names in _RELATIVE_IMPORT.findall(read_text(path)):
                waiting += [module] if module else re.findall(r"\w+", names)
    return found


def _named_modules(folder: Path) -> Iterator[str]:
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        classes = read_json_object(path).get("auto_map") if path.exists() else None
        yield from re.findall(r"(\w+)\.\w+'", str(classes))


def ending_tokens(folder: Path) -> set[int]:
    """Those that end a model's answer."""
    files = (folder / name for name in (GENERATION_FILE, "config.json"))
    found = (read_json_object(path).get("eos_token_id") for path in files if path.exists())
    ends: int | list[int] = next((given for given in found if given is not None), [])
    return set(ends if isinstance(ends, list) else [ends])
