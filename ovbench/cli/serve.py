from typer import Context

# The flags and the help are the server's own, so that an export's serve.py has the same.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def command(flags: Context) -> None:
    """Serve an export through OpenAI's API."""
    from ovbench.artifacts.programs import deployment_of
    from ovbench.artifacts.server.main import main

    main(flags.args, read=deployment_of)
