"""python -m benchmarks GROUP COMMAND. Commands import heavy libraries only when they run."""

from typer import Typer

from benchmarks import check, quality, scale, speed, versions

app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)
for group in (quality, speed, versions, scale, check):
    app.add_typer(group.app, name=group.__name__.removeprefix("benchmarks."), help=group.__doc__, no_args_is_help=True)
app(prog_name="python -m benchmarks")
