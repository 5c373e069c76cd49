"""Follows a forward pass into its backward pass, where activation checkpointing runs its layers again.

torch numbers the nodes of its graphs in order. A layer that is run again on behalf of a node from this forward pass
belongs to this pass, whoever has checkpointed it, and whatever other passes the loss is made of.
"""

import contextlib
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Context = Callable[[Callable[[], bool]], contextlib.AbstractContextManager[object]]

_NO_BACKWARD = -1


class ForwardPass:
    """Make it as the pass begins."""

    def __init__(self) -> None:
        self._first_node = _next_node()

    def during_backward(self, outputs: object, context: Context) -> None:
        """Each backward pass through `outputs` runs in `context(is_recomputing_this_pass)`."""
        nodes = range(self._first_node, _next_node())

        def begin(gradient: Tensor) -> None:
            stack = contextlib.ExitStack()
            stack.enter_context(context(_Backward(nodes).is_in_nodes))
            _at_end_of_backward(stack.close)

        if tensors := [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.grad_fn]:
            torch.autograd.graph.register_multi_grad_hook(tensors, begin, mode="any")


class _Backward:
    def __init__(self, nodes: range) -> None:
        self._nodes, self._task = nodes, _current_task()
        self._was_in_nodes = False

    def is_in_nodes(self) -> bool:
        if (task := _current_task()) != self._task:  # a reentrant checkpoint has a backward pass of its own
            return self._was_in_nodes and task != _NO_BACKWARD
        node = torch._C._current_autograd_node()  # noqa: SLF001
        self._was_in_nodes = is_in = node is not None and node._sequence_nr() in self._nodes  # noqa: SLF001
        return is_in


def _at_end_of_backward(close: Callable[[], None]) -> None:
    def callback() -> None:
        close()

    weakref.finalize(callback, close)  # a backward pass that raises only drops its callbacks
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # noqa: SLF001


def _next_node() -> int:
    return int(torch._C._autograd._get_sequence_nr())  # noqa: SLF001


def _current_task() -> int:
    return int(torch._C._current_graph_task_id())  # noqa: SLF001
