import dataclasses
import logging
import os
import secrets
import shlex
import signal
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..bytecode.binding import SYSTEM, Params
from ..bytecode.conversation import INPUT, with_prompt
from ..bytecode.program import Program, bind
from ..bytecode.request import check_bound
from ..common.display import listed, printable
from ..common.errors import BoolangError, BoolangWarning, OptionError, require
from ..common.grammar import check_without_model
from ..common.options import flag_name, resolve_options
from ..server.limits import MAX_SPARE_CONNECTIONS, Limits
from .common import ModelChoice, load_file, loading, model_options, option_group, param_options
from .output import report
from .windows import expand_patterns

if TYPE_CHECKING:
    from ..server.app import Server

_OTHER_FILES = 256  # that the process may have open beside its connections

_limit_options = option_group(
    "limits",
    Limits,
    {
        field.name: click.option(
            f"--{flag_name(field.name)}",
            type=click.IntRange(min=1),
            metavar="N",
            default=field.default,
            show_default=True,
            help=field.metadata["about"],
        )
        for field in dataclasses.fields(Limits)
    },
)


@click.command("serve")
@click.argument("files", nargs=-1, callback=expand_patterns)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one."
)
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="BOOLANG_API_KEY",
    show_envvar=True,
    help="Refuse requests without this key. Off loopback, one is made if none is given.",
)
@click.option("--no-api-key", is_flag=True, help="Make no key, as behind a proxy that has its own.")
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Also answer to this name, such as host.docker.internal. Repeatable.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="URL",
    help="Let this site's pages call, such as http://localhost:3000. Repeatable.",
)
@click.option("--access-log/--no-access-log", default=True, help="Log a line a request.")
@param_options
@model_options
@_limit_options
def command(
    files: Sequence[str],
    host: str,
    port: int,
    api_key: str | None,
    no_api_key: bool,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    access_log: bool,
    params: Mapping[str, str],
    model: ModelChoice,
    limits: Limits,
) -> None:
    """Serve an OpenAI-compatible API and a playground.

    Each of FILES, .bool or .boolc, is offered as a model under its name. If there is one, it also
    answers requests that name no model.
    """
    for module in ("fastapi", "prometheus_client", "referencing", "uvicorn"):
        require(module, "serve")
    from ..server.access import Access

    if no_api_key and api_key is not None:
        message = "--no-api-key cannot go with a key"
        raise OptionError(message, hint="leave it out, or leave out --api-key and BOOLANG_API_KEY")
    access = Access.of(api_key, allow_host, allow_origin)
    programs = _load_files(files, params, limits)
    model = dataclasses.replace(
        model,
        model=model.model or _header_model(programs),
        models=_bound_names(programs, model.models),
    )
    for file, program in zip(files, programs.values(), strict=True):
        with _in_file(file):
            check_bound(program, model.models)
    name = _public_name(model.name())
    if name in programs:
        raise OptionError(f"a file and the model are both named {name}", hint="rename the file")

    with _listen(host, port) as listener:
        vm = model.load()
        from ..server.app import Server
        from ..server.catalogue import Catalogue, load_aliases

        with loading(listed(model.models)) if model.models else nullcontext():
            aliases = load_aliases(vm, model.models, programs.values())
        for file, program in zip(files, programs.values(), strict=True):
            with _in_file(file):
                vm.prepare(*_smallest_request(program, params), max_tokens=1)
        bound = {alias: _public_name(each) for alias, each in model.models.items()}
        catalogue = Catalogue(
            name, programs, limits, aliases, params, bound=bound, run_flags=_run_flags(model)
        )
        if makes_key := access.is_open(listener.getsockname()[0]) and not no_api_key:
            access = dataclasses.replace(access, api_key=secrets.token_hex(24))
        server = Server(vm, catalogue, listener, access)
        _stop_on_signals(server, limits.max_shutdown_seconds)
        _allow_open_files(MAX_SPARE_CONNECTIONS + limits.max_queue + _OTHER_FILES)
        _log_to_stderr(access_log)
        lines = [f"playground  {server.url}/", f"API         {server.url}/v1"]
        if makes_key:
            lines.append(f"API key     {access.api_key}  (new at each start; --api-key sets one)")
        lines.append(f"models      {', '.join(catalogue.names)}")
        lines += [f"{kind:11} {alias} = {model.models[alias]}" for alias, kind in aliases.items()]
        click.echo(printable("\n".join(lines)), err=True)
        server.run()


