"""A Typer command class that shows the help text of positional arguments."""

import inspect
from typing import Any

from typer.core import TyperArgument, TyperCommand
from typer.models import ArgumentInfo


class CommandWithArgumentHelp(TyperCommand):
    """A command that restores each argument's `help` from its `Annotated[..., Argument(...)]`.

    Typer 0.20 sets an argument's `help` before calling Click's constructor, which in current
    Click releases resets it to None.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.callback
        function_parameters = inspect.signature(self.callback).parameters
        for parameter in self.params:
            if isinstance(parameter, TyperArgument) and parameter.name:
                declaration: ArgumentInfo
                (declaration,) = function_parameters[parameter.name].annotation.__metadata__
                parameter.help = declaration.help
