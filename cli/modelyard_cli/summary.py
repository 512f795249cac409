"""How `run` ends: what the model turned out to be, and the commands to try next."""

import shlex
import shutil
import sys
from pathlib import Path

from modelyard.results import Record
from modelyard_cli.measurements import measurement_rows, show_fidelity
from modelyard_cli.output import counted, plain, say, show, show_table


def show_summary(record: Record) -> None:
    model = f"{record['model_architecture']}, {record['model_size']} parameters, quantization {record['quantization']}"
    rows = [("Submission", f"{record['submission_id']} ({record['status']})"), ("Model", model)]
    rows.append(("Engine", str(record["engine"])))
    if stress := record["stress"]:
        rows.append(("Latency", f"{stress['mean']:.2f} s on average, over {counted(stress['requests'], 'request')}"))
    show("")
    show_table([*rows, *measurement_rows(record)])
    # An older gateway gives neither field.
    if fidelity := record.get("fidelity"):
        show("")
        show_fidelity(fidelity)
    elif reason := record.get("fidelity_reason"):
        show(f"\nNo fidelity. {reason}")


def say_next_commands(record: Record, source: str, *, is_kept: bool, has_stack: bool) -> None:
    name, source, chats = record["submission_id"], shlex.quote(source), record["model_kind"] == "chat"
    if is_kept:
        commands = [(f"chat {name}", "talk to it")] * chats
        commands += [("link", "sign in to the web pages"), (f"status {name}", "see its whole record")]
        commands.append((f"teardown {name}", "stop it"))
        commands += [("down", "stop the stack")] * has_stack
    else:
        commands = [(f"run {source} --keep", "leave it serving, to chat with it and see the web pages")]
        commands += [(f"evaluate {source} OTHER_MODEL", "find out which of two models is better")] * chats
        commands.append(("--help", "see all commands"))
    width, program = max(len(plain(command)) for command, _ in commands), _program()
    say("\nNext:")
    for command, purpose in commands:
        say(f"  {program} {plain(command):<{width}}  # {purpose}")


def _program() -> str:
    """After `make demo`, the command is in a virtual environment that is not active."""
    script = Path(sys.argv[0])
    if script.name != "modelyard" or ((found := shutil.which("modelyard")) and script.samefile(found)):
        return "modelyard"
    return shlex.quote(sys.argv[0])