def _public_name(model: str) -> str:
    """Clients need not learn where a local model lies."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def _run_flags(model: ModelChoice) -> dict[str, str]:
    def path(name: str) -> str:
        return shlex.quote(f"PATH/TO/{_public_name(name)}")

    own = [f"--model {path(model.name())}"] if os.path.exists(model.name()) else []
    own += [f"--dtype {model.dtype}"] if model.dtype else []
    own += ["--trust-remote-code"] if model.trust_remote_code else []
    local = {alias: name for alias, name in model.models.items() if os.path.exists(name)}
    return {"": " ".join(own)} | {alias: f"--with {alias}={path(local[alias])}" for alias in local}


def _load_files(
    files: Sequence[str], params: Mapping[str, str], limits: Limits
) -> dict[str, Program]:
    """Each file's program by its name."""
    programs: dict[str, Program] = {}
    for file in files:
        if (name := Path(file).stem) in programs:
            raise OptionError(f"two files would both be the model {name}", hint="rename one")
        program, found = load_file(file, None, limits.max_variants)
        programs[name], header = program, program.header
        filled = {INPUT.name, SYSTEM.name, *header.params, *params}  # the first two by messages
        if unset := [name for name in program.parameters if name not in filled]:
            message = f"{file}: every request must give {listed(unset)} in params"
            found.append(BoolangWarning(message, hint=f"--set {unset[0]}=VALUE gives a default"))
        with _in_file(file):
            limits.check_option("max_tokens", header.options.get("max_tokens", 0))
            check_without_model(resolve_options(header.options))
            bind(*_smallest_request(program, params))
        for warning in found:
            warnings.warn(warning, stacklevel=1)
    used = {name for program in programs.values() for name in program.parameters}
    if unused := [name for name in params if name not in used - {INPUT.name}]:
        raise OptionError(f"no served file has a parameter {unused[0]} to set")
    return programs


def _smallest_request(program: Program, params: Mapping[str, str]) -> tuple[Program, Params]:
    """It is tried at the start, so that a file which can never run is refused."""
    filled, texts = with_prompt(program, "Hello")
    values = {**program.header.params, **params, **texts}
    return filled, {name: values.get(name, "1") for name in filled.parameters}


@contextmanager
def _in_file(file: str) -> Iterator[None]:
    try:
        yield
    except BoolangError as error:
        raise BoolangError(f"{file}: {error.message}", hint=error.hint) from None


def _bound_names(programs: Mapping[str, Program], given: Mapping[str, str]) -> dict[str, str]:
    """The files' `[models]`, which must agree, under --with."""
    bound: dict[str, str] = {}
    for program in programs.values():
        for name, model in program.header.models.items():
            if name not in given and bound.setdefault(name, model) != model:
                message = f"the files bind {name} to both {bound[name]} and {model}"
                raise OptionError(message, hint=f"rename one, or choose with --with {name}=MODEL")
    return bound | dict(given)


def _header_model(programs: Mapping[str, Program]) -> str | None:
    wanted = sorted({p.header.model for p in programs.values() if p.header.model})
    if len(wanted) > 1:
        message = f"the files ask for {listed(wanted)}, and a server runs one model"
        raise OptionError(message, hint="choose it with --model, or start a server for each")
    return wanted[0] if wanted else None


def _listen(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is found before the model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        is_unknown = isinstance(error.__context__, socket.gaierror)  # its numbers vary by system
        reason = "no such host" if is_unknown else str(error.strerror).partition(" (while")[0]
        hint = "choose another --port or --host"
        raise OptionError(f"cannot listen on {host}, port {port}: {reason}", hint=hint) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
    return listener


def _stop_on_signals(server: "Server", seconds: int) -> None:
    def stop(*details: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        server.stop()
        report("note", f"running requests have {seconds} seconds to finish; Ctrl-C stops now")

    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):  # on Windows, a service is sent the last
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), stop)


def _allow_open_files(count: int) -> None:
    """macOS starts a process with a limit of 256, which idle connections would use up."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
            with suppress(ValueError, OSError):  # the system has a limit of its own
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Report(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kinds = {logging.INFO: "note", logging.WARNING: "warning"}
        report(kinds.get(record.levelno, "error"), self.format(record))


class _Line(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(self.format(record)), err=True)


def _log_to_stderr(access_log: bool) -> None:
    for name, level in (("boolang.server", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(_Report())
    if access_log:
        handler = _Line()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
        logger = logging.getLogger("boolang.access")
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
