"""A network from a function in the user's own file."""

import inspect
from collections.abc import Sequence

from torch import nn

from ironmargin.errors import InputError, unknown_name
from ironmargin.runtime import user_code


def file_network(spec: str, input_shape: Sequence[int], n_outputs: int) -> nn.Module:
    """Runs `file.py` and calls `function`, with whichever of n_classes, num_classes and input_shape it names."""
    path, name = user_code.locate(spec, "model")
    # The file runs anew each time, so that no two runs share a network that it keeps in a global.
    module = user_code.execute(f"_ironmargin_model_{path.stem}", path, path.read_bytes())
    with user_code.running(path):
        function = getattr(module, name, None)
        if not callable(function) or isinstance(function, nn.Module):
            others = [key for key in user_code.defined_in(module) if key != name]
            raise unknown_name(f"function in {path.name}", name, others)
        known = {"n_classes": n_outputs, "num_classes": n_outputs, "input_shape": tuple(input_shape)}
        signature = inspect.signature(function)
        arguments = {key: value for key, value in known.items() if key in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"Cannot call {spec}: {error}. It is given only n_classes, num_classes and input_shape; "
                "its other parameters need defaults."
            ) from None
        network = function(**arguments)
    if not isinstance(network, nn.Module):
        raise InputError(f"{spec} must return a torch.nn.Module, but returned {type(network).__name__}.")
    return network
