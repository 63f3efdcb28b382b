import typer.main

from omnibus_deploy.cli.app import _build_app


def test_every_flag_has_a_variable():
    top = typer.main.get_command(_build_app("")).commands
    commands = [*top.values(), *top["voices"].commands.values()]
    flags = [(each.name, flag) for each in commands for flag in each.params if flag.opts[0].startswith("--")]
    assert len(flags) > 30
    named_otherwise = [
        (command, flag.envvar)
        for command, flag in flags
        if flag.envvar != "OMNIBUS_" + flag.opts[0][2:].upper().replace("-", "_")
    ]
    assert named_otherwise == [
        # Wyoming has no keys, so the variable that opens the gateway to a network must not open it too.
        ("wyoming", "OMNIBUS_WYOMING_HOST"),
        ("wyoming", "OMNIBUS_WYOMING_PORT"),
        ("bench", "OMNIBUS_BENCH_API_KEY"),  # The stack's key must reach no other server.
    ]
