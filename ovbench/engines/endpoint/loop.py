"""Sends one round of a load to a server, and prints it as a line of JSON. OVBENCH_API_KEY holds its key."""

import argparse
import contextlib

from ovbench.engines.endpoint.client import Client
from ovbench.engines.endpoint.session import EndpointLoad
from ovbench.engines.program import program_parser, serve_or_print


def parser() -> argparse.ArgumentParser:
    made = program_parser(__doc__)
    for text in ("--url", "--served-model", "--tokenizer"):
        made.add_argument(text, required=text != "--tokenizer")
    made.add_argument("--request-timeout", type=float, required=True)
    return made


def main() -> None:
    with contextlib.ExitStack() as closing:
        serve_or_print(
            lambda given: EndpointLoad(
                closing.enter_context(Client(given.url, given.request_timeout)), given
            ),
            parser().parse_args(),
        )


if __name__ == "__main__":
    main()
