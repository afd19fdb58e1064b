"""`ListsByDefault`: makes `seawall queues` mean `seawall queues list`.

`seawall runs` and `seawall schedules` use it too.
"""

import click


class ListsByDefault(click.Group):
    """A group whose default subcommand is `list`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Move the subcommand in front of the options, or put `list` there if there is none.

        The options belong to the subcommand, so click accepts them only after its name.
        """
        if args[:1] not in (["-h"], ["--help"]):
            index = 0
            while index < len(args) and args[index].startswith("-"):
                index += 2 if args[index] in ("--store", "--namespace") else 1
            args = [*(args[index : index + 1] or ["list"]), *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args)
