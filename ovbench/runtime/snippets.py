"""Code that loads an export in OpenVINO GenAI. It lies in the export's folder, and runs from anywhere."""

from pathlib import Path

from ovbench.system.files import write_atomically

BATCHING_FOLDER = "batching"
GENERATE_FILE, SERVE_FILE = "generate.py", "serve.py"

_OPENING = '''"""{purpose}"""

import sys
from pathlib import Path

import openvino_genai as genai

folder = Path(__file__).parent
properties = {properties}
'''
_GENERATE = """
pipeline = genai.LLMPipeline(folder, "CPU", **properties)
prompt = " ".join(sys.argv[1:]) or "The capital of France is"
print(pipeline.generate(prompt, max_new_tokens=32, do_sample=False))
"""
_SERVE = """
scheduler = genai.SchedulerConfig()  # Without cache_size, in GB, the cache grows with the load.
pipeline = genai.ContinuousBatchingPipeline({model}, genai.Tokenizer(folder), scheduler, "CPU", **properties)
prompts = sys.argv[1:] or ["The capital of France is", "A prime number is"]
settings = pipeline.get_config()
settings.max_new_tokens, settings.do_sample = 32, False
for result in pipeline.generate(prompts, [settings] * len(prompts)):
    print(result.m_generation_ids[0])
"""


def write_snippets(folder: Path, library: Path | None, properties: dict[str, str]) -> None:
    entries = [f'"{key}": "{value}"' for key, value in properties.items()]
    entries += [f'"extensions": [str(folder / "{library.name}")]'] if library else []
    model = f'folder / "{BATCHING_FOLDER}"' if (folder / BATCHING_FOLDER).exists() else "folder"
    for name, purpose, body in (
        (GENERATE_FILE, "Answers one prompt: python generate.py PROMPT", _GENERATE),
        (
            SERVE_FILE,
            "Answers many at once, by continuous batching: python serve.py PROMPT...",
            _SERVE.format(model=model),
        ),
    ):
        write_atomically(
            folder / name, _OPENING.format(purpose=purpose, properties=f"{{{', '.join(entries)}}}") + body
        )
